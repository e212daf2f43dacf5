"""The algorithm in plain torch. docs/architecture.md says which kernel does each step.

Tensors are float32 (batch, KV heads, tokens, channels). Those on the query side have one more
axis after the KV heads, for the query heads that share one.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softshrink

from ...core import recipe
from ...core.problem import Launch, Problem, Tensors, batches
from ...core.recipe import Precision
from ...core.sparsity import POOL, Sparsity
from .sparse import Selection, select

QUERY_BLOCK = KEY_TILE = 128
_FLOAT_MAX = torch.finfo(torch.float32).max


class Masks(NamedTuple):
    """All that hides keys from queries. The tensors are HND, and expanded."""

    mask: Tensor | None = None
    causal: bool = False
    block_mask: Tensor | None = None
    block_size: tuple[int, int] = (0, 0)

    def apply(self, logits: Tensor, tile: slice, rows: slice = slice(0, None)) -> Tensor:
        """The masked logits of one tile of keys, for these rows."""
        heads, (queries, keys) = logits.shape[1:3], logits.shape[-2:]
        query = torch.arange(queries, device=logits.device)[:, None] + rows.start
        key = torch.arange(keys, device=logits.device) + tile.start
        if self.mask is not None:
            mask = self.mask[..., rows, tile].unflatten(1, heads)
            if mask.dtype == torch.bool:
                logits = logits.where(mask, -math.inf)
            else:
                logits = (logits + mask).where(mask != -math.inf, -math.inf)
        if self.block_mask is not None:
            blocks = self.block_mask[..., query // self.block_size[0], key // self.block_size[1]]
            logits = logits.where(blocks.unflatten(1, heads), -math.inf)
        return logits.where(key <= query, -math.inf) if self.causal else logits


def prepare(problem: Problem, precision: Precision) -> Launch:
    return partial(_launch, problem, precision)


def _launch(problem: Problem, precision: Precision, tensors: Tensors) -> None:
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        for part in batches(problem, tensors):
            q, k, v, out, lse, mask = part[:6]
            if problem.selects:
                wanted = Sparsity.of(problem, precision, QUERY_BLOCK, KEY_TILE)
                mask = None if mask is None else mask[:, :: problem.heads // problem.kv_heads, :1]
                selection = select(q, k, v, mask, problem.scale, wanted)
                result, log_sum = attend_selected(
                    q, k, v, mask, problem.scale, precision, selection
                )
                if tensors.found is not None and selection.found is not None:
                    tensors.found.copy_(selection.found)
            else:
                masks = Masks(mask, problem.causal, part.block_mask, problem.block_size)
                result, log_sum = attend(q, k, v, masks, problem.scale, precision)
            largest = torch.finfo(out.dtype).max
            out.copy_(result.clamp(-largest, largest))
            if lse is not None:
                lse.copy_(log_sum)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: Masks,
    scale: float,
    precision: Precision,
    group: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of HND tensors, in float32. A `group` of keys may share a scale."""
    head_dim, kv_heads = q.shape[-1], k.shape[1]
    group = group or recipe.group_keys(head_dim, KEY_TILE)
    q, k, v = q.float().unflatten(1, (kv_heads, -1)), k.float(), v.float()
    unmasked = unmasked_keys(q, k, masks)

    # Means and channel scales are exact algebra: they change the rounding error alone.
    q8, q_scale, k8, k_scale, k_mean, _ = quantize_pair(q, k, unmasked, precision.qk, group)
    v_mean, v_spread = statistics(
        v, unmasked, recipe.V_CENTRING[precision.pv], recipe.V_SPREAD_FLOOR
    )
    v, uncentred = centre_values(v / v_spread, v_mean / v_spread)
    v8, v_scale = quantize_values(v, unmasked & ~uncentred, group, precision.pv)
    k_scale = k_scale + 0 * v_scale  # a non-finite value spoils the rows that see its key

    of_mean = (q * k_mean[:, :, None]).sum(-1, keepdim=True)
    largest_q_scale = largest_in_fragment(q_scale)
    coarse_scale = recipe.coarse_scale(head_dim, precision.qk)
    by_key = k_scale, v_scale.nan_to_num(0), uncentred

    softmax = OnlineSoftmax(q.shape, q.device, precision)
    for first in range(0, k.shape[2], KEY_TILE):
        tile = slice(first, first + KEY_TILE)
        of_k, of_v, kept_mean = (x[:, :, None, None, tile] for x in by_key)
        logits = (q8 @ k8[:, :, None, tile].mT) * of_k * (q_scale * scale)
        coarse = largest_q_scale * of_k * abs(scale) > coarse_scale
        if may_hold(coarse):  # these logits come from the inputs
            exact = (q @ k[:, :, None, tile].mT - of_mean) * scale + 0 * q_scale
            logits = exact.where(coarse, logits)
        linear = None
        if precision.softmax == "linear" and logits.shape[-1] == KEY_TILE:
            # The kernels' tiles hold no block that is left out, so those do not count.
            masked = masks._replace(block_mask=None).apply(torch.zeros_like(logits), tile) != 0
            unusual = coarse | kept_mean | masked
            rounded = q8 * (q_scale * scale), k8[:, :, None, tile]
            linear = takes_linear_softmax(*rounded, of_k, of_v, unusual, group)
        softmax.add(masks.apply(logits, tile), v8[:, :, None, tile], of_v, kept_mean, linear)

    o, centred_share, lse = softmax.result()
    out = o * v_spread[:, :, None] + centred_share * v_mean[:, :, None]
    fully_masked = lse == -math.inf
    lse = lse + scale * of_mean
    out, lse = out.masked_fill(fully_masked, 0), lse.masked_fill(fully_masked, -math.inf)
    return out.flatten(1, 2), lse.flatten(1, 2).squeeze(-1)


def largest_in_fragment(x: Tensor) -> Tensor:
    """For each query, the largest finite `x` among the 16 that a warp multiplies at once."""
    queries = x.shape[-2]
    fragments = pad(x.nan_to_num(0, 0), (0, 0, 0, -queries % 16)).unflatten(-2, (-1, 16))
    return fragments.amax(-2).repeat_interleave(16, -2)[..., :queries, :]


def takes_linear_softmax(
    q: Tensor, k8: Tensor, k_scale: Tensor, v_scale: Tensor, unusual: Tensor, group: int
) -> Tensor:
    """The rows of a tile that get the linear softmax. `q` is rounded, and has all its factors.

    Each group of keys must share its scales, no entry be `unusual`, and the integer not wrap.
    """
    by_group = (x.unflatten(-1, (-1, group)) for x in (k_scale, v_scale))
    uneven = sum((x != x[..., :1]).flatten(-2).any(-1, keepdim=True) for x in by_group)
    k_norm = (k8.norm(dim=-1)[..., None, :] * k_scale).amax(-1, keepdim=True)
    octaves = 2 * recipe.LINEAR_NORM_MARGIN / math.log(2) * q.norm(dim=-1, keepdim=True) * k_norm
    octaves = octaves + (v_scale.amax(-1, keepdim=True) / v_scale.amin(-1, keepdim=True)).log2()
    refused = uneven + unusual.any(-1, keepdim=True) + ~(octaves < recipe.LINEAR_OCTAVES)
    return largest_in_fragment(refused.float()) == 0


def linear_weights(share: Tensor) -> Tensor:
    """P for weights of this share of the largest. Its bits are linear in the logarithm."""
    top = share.new_full((), recipe.LINEAR_TOP).view(torch.int32)
    return (top + (share.log2().clamp(min=-recipe.LINEAR_OCTAVES) * 2**23).int()).view(
        torch.float32
    )


def may_hold(condition: Tensor) -> bool:
    """False only if it holds nowhere. A GPU's tensor is not read, since that would wait."""
    return condition.device.type != "cpu" or bool(condition.any())


def attend_selected(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    precision: Precision,
    selection: Selection,
) -> tuple[Tensor, Tensor]:
    """`attend` to the chosen pools of the reordered keys, and to the pooled keys of all others."""
    order, query_order, pooled_k, pooled_v, pooled_bias, chosen, _ = selection
    members = q.shape[1] // k.shape[1]
    k, v = (
        torch.cat([x.take_along_dim(order[..., None], 2), pooled], 2)
        for x, pooled in ((k, pooled_k), (v, pooled_v))
    )
    bias = torch.zeros_like(order, dtype=torch.float32)
    if mask is not None:
        bias = bias.where(mask[:, :, 0].gather(2, order), -math.inf)
    bias = torch.cat([bias, pooled_bias], 2).repeat_interleave(members, 1)
    attended = torch.cat([chosen.repeat_interleave(POOL, 3)[..., : order.shape[2]], ~chosen], 3)
    masks = Masks(bias[:, :, None], False, attended, (QUERY_BLOCK, 1))

    query_order = query_order.repeat_interleave(members, 1)
    q = q.take_along_dim(query_order[..., None], 2)
    out, lse = attend(q, k, v, masks, scale, precision, group=POOL)
    place = query_order.argsort()
    return out.take_along_dim(place[..., None], 2), lse.gather(2, place)


class Pair(NamedTuple):
    """Q times `balance`, and K less its mean over `balance`: both rotated and quantized."""

    q8: Tensor
    q_scale: Tensor
    k8: Tensor
    k_scale: Tensor
    k_mean: Tensor
    balance: Tensor


def quantize_pair(q: Tensor, k: Tensor, unmasked: Tensor, dtype: str, group: int) -> Pair:
    all_queries = q.flatten(2, 3)
    every = torch.ones_like(all_queries[..., 0], dtype=torch.bool)
    _, q_spread = statistics(all_queries, every, math.inf, recipe.QK_SPREAD_FLOOR)
    k_mean, k_spread = statistics(k, unmasked, 0, recipe.QK_SPREAD_FLOOR)
    # A power of two, which the kernels can fold into a 16-bit rotation matrix exactly.
    balance = ((_over_its_mean(k_spread) / _over_its_mean(q_spread)).log2() / 2).round().exp2()

    queries = quantize_queries(rotate(q * balance[:, :, None]), dtype)
    keys = quantize_keys(rotate((k - k_mean) / balance), unmasked, group, dtype)
    return Pair(*queries, *keys, k_mean, balance)


def unmasked_keys(q: Tensor, k: Tensor, masks: Masks) -> Tensor:
    """Which keys some query attends to. The others touch no mean and no shared scale."""
    unmasked = torch.ones_like(k[..., 0], dtype=torch.bool)
    if masks.mask is not None or masks.block_mask is not None or masks.causal:
        for first in range(0, k.shape[2], KEY_TILE):
            tile = slice(first, first + KEY_TILE)
            zeros = q.new_zeros(()).expand(*q.shape[:-1], unmasked[..., tile].shape[-1])
            masked = masks.apply(zeros, tile) <= recipe.MASKED_BIAS
            unmasked[..., tile] = ~masked.flatten(2, 3).all(2)
    return unmasked


def sample(x: Tensor, unmasked: Tensor) -> tuple[Tensor, Tensor]:
    """Up to SAMPLES unmasked tokens spread over the sequence, and which of the slots are filled.

    If all keys are behind a finite bias they still get the weight, so then any is sampled.
    """
    ranks = (unmasked | ~unmasked.any(-1, keepdim=True)).cumsum(-1)
    count = ranks[..., -1:]
    slot = torch.arange(min(recipe.SAMPLES, x.shape[2]), device=x.device)
    jitter = slot * recipe.SAMPLE_JITTER % recipe.SAMPLES
    spaced = (slot * count + jitter * count // recipe.SAMPLES) // len(slot)
    rank = spaced.where(count > recipe.SAMPLES, slot)
    token = torch.searchsorted(ranks, rank + 1).clamp(max=x.shape[2] - 1)
    return x.take_along_dim(token[..., None], 2), (rank < count)[..., None]


def statistics(x: Tensor, unmasked: Tensor, centring: float, floor: float) -> tuple[Tensor, Tensor]:
    """Each channel's centre, and its spread around it, from a sample without outlier tokens.

    The centre is the mean where that reaches `centring` times the mean magnitude, else zero.
    """
    x, filled = sample(x, unmasked)
    size = x.abs().amax(-1, keepdim=True)
    finite = filled & size.isfinite()
    typical = _mean_of(size.log2(), finite & (size > 0))
    kept = finite & (size.log2() <= typical + recipe.OUTLIER_LOG2)

    # Each token counts alike here, or a few large ones would pass for a mean.
    relative = x / size.clamp(min=recipe.QK_SCALE_FLOOR)
    off_zero = _mean_of(relative, kept).abs() >= centring * _mean_of(relative.abs(), kept)
    mean = _mean_of(x, kept).where(off_zero, 0)
    # Halves and absolute values, since differences and squares can overflow.
    deviation = (x / 2 - mean / 2).abs().where(kept, 0)
    shrink = (typical + recipe.PEAK_LOG2 - size.log2()).where(kept, 0).clamp(max=0).exp2()
    spread = torch.maximum(_mean_of(deviation, kept), (deviation * shrink).amax(2, True) / 5)
    level = (spread / spread.shape[-1]).sum(-1, keepdim=True)
    excess = softshrink((spread / level).clamp(min=floor).log2(), recipe.SPREAD_NOISE_LOG2)
    return mean, (level * excess.exp2()).where(level > recipe.QK_SCALE_FLOOR, 1)


def _mean_of(x: Tensor, chosen: Tensor) -> Tensor:
    return (x.where(chosen, 0) / chosen.sum(2, keepdim=True).clamp(min=1)).sum(2, keepdim=True)


def _over_its_mean(spread: Tensor) -> Tensor:
    return spread / (spread / spread.shape[-1]).sum(-1, keepdim=True)


def _hadamard(like: Tensor) -> Tensor:
    """Built on the device, since a CUDA graph cannot capture a copy from the host."""
    h = like.new_full((1, 1), 1 / 32**0.5)
    while len(h) < 32:
        h = torch.cat([torch.cat([h, h], 1), torch.cat([h, -h], 1)])
    return h


def rotate(x: Tensor) -> Tensor:
    """Mix channels in blocks of 32, which spreads an outlier channel over its block."""
    blocks = pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (blocks @ _hadamard(x)).flatten(-2)


def round_to(x: Tensor, dtype: str) -> Tensor:
    if dtype == "int8":
        return x.round()
    if dtype == "fp16":
        return x.half().float()
    step = (x.abs().log2().floor().clamp(min=-6) - 3).exp2()  # e4m3, on any device
    return (x / step).round() * step


def quantize_queries(q: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """A scale for each token."""
    size = q.abs().amax(-1, keepdim=True)
    scale = (size / recipe.QK_LIMIT[dtype]).clamp(min=recipe.QK_SCALE_FLOOR)
    return round_to(q / scale, dtype), scale


def quantize_keys(k: Tensor, unmasked: Tensor, group: int, dtype: str) -> tuple[Tensor, Tensor]:
    scale = group_scales(k, unmasked, group, recipe.QK_LIMIT[dtype], recipe.QK_SCALE_FLOOR)
    return round_to(k / scale[..., None], dtype).nan_to_num(0), scale


def centre_values(v: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """V less its mean, except for the keys that this would enlarge; and which those are."""
    uncentred = (v - mean).abs().amax(-1) > recipe.UNCENTRED_GROWTH * v.abs().amax(-1)
    return v.where(uncentred[..., None], v - mean), uncentred


def quantize_values(v: Tensor, unmasked: Tensor, group: int, dtype: str) -> tuple[Tensor, Tensor]:
    scale = group_scales(v, unmasked, group, recipe.V_LIMIT[dtype], recipe.V_SCALE_FLOOR)
    return round_to(v / scale[..., None], dtype).nan_to_num(0), scale


def group_scales(x: Tensor, unmasked: Tensor, group: int, limit: float, floor: float) -> Tensor:
    """Each key's scale: its group's where the group is even, else its own. NaN if not finite."""
    keys = x.shape[2]
    size = pad(x.abs().amax(-1), (0, -keys % group)).unflatten(-1, (-1, group))
    usable = pad(unmasked, (0, -keys % group)).unflatten(-1, (-1, group)) & size.isfinite()
    largest = size.amax(-1, keepdim=True)
    even = (
        usable.all(-1, keepdim=True)
        & (largest <= recipe.UNEVEN_OVER_MEAN * size.mean(-1, keepdim=True))
        & (largest <= recipe.UNEVEN_OVER_MIN * size.amin(-1, keepdim=True))
    )
    size = largest.where(even, size).flatten(-2)[..., :keys]
    return (size / limit).clamp(min=floor).where(size.isfinite(), math.nan)


class OnlineSoftmax:
    """The running softmax of a set of rows, and their running product with V."""

    def __init__(self, shape: torch.Size, device: torch.device, precision: Precision) -> None:
        self.precision = precision
        self.o = torch.zeros(shape, dtype=torch.float32, device=device)  # kept normalized
        self.row_sum = torch.zeros_like(self.o[..., :1])
        self.uncentred_sum = torch.zeros_like(self.row_sum)  # the uncentred keys' part of it
        self.row_max = torch.full_like(self.row_sum, -_FLOAT_MAX)  # so that -inf - max is -inf

    def add(
        self, logits: Tensor, v: Tensor, v_scale: Tensor, uncentred: Tensor, linear: Tensor | None
    ) -> None:
        """Take in one tile of keys. `linear` marks the rows that get the linear softmax."""
        tile_max = logits.amax(-1, keepdim=True).clamp(min=-_FLOAT_MAX)
        p = (logits - tile_max).exp()
        # V's scales move into P, which then fills its format in every row of every tile.
        weighted, pv = p * v_scale, self.precision.pv
        p_scale = weighted.amax(-1, keepdim=True).clamp(min=1e-30) / recipe.P_LIMIT[pv]
        if linear is not None:
            largest = p_scale * recipe.P_LIMIT[pv]
            p_scale = (largest / recipe.LINEAR_TOP).where(linear, p_scale)
            weighted = (linear_weights(weighted / largest) * p_scale).where(linear, weighted)
            p = (weighted / v_scale).where(linear, p)
        product = round_to(weighted / p_scale, pv) @ v
        if self.precision.accum != "fp32":
            product = product.half().float()

        new_max = torch.maximum(self.row_max, tile_max)
        rescale, tile_weight = (self.row_max - new_max).exp(), (tile_max - new_max).exp()
        old_sum, p = self.row_sum * rescale, p * tile_weight
        self.row_max, self.row_sum = new_max, old_sum + p.sum(-1, keepdim=True)  # of unrounded P
        self.uncentred_sum = self.uncentred_sum * rescale + (p * uncentred).sum(-1, keepdim=True)
        row_sum = self.row_sum.clamp(min=1)
        self.o = self.o * (old_sum / row_sum) + product * (p_scale * tile_weight / row_sum)
        if self.precision.accum == "fp16":  # its 11 bits; a power of two keeps it in range
            fraction, exponent = self.o.frexp()
            self.o = fraction.half().float().ldexp(exponent)

    def result(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted mean of V, the centred keys' share of the weight, and the log-sum-exp."""
        centred_share = 1 - self.uncentred_sum / self.row_sum
        return self.o, centred_share, self.row_max + self.row_sum.log()
