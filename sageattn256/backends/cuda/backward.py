"""The backward pass of the `hopper` and `mma` backends: its params, workspace and grids."""

from dataclasses import replace
from functools import cache, partial

from ...core.architectures import BY_TARGET
from ...core.problem import BackwardLaunch, Problem, Tensors, views
from ...core.recipe import Precision
from ...runtime import nvrtc
from ...runtime.driver import KernelLaunch
from .. import selfcheck
from ..head_groups import groups
from . import forward, variant_in_force
from .backward_variants import BackwardParams, BackwardVariant, backward_of
from .launcher import Launcher, Workspace
from .structs import Params

_POINTERS = [f"{pair}.{name}" for pair in ("qk", "ov") for name in Tensors._fields]
_POINTERS += ["dq", "dk", "dv"]


def prepare(
    name: str, problem: Problem, gradient_problem: Problem, precision: Precision
) -> BackwardLaunch:
    # dO is loaded as Q is, so the kernels and their self-check are aligned only if it is too.
    if not replace(gradient_problem, q=gradient_problem.out).aligned:
        problem = replace(problem, aligned_pointers=False)
    forward_variant = variant_in_force(name, problem, precision)
    card = BY_TARGET[name.partition(":")[2] or forward_variant.target]
    variant = backward_of(forward_variant, card, problem.block_size)

    def workspace_bytes(part: Problem) -> int:
        return params_of(part, gradient_problem, variant)[1].size

    # A plan takes nothing from the gradients' problem but its strides, which all groups share.
    plan_of = cache(lambda part: plan(part, gradient_problem, variant))
    plans = [(g, plan_of(g.of_problem(problem))) for g in groups(problem, workspace_bytes)]
    prepare_sample = partial(plan, variant=variant)
    subject = selfcheck.Subject(str(variant), nvrtc.identity(), Precision(), prepare_sample, True)
    selfcheck.require(subject, problem)
    if len(plans) == 1:
        return plans[0][1]

    def launch(tensors: Tensors, gradients: Tensors) -> None:
        tensors, gradients = views(problem, tensors), views(gradient_problem, gradients)
        for group, launch_group in plans:
            launch_group(group.of_tensors(tensors), group.of_tensors(gradients))

    return launch


def plan(problem: Problem, gradient_problem: Problem, variant: BackwardVariant) -> BackwardLaunch:
    """What launches one problem's backward kernels."""
    p, workspace = params_of(problem, gradient_problem, variant)
    launcher = Launcher(variant, problem.device, p, workspace, _launches(p.qk, variant), _POINTERS)

    def launch(tensors: Tensors, gradients: Tensors) -> None:
        ov = tensors._replace(q=gradients.out, k=tensors.v, lse=gradients.lse)
        launcher((*tensors, *ov, gradients.q, gradients.k, gradients.v))

    return launch


def params_of(
    problem: Problem, gradient_problem: Problem, variant: BackwardVariant
) -> tuple[BackwardParams, Workspace]:
    """The kernels' params but for their pointers, and the workspace that they lay out."""
    # With one SM, the schedule has no KV splits and no overlapped pre-pass.
    qk, workspace = forward.params_of(problem, variant, sms=1)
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
    ):
        setattr(owner, region, workspace.reserve(size))
    return p, workspace


def _launches(p: Params, variant: BackwardVariant) -> list[KernelLaunch]:
    """A kernel that takes the forward pass's Params is given one of the two in BackwardParams."""
    threads, kv_heads, heads = variant.threads, p.batch * p.kv_heads, p.batch * p.heads
    qk, ov = BackwardParams.qk.offset, BackwardParams.ov.offset
    statistics = forward.statistics_launch(p, variant)
    launches = [
        forward.classify_mask_launch(p, variant)._replace(params_offset=qk),
        statistics._replace(params_offset=qk),
        statistics._replace(params_offset=ov, may_start_early=False),
        KernelLaunch("prepare_keys", 2 * kv_heads * p.key_tiles, threads["quantize"]),
        KernelLaunch("prepare_queries", heads * p.query_blocks, 2 * variant.config.cta_q),
    ]
    for name, blocks_each in variant.passes.items():
        count, tiles = (heads, p.query_blocks) if name == "dq_pass" else (kv_heads, p.key_tiles)
        blocks = blocks_each * count * -(-tiles // variant.row_tiles)
        launches.append(KernelLaunch(name, blocks, threads["attention"], variant.shared_bytes))
    return launches
