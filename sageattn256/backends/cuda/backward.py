"""The backward pass of the `hopper` and `mma` backends: its argument, workspace and grids."""

import ctypes
import struct
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ...core.architectures import BY_TARGET
from ...core.problem import BackwardLaunch, Problem, Tensors, views
from ...core.recipe import Precision
from ...runtime import driver, nvrtc
from ...utils.torch_private import current_stream
from .. import selfcheck
from ..head_groups import groups
from . import variant_in_force
from .backward_variants import BackwardParams, BackwardVariant, backward_of
from .forward import describe as describe_forward
from .forward import lay_out, unmasked_words


def prepare(
    name: str, problem: Problem, gradient_problem: Problem, precision: Precision
) -> BackwardLaunch:
    # dO is loaded as Q is, so the kernels and their self-check are aligned only if it is too.
    if not replace(gradient_problem, q=gradient_problem.out).aligned:
        problem = replace(problem, aligned_pointers=False)
    forward = variant_in_force(name, problem, precision)
    card = BY_TARGET[name.partition(":")[2] or forward.target]
    variant = backward_of(forward, card, problem.block_size)

    def workspace_bytes(part: Problem) -> int:
        return describe(part, gradient_problem, variant)[1]

    # A plan takes nothing from the gradients' problem but its strides, which all groups share.
    plan_of = cache(lambda part: BackwardPlan(part, gradient_problem, variant))
    steps = [(g, plan_of(g.of_problem(problem))) for g in groups(problem, workspace_bytes)]
    prepare_sample = partial(BackwardPlan, variant=variant)
    subject = selfcheck.Subject(str(variant), nvrtc.describe(), Precision(), prepare_sample, True)
    selfcheck.require(subject, problem)
    if len(steps) == 1:
        return steps[0][1]

    def launch(tensors: Tensors, gradients: Tensors) -> None:
        tensors, gradients = views(problem, tensors), views(gradient_problem, gradients)
        for group, launch_group in steps:
            launch_group(group.of_tensors(tensors), group.of_tensors(gradients))

    return launch


def describe(
    problem: Problem, gradient_problem: Problem, variant: BackwardVariant
) -> tuple[BackwardParams, int]:
    """The kernels' argument but for its pointers, and the size of the workspace."""
    qk = describe_forward(problem, variant, sms=1)  # no KV splits, and no overlapped pre-pass
    end = lay_out(qk, problem, variant)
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
        setattr(owner, region, end)
        end += size + -size % 128
    return p, end


@cache
def _functions(variant: BackwardVariant, device: int) -> dict[str, Any]:
    kernels = dict.fromkeys(("statistics", "prepare_keys", "prepare_queries"), 0)
    kernels |= dict.fromkeys(variant.passes, variant.shared_bytes)
    if variant.mask_dtype or variant.sparsity:
        kernels["classify_mask"] = 0
    return driver.load(variant.build().cubin, device, kernels)


def _steps(p: Any, variant: BackwardVariant, device: int) -> list[list[driver.Step]]:
    """The kernels that take `qk` as their argument, and those that take it from `ov` on."""
    threads, kv_heads, heads = variant.threads, p.batch * p.kv_heads, p.batch * p.heads
    statistics = ("statistics", 3 * kv_heads, threads["statistics"], 0)
    mask_blocks = p.mask_batches * p.mask_heads * p.mask_blocks
    first = [("classify_mask", mask_blocks, threads["classify"], 0), statistics]
    second = [
        statistics,
        ("prepare_keys", 2 * kv_heads * p.key_tiles, threads["quantize"], 0),
        ("prepare_queries", heads * p.query_blocks, 2 * variant.config.cta_q, 0),
    ]
    for name, blocks_each in variant.passes.items():
        count, tiles = (heads, p.query_blocks) if name == "dq_pass" else (kv_heads, p.key_tiles)
        blocks = blocks_each * count * -(-tiles // variant.row_tiles)
        second.append((name, blocks, threads["attention"], variant.shared_bytes))
    functions = _functions(variant, device)
    return [
        [driver.Step(functions[name], *grid) for name, *grid in chain if grid[0]]
        for chain in (first, second)
    ]


_set_pointers = struct.Struct(f"{len(Tensors._fields) + 1}Q").pack_into  # and the workspace


class BackwardPlan:
    """Launches one problem's backward kernels. Safe to share between threads and streams."""

    def __init__(
        self, problem: Problem, gradient_problem: Problem, variant: BackwardVariant
    ) -> None:
        self._device = problem.device
        p, self._workspace_bytes = describe(problem, gradient_problem, variant)
        self._arguments = bytes(p)
        self._words_to_clear = unmasked_words(p.qk, variant) if p.qk.unmasked_cleared else 0
        index = problem.device.index
        overlap = torch.cuda.get_device_capability(problem.device) >= (9, 0)
        self._chains = [
            driver.Chain(steps, index, overlap) for steps in _steps(p.qk, variant, index)
        ]

    def __call__(self, tensors: Tensors, gradients: Tensors) -> None:
        stream = current_stream(self._device.index)
        workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
        base = workspace.data_ptr()
        p = BackwardParams.from_buffer_copy(self._arguments)
        ov = tensors._replace(q=gradients.out, k=tensors.v, lse=gradients.lse)
        for pair, own in ((p.qk, tensors), (p.ov, ov)):
            _set_pointers(pair, 0, *(0 if x is None else x.data_ptr() for x in own), base)
        p.dq, p.dk, p.dv = (x.data_ptr() for x in gradients[:3])

        first, second = self._chains
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(p.qk), ctypes.addressof(p))
        at = ctypes.addressof(arguments)
        first.launch(stream, at, base + p.qk.unmasked_region, self._words_to_clear)
        second.launch(stream, at + ctypes.sizeof(ctypes.c_void_p))
