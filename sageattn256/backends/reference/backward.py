"""The backward pass in plain torch. csrc/backward/ has its kernels.

With P = exp(logits - LSE), dP = dO V^T, delta = rowsum(dO * O) - dLSE and dS = P * (dP - delta):

    dQ = scale * dS K        dK = scale * dS^T Q        dV = P^T dO

All five products are INT8. Each gradient has a pass of its own, which keeps its rows and takes in
one tile of columns at a time, so memory is linear. A KV head whose gradients 8 bits cannot give is
then done again from the inputs, by the fallback. Shapes are as in forward.py.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...core import recipe
from ...core.problem import BackwardLaunch, Problem, Tensors, batches
from .forward import KEY_TILE, Masks, Pair, may_hold, quantize_pair, rotate, unmasked_keys


def prepare(problem: Problem, gradient_problem: Problem) -> BackwardLaunch:
    return partial(_launch, problem, gradient_problem)


def _launch(
    problem: Problem, gradient_problem: Problem, tensors: Tensors, gradients: Tensors
) -> None:
    both = zip(batches(problem, tensors), batches(gradient_problem, gradients), strict=True)
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        for x, d in both:
            masks = Masks(x.mask, problem.causal, x.block_mask, problem.block_size)
            results = differentiate(x, d.out, d.lse, masks, problem.scale)
            for gradient, result in zip((d.q, d.k, d.v), results, strict=True):
                gradient.copy_(result)  # unclamped, so that an overflow shows


def differentiate(
    x: Tensors, d_out: Tensor, d_lse: Tensor | None, masks: Masks, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, dK and dV of HND tensors, in float32."""
    assert x.lse is not None
    kv_heads, head_dim = x.k.shape[1], x.k.shape[3]

    def by_kv_head(y: Tensor) -> Tensor:
        return y.unflatten(1, (kv_heads, -1))

    # Contiguous, so that the order of the sums does not depend on strides.
    q, k, v, out, d_out = (y.float().contiguous() for y in (x.q, x.k, x.v, x.out, d_out))
    q, out, d_out, lse = map(by_kv_head, (q, out, d_out, x.lse[..., None]))
    d_lse = torch.zeros_like(lse) if d_lse is None else by_kv_head(d_lse[..., None])
    unmasked = unmasked_keys(q, k, masks)

    # Q and K get the forward pass's bits, so that P agrees with the LSE. dO and V follow suit.
    shared = recipe.group_keys(k.shape[-1], KEY_TILE)
    qk = quantize_pair(q, k, unmasked, "int8", shared)
    ov = quantize_pair(d_out, v, unmasked, "int8", shared)
    lse = lse - scale * (q * qk.k_mean[:, :, None]).sum(-1, keepdim=True)
    # From the rounded dO, whose error then cancels in dP - delta. So does V's mean.
    rounded = restore(ov.q8 * ov.q_scale, 1 / ov.balance[:, :, None], head_dim)
    delta = (rounded * (out - ov.k_mean[:, :, None])).sum(-1, keepdim=True) - d_lse

    # Nothing that a fully masked row or a masked key holds may get through. A row that sees a key
    # which is not finite has that in its LSE already.
    fully_masked = by_kv_head(x.lse[..., None]) == -math.inf
    # Behind the lowest float, a row's LSE has no bits left for its sum. If the row has a gradient,
    # which padding has not, that is left to the fallback.
    lost = (lse.abs() > recipe.LARGEST_LSE) & ~fully_masked
    has_d_out = (ov.q8 != 0).any(-1, keepdim=True)
    marked = (lost & (has_d_out | (d_lse != 0))).flatten(2).any(-1)
    fully_masked = fully_masked | lost
    qk, ov = (_without_masked(pair, fully_masked) for pair in (qk, ov))
    lse, delta = lse.masked_fill(fully_masked, math.inf), delta.masked_fill(fully_masked, 0)

    def weights(queries: slice, keys: slice) -> Tensor:
        logits = masks.apply(_product(qk, queries, keys) * scale, keys, queries)
        return (logits - lse[..., queries, :]).exp()

    def d_logits(p: Tensor, queries: slice, keys: slice) -> Tensor:
        return p * (_product(ov, queries, keys) - delta[..., queries, :])

    every = slice(0, None)
    dq, row_sum = torch.zeros_like(qk.q8), torch.zeros_like(delta)
    for keys in _tiles(k.shape[2]):
        ds = d_logits(weights(every, keys), every, keys)
        row_sum += ds.sum(-1, keepdim=True)
        dq += multiply(ds * qk.k_scale[:, :, None, None, keys], qk.k8[:, :, None, keys], 127)

    # A row of dS should sum to dLSE. Moving the excess into delta mends peaked rows for dK.
    excess = (row_sum - d_lse).masked_fill(fully_masked, 0)
    delta = delta + excess
    dk, dv = torch.zeros_like(qk.k8), torch.zeros_like(ov.k8)
    for queries in _tiles(q.shape[3]):
        p = weights(queries, every)
        ds = d_logits(p, queries, every)
        dk += multiply((ds * qk.q_scale[..., queries, :]).mT, qk.q8[..., queries, :], 127).sum(2)
        dv += multiply((p * ov.q_scale[..., queries, :]).mT, ov.q8[..., queries, :], 255).sum(2)

    # A key behind a bias counts all the same, since a large logit could outweigh that.
    counted = unmasked | (masks.mask is not None and masks.mask.is_floating_point())
    dq, ov = dq.masked_fill(fully_masked, 0), ov._replace(q_scale=ov.q_scale * has_d_out)
    marked |= judge_heads(qk, ov, counted, excess, dq, scale, head_dim)

    dq = restore(dq, qk.balance[:, :, None], head_dim) + d_lse * qk.k_mean[:, :, None]
    dq = (dq * scale).masked_fill(fully_masked, 0)
    dk, dv = restore(dk, scale / qk.balance, head_dim), restore(dv, 1 / ov.balance, head_dim)
    if may_hold(marked):
        again = fallback(q, k, v, d_out, d_lse, masks, scale)
        dq = again[0].where(marked[..., None, None, None], dq)
        dk, dv = (
            new.where(marked[..., None, None], old)
            for new, old in zip(again[1:], (dk, dv), strict=True)
        )
    return dq.flatten(1, 2), dk, dv


def judge_heads(
    qk: Pair, ov: Pair, counted: Tensor, excess: Tensor, dq: Tensor, scale: float, head_dim: int
) -> Tensor:
    """Which KV heads need the fallback, by the limits in core/recipe.py. `dq` is still rotated."""
    q, d_out = (pair.q_scale.nan_to_num(0).flatten(2).amax(-1) for pair in (qk, ov))
    k, v = (pair.k_scale.where(counted, 0).amax(-1) for pair in (qk, ov))
    q = q * abs(scale)
    coarse = q * k > recipe.coarse_scale(head_dim, "int8")
    of_weights = d_out * (v * torch.minimum(q, k)).clamp(max=1)
    underflows = (d_out > 0) & (of_weights < recipe.SMALLEST_GRADIENT_SCALE)
    # A row's excess goes into its dQ along its keys. Floats could not hold the squares.
    excess, size = (x.double().flatten(2).norm(dim=-1) for x in (excess, dq.abs().amax(-1)))
    error = excess * k * recipe.QK_LIMIT["int8"]
    return coarse | underflows | ~((error <= recipe.LARGEST_DQ_ERROR * size) & size.isfinite())


def fallback(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, d_lse: Tensor, masks: Masks, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients from the inputs alone. Neither O nor the LSE is used, as both are rounded."""
    # A weight of zero must hide what a masked token holds. The others' weights are NaN anyway.
    finite_q, finite_k, finite_d_out = (x.nan_to_num(0, 0, 0) for x in (q, k, d_out))
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for queries in _tiles(q.shape[3]):
        rows = (..., queries, slice(None))
        # A key or value that is not finite spoils the rows that see it, as in the forward pass.
        scores = q[rows] @ k[:, :, None].mT + (0 * k + 0 * v).sum(-1)[:, :, None, None]
        logits = masks.apply(scores * scale, slice(0, None), queries)
        masked = logits == -math.inf
        p = logits.softmax(-1).masked_fill(masked, 0)
        dp = (d_out[rows] @ v[:, :, None].mT).masked_fill(masked, 0)
        delta = (p * dp).sum(-1, keepdim=True) - d_lse[rows]
        ds = (p * (dp - delta)).masked_fill(masked, 0)
        dq[rows] = ds @ finite_k[:, :, None]
        dk += (ds.mT @ finite_q[rows]).sum(2)
        dv += ((p + 0 * delta).masked_fill(masked, 0).mT @ finite_d_out[rows]).sum(2)
    return dq * scale, dk * scale, dv


def _tiles(tokens: int) -> Iterator[slice]:
    return (slice(first, first + KEY_TILE) for first in range(0, tokens, KEY_TILE))


def _without_masked(pair: Pair, fully_masked: Tensor) -> Pair:
    return pair._replace(
        q8=pair.q8.nan_to_num(0),
        q_scale=(pair.q_scale + 0 * pair.q_scale).masked_fill(fully_masked, 0),
        k_scale=pair.k_scale.nan_to_num(0),
    )


def _product(pair: Pair, queries: slice, keys: slice) -> Tensor:
    scores = pair.q8[..., queries, :] @ pair.k8[:, :, None, keys].mT
    return scores * pair.k_scale[:, :, None, None, keys] * pair.q_scale[..., queries, :]


def multiply(weights: Tensor, operand: Tensor, limit: int) -> Tensor:
    """One tile's product. Each row of `weights`, which carry the operand's scales, fills 8 bits."""
    scale = (weights.abs().amax(-1, keepdim=True) / limit).clamp(min=recipe.QK_SCALE_FLOOR)
    return (weights / scale).round() @ operand * scale


def restore(x: Tensor, factors: Tensor, head_dim: int) -> Tensor:
    """Back to the caller's channels. The rotation is its own inverse."""
    return rotate(x)[..., :head_dim] * factors
