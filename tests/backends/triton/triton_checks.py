"""The Triton kernels in Triton's interpreter. test_triton_interpreted.py runs this file."""

import math
from itertools import pairwise

import pytest
import torch
import triton.language as tl
import triton_interpreter
from large_logits import LARGE_LOGITS
from support import additive, exact_lse, shifted

from sageattn256 import UnsupportedError, sageattn, sageattn_varlen
from sageattn256.backends import head_groups
from sageattn256.backends import triton as backend
from sageattn256.backends.reference import forward as reference
from sageattn256.backends.triton import uncentred
from sageattn256.backends.triton.plan import Plan
from sageattn256.backends.triton.tiles import choose_tiles
from sageattn256.core import recipe
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.problem import Tensors
from sageattn256.ops import checks
from sageattn256.ops.arguments import Arguments

triton_interpreter.mend()

LIMITS = {"int8": 0.02, "fp8": 0.045, "fp16": 0.015}
HALF_SUMS = recipe.Precision("int8", "fp8", "fp16")


def normal(queries=20, keys=140, head_dim=24, heads=1, kv_heads=1, batch=1):
    q = torch.randn(batch, heads, queries, head_dim)
    return q.half(), *torch.randn(2, batch, kv_heads, keys, head_dim).half()


def attend(q, k, v, **options):
    return sageattn(q, k, v, backend="triton", **options)


def error(q, k, v, precision=None, **options):
    out = attend(q, k, v, **options, **(precision.options() if precision else {}))
    return relative_error(out, exact_attention(q, k, v, **options))


@pytest.fixture
def poisoned_memory():
    """torch.empty then gives NaN and the largest integers."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("precision", [p for p in recipe.PRECISIONS if p != recipe.LINEAR], ids=str)
def test_each_precision_errs_as_the_reference_does(precision, poisoned_memory):
    q, k, v = normal(queries=64, head_dim=64)
    v += 1
    model = sageattn(q, k, v, backend="reference", **precision.options())
    expected = relative_error(model, exact_attention(q, k, v))
    assert error(q, k, v, precision) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("capability", [(8, 6), (9, 0), (10, 0)])
def test_each_family_of_tiles_at_head_dim_256(capability, poisoned_memory):
    q, k, v = normal(head_dim=256)
    problem = checks.problem_of(Arguments(q, k, v))
    out, precision = torch.empty_like(q), recipe.Precision()
    Plan(problem, precision, choose_tiles(capability, 256, precision))(Tensors(q, k, v, out))
    assert relative_error(out, exact_attention(q, k, v)) < LIMITS["int8"]


def test_fp16_sums_hold_the_largest_products():
    q, k, v = normal(queries=2, keys=384)
    v = torch.full_like(v, 2000).index_fill(2, torch.arange(256, 384), -2000)
    for accum in ("fp16", "fp16+fp32"):
        assert error(q * 0, k, v, recipe.Precision("int8", "fp16", accum)) < 0.005


def test_causal_grouped_heads_with_a_negative_scale_and_their_lse():
    q, k, v = normal(queries=200, keys=200, heads=2)
    k += 3
    out, lse = attend(q, k, v, is_causal=True, sm_scale=-0.2, return_lse=True)
    assert relative_error(out, exact_attention(q, k, v, is_causal=True, sm_scale=-0.2)) < 0.02
    assert (lse - exact_lse(q, k, is_causal=True, sm_scale=-0.2)).abs().max() < 0.05


def test_mixed_dtypes_and_any_strides():
    q, k, v = normal(keys=30, heads=2, kv_heads=2, batch=2)
    q = q.bfloat16().mT.contiguous().mT
    k = k.float().transpose(1, 2).contiguous().transpose(1, 2)
    assert error(q, k, v[:1].expand_as(v)) < LIMITS["int8"]


def test_tensors_and_masks_that_start_at_odd_addresses():
    q, k, v = normal(keys=30)
    mask = torch.rand(20, 30) > 0.3
    *moved, moved_mask = map(shifted, (q, k, v, mask))
    assert torch.equal(attend(*moved, attn_mask=moved_mask), attend(q, k, v, attn_mask=mask))


@pytest.mark.parametrize("factor", [1, 6], ids=["Gaussian", "coarse"])
def test_out_may_be_a_fused_q_or_start_at_an_odd_address(factor):
    q, k, v = (factor * torch.randn(1, 140, 3, 1, 24)).half().permute(2, 0, 3, 1, 4)
    expected = attend(q, k, v)
    assert torch.equal(attend(q, k, v, out=shifted(torch.zeros_like(expected))), expected)
    assert torch.equal(attend(q, k, v, out=q), expected)


def test_the_statistics_are_the_references():
    q, k, v = (x * torch.randn(40).exp() + 1 for x in normal(50, 300, 40, heads=3))
    k[:, :, ::9] *= 100
    v *= torch.randn(300, 1).exp()
    mask = torch.rand(300) > 0.3
    problem = checks.problem_of(Arguments(q, k, v, mask))
    plan = Plan(problem, recipe.Precision(), choose_tiles((9, 0), 64, recipe.Precision(), True))
    for step in plan.kernel_calls(Tensors(q, k, v, torch.empty_like(q), None, mask)):
        step.kernel[step.grid](*step.arguments, **step.options)
    table = step.arguments[4][0, :, :40]

    every, unmasked = torch.ones(1, 1, 150, dtype=torch.bool), mask.view(1, 1, -1)
    floor = recipe.QK_SPREAD_FLOOR
    q_mean, q_spread = reference.statistics(q.view(1, 1, 150, 40), every, math.inf, floor)
    k_mean, k_spread = reference.statistics(k, unmasked, 0, floor)
    of_values = reference.statistics(v, unmasked, recipe.V_CENTRING["int8"], recipe.V_SPREAD_FLOOR)
    q_log, k_log = ((x / x.mean()).log2() for x in (q_spread, k_spread))
    expected = torch.cat([q_mean, q_log, k_mean, k_log, *of_values]).squeeze()
    torch.testing.assert_close(table, expected, atol=1e-4, rtol=1e-4)


def test_queries_are_rounded_as_in_the_reference():
    q, k, v = normal(queries=1, keys=1, head_dim=80)
    q[..., 32:] = 0  # the first Hadamard block alone holds anything
    problem = checks.problem_of(Arguments(q, k, v))
    plan = Plan(problem, recipe.Precision(), choose_tiles((8, 0), 128, recipe.Precision()))
    for step in plan.kernel_calls(Tensors(q, k, v, torch.empty_like(q))):
        step.kernel[step.grid](*step.arguments, **step.options)
    every = torch.ones(1, 1, 1, dtype=torch.bool)
    _, spread = reference.statistics(q.float(), every, math.inf, recipe.QK_SPREAD_FLOOR)
    balance = ((spread.mean() / spread).log2() / 2).round().exp2()  # one key has no spread
    expected, _ = reference.quantize_queries(reference.rotate(q * balance), "int8")
    stored = step.arguments[0][0, 0, :96]
    assert stored.view(3, 32).sort().values.tolist() == expected.view(3, 32).sort().values.tolist()


def test_offsets_beyond_32_bits():
    _, k, _ = normal(keys=3)
    spread_out = torch.empty_strided(k.shape, (0, 0, 2**30 + 16, 1), dtype=k.dtype).copy_(k)
    assert torch.equal(attend(spread_out, spread_out, spread_out), attend(k, k, k))


@pytest.mark.parametrize("hide", [False, -math.inf, -60000.0], ids=str)
def test_what_masked_keys_hold_changes_nothing(hide, poisoned_memory):
    q, k, v = normal(keys=300)
    keep = (torch.arange(300) >= 100).view(1, -1)
    mask = keep if hide is False else torch.zeros(1, 300).masked_fill(~keep, hide)
    clean = attend(q, k, v, attn_mask=mask)
    k[:, :, :100], v[:, :, :100] = k[:, :, :100] * 100, 60000 if hide == -60000 else math.nan
    assert torch.equal(attend(q, k, v, attn_mask=mask), clean)
    assert relative_error(clean, exact_attention(q, k[:, :, 100:], v[:, :, 100:])) < LIMITS["int8"]


@pytest.mark.parametrize("bias", [-100, -1e4])
def test_padding_behind_a_finite_bias_shapes_no_mean(bias):
    q, k, v = normal()
    keep = torch.arange(140) < 40
    k, v = (x.where(keep[:, None], x / 10 + 5 * torch.randn(24).half()) for x in (k, v))
    assert error(q, k, v, attn_mask=additive(keep, torch.float16, bias)) < LIMITS["int8"]


def test_keys_that_are_all_behind_a_bias_still_lose_their_mean():
    q, k, v = normal()
    assert error(q, k + 30, v, attn_mask=torch.full((140,), -100.0)) < LIMITS["int8"]


@pytest.mark.parametrize("precision", [recipe.Precision(), HALF_SUMS], ids=str)
@pytest.mark.parametrize("sinks", [[0], [130, 383]], ids=str)
def test_sinks_stay_uncentred(precision, sinks, poisoned_memory):
    q, k, v = normal(keys=384, head_dim=64)
    q[..., 0] += 8
    k[:, :, sinks] = (torch.arange(64) == 0).half() * 12
    v += 3 * torch.randn(64).sign()
    v[:, :, sinks] /= 100
    assert error(q, k, v, precision) < LIMITS[precision.pv]


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_sink_counts_only_for_the_rows_that_see_it(is_causal):
    q, k, v = normal(queries=140)
    v += 3
    v[:, :, 70] = 0
    bias = additive(torch.rand(140, 140) > 0.3, torch.float32)
    bias[:, 70] += 6
    assert error(q, k, v, attn_mask=bias, is_causal=is_causal) < 0.005


@pytest.mark.parametrize("rest", [1.0, torch.finfo(torch.float32).max])
def test_zeros_among_equal_values(rest):
    q, k, v = normal()
    v = torch.full(v.shape, rest).index_fill(2, torch.tensor([3]), 0)
    assert error(q.float(), k.float(), v) < LIMITS["int8"]


def test_one_kv_head_at_a_time_gives_the_same_bits(monkeypatch):
    q, k, v = normal(queries=5, keys=9, heads=4, kv_heads=2)
    mask = torch.rand(4, 5, 9) > 0.3
    problem = checks.problem_of(Arguments(q, k, v, mask))
    results = []
    for limit in (head_groups.MAX_WORKSPACE, 1):
        monkeypatch.setattr(head_groups, "MAX_WORKSPACE", limit)
        results.append((torch.zeros_like(q), torch.zeros(q.shape[:3])))
        backend.prepare(problem, recipe.Precision())(Tensors(q, k, v, *results[-1], mask))
    assert all(map(torch.equal, *results))


def test_a_padding_mask_of_each_query_head():
    mask = torch.arange(140) >= torch.tensor([0, 70]).view(2, 1, 1)
    assert error(*normal(heads=2), attn_mask=mask) < LIMITS["int8"]


@pytest.mark.parametrize("precision", [recipe.Precision(), HALF_SUMS], ids=str)
def test_a_transposed_bias_with_fully_masked_and_flat_rows(precision):
    q, k, v = normal(queries=40)
    bias = torch.randn(140, 40).mT
    bias[3], bias[5] = -math.inf, torch.finfo(torch.float32).min
    out, lse = attend(q, k, v, attn_mask=bias, return_lse=True, **precision.options())
    assert relative_error(out, exact_attention(q, k, v, attn_mask=bias)) < LIMITS[precision.pv]
    assert not out[0, 0, 3].any() and lse[0, 0, 3] == -math.inf
    assert relative_error(out[0, 0, 5], v[0, 0].double().mean(0)) < 2 * LIMITS[precision.pv]


@pytest.mark.parametrize("precision", [recipe.Precision(), HALF_SUMS], ids=str)
def test_non_finite_tokens_spoil_only_the_rows_that_see_them(precision):
    q, k, v = normal(queries=150, keys=150)
    q[0, 0, 130, 1], v[0, 0, 140, 2], k[0, 0, 145, 3] = math.nan, math.inf, math.nan
    out = attend(q, k, v, is_causal=True, **precision.options())
    assert out[0, 0].isnan().any(1).nonzero().flatten().tolist() == [130, *range(140, 150)]
    expected = exact_attention(*(x[:, :, :130] for x in (q, k, v)), is_causal=True)
    assert relative_error(out[:, :, :130], expected) < LIMITS[precision.pv]


def test_huge_logits_pick_one_key():
    _, k, v = normal(keys=128)
    k = torch.nn.functional.normalize(k.float(), dim=-1)
    assert error(k[:, :, :20] * 1e12, k, v) < LIMITS["int8"]


@pytest.mark.parametrize("kind", LARGE_LOGITS)
def test_large_logits(kind, poisoned_memory):
    q, k, v = LARGE_LOGITS[kind](*(x.float() for x in normal(70, 300, 40)))
    q, k, v, mask = q.half(), k.half(), v.half(), torch.rand(70, 300) > 0.1
    out, lse = attend(q, k, v, attn_mask=mask, return_lse=True)
    assert relative_error(out, exact_attention(q, k, v, attn_mask=mask)) < 0.03
    assert (lse - exact_lse(q, k, attn_mask=mask)).abs().max() < 0.25


def test_the_output_is_clamped():
    q, k, v = normal(keys=20)
    assert (attend(q, k, v.float() - 1e6) == -65504).all()


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(causal, poisoned_memory):
    query_starts, key_starts = [0, 70, 70, 75, 80], [0, 130, 135, 135, 160]
    q, k, v = (x[0].transpose(0, 1) for x in normal(80, 160))
    mask = torch.rand(4, 1, 70, 130) > 0.2
    starts = map(torch.tensor, (query_starts, key_starts))
    out = sageattn_varlen(q, k, v, *starts, 70, 130, causal, attn_mask=mask, backend="triton")
    assert not out[70:75].any()
    for i, (rows, keys) in enumerate(
        zip(pairwise(query_starts), pairwise(key_starts), strict=True)
    ):
        if i in (0, 3):
            own = [
                x[slice(*span)].transpose(0, 1)[None]
                for x, span in ((q, rows), (k, keys), (v, keys), (out, rows))
            ]
            own_mask = mask[i, :, : own[0].shape[2], : own[1].shape[2]]
            expected = exact_attention(*own[:3], is_causal=causal, attn_mask=own_mask)
            assert relative_error(own[3], expected) < LIMITS["int8"]


def test_unchecked_starts_are_clamped():
    q, k, v = (x[0].transpose(0, 1) for x in normal(20, 20))
    starts = torch.tensor([-5, 10**9, 3], dtype=torch.int32)
    problem = checks.problem_of(Arguments(q, k, v, None, starts, starts, 20, 20, checks.PACKED))
    plan = Plan(problem, recipe.Precision(), choose_tiles((9, 0), 64, recipe.Precision()))
    padded = torch.zeros(60, 1, 24, dtype=q.dtype)
    plan(Tensors(q, k, v, padded[20:40], None, None, starts, starts))
    expected = exact_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)))
    assert relative_error(padded[20:40, 0], expected[0, 0]) < LIMITS["int8"]
    assert not padded[:20].any() and not padded[40:].any()


def test_sparsity_and_gradients_are_refused():
    q, k, v = normal(queries=512, keys=512)
    for options in ({"block_mask": torch.ones(4, 4, dtype=torch.bool)}, {"density": 0.5}):
        with pytest.raises(UnsupportedError, match="'triton' takes no block_mask, density"):
            attend(q, k, v, **options)
    with pytest.raises(UnsupportedError, match="'triton' gives no gradients"):
        attend(q.requires_grad_(), k, v)


def test_a_sink_beyond_the_first_scan_of_tiles(monkeypatch):
    monkeypatch.setattr(uncentred, "TILES_SCANNED", tl.constexpr(2))
    q, k, v = normal(keys=400)
    v += 3
    v[:, :, [5, 300, 399]] = 0
    k[:, :, [5, 300, 399]] = q[:, :, :3]
    assert error(q, k, v) < 0.005
