"""The backward pass of the `hopper` and `mma` backends: its params, workspace and grids."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...core.architectures import BY_TARGET
from ...core.problem import BackwardLaunch, Problem, Tensors
from ...core.recipe import Precision
from ...runtime import nvrtc
from ...runtime.driver import KernelLaunch
from .. import selfcheck
from . import forward, variant_in_force
from .backward_variants import QUERY_RECORD_BYTES, BackwardParams, BackwardVariant, backward_of
from .grouped import in_groups
from .launcher import Launcher, Workspace
from .structs import Params

_POINTERS = [f"{pair}.{name}" for pair in ("qk", "ov") for name in forward.POINTERS]
_POINTERS += ["dq", "dk", "dv"]
# The fallback's blocks loop over the work, so that few have to start only to find none.
_FALLBACK_BLOCKS = 4  # for each SM


def prepare(
    name: str, problem: Problem, gradient_problem: Problem, precision: Precision
) -> BackwardLaunch:
    # dO is loaded as Q is, so the kernels and their self-check are aligned only if it is too.
    if not replace(gradient_problem, q=gradient_problem.out).aligned:
        problem = replace(problem, aligned_pointers=False)
    forward_variant = variant_in_force(name, problem, precision)
    card = BY_TARGET[name.partition(":")[2] or forward_variant.target]
    variant = backward_of(forward_variant, card, problem.block_size)

    # A plan takes nothing from the gradients' problem but its strides, which all groups share.
    launch = in_groups(
        (problem, gradient_problem),
        lambda part: params_of(part, gradient_problem, variant)[1],
        partial(plan, gradient_problem=gradient_problem, variant=variant),
    )
    # Each way is checked alone, or the fallback could cover up a fault of the 8-bit passes.
    for fallback in (False, True):
        kernel = str(variant) + " fallback" * fallback
        prepare_sample = partial(plan, variant=variant, fallback=fallback)
        subject = selfcheck.Subject(kernel, nvrtc.identity(), Precision(), prepare_sample, True)
        selfcheck.require(subject, problem)
    return launch


def plan(
    problem: Problem,
    gradient_problem: Problem,
    variant: BackwardVariant,
    classified: bool = False,
    fallback: bool | None = None,
) -> Callable[..., None]:
    """What launches one problem's backward kernels; `classified` is as in the forward pass.

    `fallback` decides for all heads what judge_heads otherwise decides for each.
    """
    sms = torch.cuda.get_device_properties(problem.device).multi_processor_count
    p, workspace = params_of(problem, gradient_problem, variant, classified)
    p.forced_fallback = -1 if fallback is None else fallback
    classify = forward.classifying(p.qk, variant, classified)
    launches = [launch._replace(params_offset=BackwardParams.qk.offset) for launch in classify]
    launches += _launches(p.qk, variant, sms)
    launcher = Launcher(variant, problem.device, p, workspace, launches, _POINTERS)

    def launch(tensors: Tensors, gradients: Tensors, memory: Tensor | None = None) -> None:
        ov = tensors._replace(q=gradients.out, k=tensors.v, lse=gradients.lse)
        launcher((*tensors[:-1], *ov[:-1], gradients.q, gradients.k, gradients.v), memory)

    return launch


def params_of(
    problem: Problem, gradient_problem: Problem, variant: BackwardVariant, classified: bool = False
) -> tuple[BackwardParams, Workspace]:
    """The kernels' params but for their pointers, and the workspace that they lay out."""
    # With one SM, the schedule has no KV splits and no overlapped pre-pass.
    qk, workspace = forward.params_of(problem, variant, sms=1, classified=classified)
    workspace.pointers = {"qk.workspace": 0, "ov.workspace": 0}
    p = BackwardParams(
        ov=qk,
        qk=qk,
        dq_strides=gradient_problem.q.strides,
        dk_strides=gradient_problem.k.strides,
        dv_strides=gradient_problem.v.strides,
    )
    p.ov.q_strides, p.ov.k_strides = gradient_problem.out.strides, problem.v.strides

    def stored(heads: int, packed_tokens: int, tiles: int) -> int:
        if problem.packed:
            return heads * (packed_tokens // variant.config.cta_k + problem.batch)
        return heads * problem.batch * tiles

    queries = stored(qk.heads, qk.packed_queries, qk.query_blocks)
    keys = stored(qk.kv_heads, qk.packed_keys, qk.key_tiles)
    sizes = variant.element_bytes
    for owner, region, size in (
        (p.ov, "tile_region", keys * sizes["Tile"]),
        (p.ov, "scale_region", keys * sizes["TileScales"]),
        (p.ov, "channel_region", qk.batch * qk.kv_heads * sizes["Channels"]),
        (p, "q_region", queries * sizes["Tile"]),
        (p, "d_out_region", queries * sizes["Tile"]),
        (p, "key_term_region", keys * variant.terms_bytes),
        (p, "query_term_region", queries * variant.terms_bytes),
        (p, "dv_term_region", queries * variant.terms_bytes),
        (p, "record_region", queries * variant.config.cta_q * QUERY_RECORD_BYTES),
        (p, "fallback_region", qk.batch * qk.kv_heads * sizes["int"]),
    ):
        setattr(owner, region, workspace.reserve(size))
    return p, workspace


def _launches(p: Params, variant: BackwardVariant, sms: int) -> list[KernelLaunch]:
    """A kernel that takes the forward pass's Params is given one of the two in BackwardParams."""
    threads, kv_heads, heads = variant.threads, p.batch * p.kv_heads, p.batch * p.heads
    qk, ov = BackwardParams.qk.offset, BackwardParams.ov.offset
    statistics = forward.statistics_launch(p, variant)
    launches = [
        statistics._replace(params_offset=qk),
        statistics._replace(params_offset=ov, may_start_early=False),
        KernelLaunch("prepare_keys", 2 * kv_heads * p.key_tiles, threads["quantize"]),
        KernelLaunch("prepare_queries", heads * p.query_blocks, 2 * variant.config.cta_q),
    ]
    for name, blocks_each in variant.passes.items():
        count, tiles = (heads, p.query_blocks) if name == "dq_pass" else (kv_heads, p.key_tiles)
        blocks = blocks_each * count * -(-tiles // variant.row_tiles)
        launches.append(KernelLaunch(name, blocks, threads["attention"], variant.shared_bytes))
    return [
        *launches,
        KernelLaunch("judge_heads", kv_heads, threads["judge"]),
        KernelLaunch("fallback_sums", _FALLBACK_BLOCKS * sms, threads["fallback"]),
        KernelLaunch("fallback_passes", _FALLBACK_BLOCKS * sms, threads["fallback"]),
    ]
