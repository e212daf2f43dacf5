"""The host's arithmetic for the CUDA kernels, against how the kernels index. Needs no GPU."""

from collections import Counter
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sageattn256.backends import head_groups
from sageattn256.backends.cuda import forward
from sageattn256.backends.cuda.variants import variant_for, variants
from sageattn256.bench.shapes import GRID, MODELS, WIDE
from sageattn256.core.architectures import ARCHITECTURES
from sageattn256.core.recipe import PRECISIONS, Precision
from sageattn256.ops import checks
from sageattn256.ops.arguments import PACKED, Arguments

SMS = {
    "sm_75": 40,
    "sm_80": 108,
    "sm_86": 82,
    "sm_87": 16,
    "sm_89": 128,
    "sm_90a": 132,
    "sm_120": 170,
}
KERNELS = [
    (row, backend) for row in dict.fromkeys(ARCHITECTURES.values()) for backend in row.backends
]
every_kernel = pytest.mark.parametrize(
    "kernel", KERNELS, ids=[f"{row.target}-{backend}" for row, backend in KERNELS]
)
seeded_examples = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(kernel, q, k, mask=None, causal=False, sequences=None, precision=None):
    """A call's argument, variant and bytes of workspace."""
    call = Arguments(q, k, k, mask, causal=causal)
    if sequences:
        count, queries, keys = sequences
        starts = meta(count + 1, dtype=torch.int32)
        call = call._replace(query_starts=starts, key_starts=starts, layout=PACKED)
        call = call._replace(max_queries=queries, max_keys=keys)
    problem = checks.problem_of(call)
    variant = variant_for(problem, kernel[1], precision or Precision(), kernel[0])
    p, workspace = forward.params_of(problem, variant, SMS[variant.target])
    return p, variant, workspace.size


@st.composite
def calls(draw):
    """`planned` for some call, and the starts of its keys if they are packed."""
    batch, kv_heads, group = (draw(st.integers(1, most)) for most in (3, 3, 4))
    heads, head_dim = kv_heads * group, draw(st.sampled_from([40, 64, 128, 160, 256]))
    queries = draw(st.integers(1, 200) | st.integers(1000, 3000))
    keys = draw(st.integers(1, 200) | st.integers(1000, 9000))
    how = {"causal": draw(st.booleans()), "precision": draw(st.sampled_from(PRECISIONS))}
    if draw(st.booleans()):
        sizes = [draw(st.sampled_from([1, size])) for size in (batch, heads, queries, keys)]
        how["mask"] = meta(*sizes, dtype=torch.bool)
    q, k = meta(batch, heads, queries, head_dim), meta(batch, kv_heads, keys, head_dim)
    starts = None
    if draw(st.booleans()):
        starts = [0]
        for _ in range(batch - 1):
            starts.append(starts[-1] + draw(st.integers(0, keys)))
        starts.append(starts[-1] + keys)
        q, k = meta(batch * queries, heads, head_dim), meta(starts[-1], kv_heads, head_dim)
        how["sequences"] = (batch, queries, keys)
    return *planned(draw(st.sampled_from(KERNELS)), q, k, **how), starts


def stored_tiles(p, cta_k, starts):
    """Every tile that the pre-pass writes, as Params::first_tile places it."""
    if starts is None:
        return list(range(p.batch * p.kv_heads * p.key_tiles))
    return [
        head * (p.packed_keys // cta_k + p.batch) + start // cta_k + b + tile
        for head, (b, (start, end)) in product(range(p.kv_heads), enumerate(pairwise(starts)))
        for tile, _ in enumerate(range(start, end, cta_k))
    ]


@seeded_examples
@given(calls())
def test_regions_are_aligned_apart_and_inside_the_workspace(call):
    p, variant, size, starts = call
    tiles = stored_tiles(p, variant.config.cta_k, starts)
    assert len(set(tiles)) == len(tiles)
    unmasked_heads = p.mask_batches * min(p.mask_heads, p.kv_heads)
    partial_rows = (p.work_tiles - p.unsplit_work_tiles) * min(p.queries, variant.config.cta_q)
    reads_bits = variant.mask_dtype is not None and not variant.mask_of_keys
    mask_tiles = p.mask_batches * p.mask_heads * p.mask_blocks * p.key_tiles
    bit_rows = reads_bits * mask_tiles * p.mask_rows
    size_of = variant.element_bytes
    used = [
        (p.tile_region, (max(tiles) + 1) * size_of["Tile"]),
        (p.scale_region, (max(tiles) + 1) * size_of["TileScales"]),
        (p.channel_region, p.batch * p.kv_heads * size_of["Channels"]),
        (p.coverage_region, mask_tiles),
        (p.unmasked_region, unmasked_heads * p.key_tiles * variant.config.cta_k // 8),
        (p.mask_bit_region, bit_rows * size_of["KeyBits"]),
        (p.partial_region, partial_rows * size_of["Partial"]),
        (p.counter_region, size_of["Counters"]),
        (p.runs_done_region, 4 * p.batch * p.kv_heads),
    ]
    for (start, length), (following, _) in pairwise([*sorted(used), (size, 0)]):
        assert start % 16 == 0 and 0 <= start <= following - length


@seeded_examples
@given(calls())
def test_work_tiles_cover_every_block_of_queries_once(call):
    p, variant, *_ = call
    assert 0 <= p.query_blocks * variant.config.cta_q - p.queries < variant.config.cta_q
    assert 0 <= p.key_tiles * variant.config.cta_k - p.keys < variant.config.cta_k
    shares = Counter(dict.fromkeys(range(p.unsplit_work_tiles), p.kv_splits))
    shares.update(
        p.unsplit_work_tiles + split // p.kv_splits
        for split in range(p.work_tiles - p.unsplit_work_tiles)
    )
    assert shares == dict.fromkeys(range(p.batch * p.heads * p.query_blocks), p.kv_splits)


@seeded_examples
@given(calls())
def test_the_pre_pass_has_runs_for_every_kv_head(call):
    p, *_ = call
    assert p.early_runs > 0 and 1 <= p.interleaved_heads <= p.batch * p.heads
    assert (p.late_runs > 0) == (p.prepass_sms > 0) == (p.early_heads < p.batch * p.kv_heads)


@pytest.mark.parametrize("shape", [(2, 12, 4360, 256), (1, 24, 4608, 128)])
def test_an_overlapping_pre_pass_fits_the_gpu_at_once(shape):
    x = meta(*shape)
    p, variant, _ = planned((ARCHITECTURES[9, 0], "hopper"), x, x)
    assert (
        p.prepass_sms
        and 0.9 < 2 * p.early_heads * p.early_runs / 132 / variant.quantize_blocks <= 1
    )


def test_one_query_against_many_keys_is_split():
    p, *_ = planned((ARCHITECTURES[9, 0], "hopper"), meta(1, 2, 1, 128), meta(1, 2, 100_000, 128))
    assert p.unsplit_work_tiles == 0 and p.work_tiles > 132 / 2


def share_of_inputs(kernel, shape, mask=None):
    x = meta(shape.batch, shape.heads, shape.tokens, shape.head_dim)
    return planned(kernel, x, x, mask, shape.causal)[2] / (3 * x.nbytes)


@every_kernel
@pytest.mark.parametrize("factor", [1, 10, 100], ids="{}x".format)
def test_the_workspace_stays_within_a_fixed_share_of_the_inputs(kernel, factor):
    shapes = [shape.longer(factor) for shape in (*MODELS, *GRID, WIDE)]
    for shape in shapes:
        padding = meta(shape.batch, 1, 1, shape.tokens, dtype=torch.bool)
        assert share_of_inputs(kernel, shape) <= 0.6, shape
        assert share_of_inputs(kernel, shape, padding) <= 0.6, shape


@every_kernel
def test_the_workspace_grows_no_faster_than_the_tokens(kernel):
    for shape in MODELS:
        # Split keys come and go with the last wave, and a long call has next to none.
        long, longer = (share_of_inputs(kernel, shape.longer(factor)) for factor in (100, 1000))
        assert longer <= 1.01 * long, shape


@pytest.mark.parametrize("row", ARCHITECTURES.values(), ids=lambda row: row.target)
def test_every_variant_fits_its_architectures_shared_memory(row):
    assert not [str(v) for v in variants(row.target) if v.shared_bytes > row.shared_memory]


@every_kernel
@pytest.mark.parametrize(("head_dim", "causal"), [*product((64, 128, 256), (False, True))])
def test_a_models_call_gets_a_variant_that_is_checked_for_spills(kernel, head_dim, causal):
    x = meta(1, 2, 300, head_dim)
    _, variant, _ = planned(kernel, x, x, causal=causal)
    assert variant.default and variant in variants(variant.target)


@every_kernel
@pytest.mark.parametrize("wanted", [{}, {"density": 0.2}, {"max_error": 0.03}], ids=str)
@pytest.mark.parametrize("shape", [(1, 40, 75_600, 128), (2, 24, 300_000, 128)], ids=str)
def test_long_video_is_worked_through_in_256_mib(kernel, shape, wanted):
    x = meta(*shape)
    problem = checks.problem_of(Arguments(x, x, x, **wanted))
    variant = variant_for(problem, kernel[1], Precision(), kernel[0])

    def size(part):
        workspace = forward.workspace_of(part, variant, SMS[variant.target])
        return workspace.size + workspace.beside

    parts = [group.of_problem(problem) for group in head_groups.groups(problem, size)]
    assert 64 * 2**20 < max(map(size, parts)) <= 256 * 2**20
