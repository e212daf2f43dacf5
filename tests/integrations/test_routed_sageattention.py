"""The alias's functions mean what the package's do, whichever way they are routed."""

import inspect
import math

import pytest
import torch
from support import HARD, additive, assert_close, assert_same_bits, coin, on_backends, qkv

import sageattn256
from sageattn256 import enable
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.integrations import sageattention as alias
from sageattn256.utils.torch_private import torch_attention

both_ways = pytest.mark.parametrize("always", [False, True], ids=["torch", "quantized"])


@pytest.mark.parametrize(("speedup", "quantized"), [(2.0, True), (0.8, False)])
def test_without_enable_the_faster_way_is_taken(fake_gpu, speedup, quantized):
    fake_gpu.speedup, (q, k, v) = speedup, qkv()
    expected = (sageattn256.sageattn if quantized else torch_attention)(q, k, v)
    assert_same_bits(alias.sageattn(q, k, v), expected)


@pytest.mark.parametrize(
    ("train", "speedup", "quantized"), [(False, 2.0, 0), (True, 0.78, 0), (True, 2.0, 1)]
)
def test_gradients_are_quantized_where_asked_for_and_faster(fake_gpu, train, speedup, quantized):
    fake_gpu.speedup, inputs = speedup, [x.requires_grad_() for x in qkv()]
    with enable(train=train) as enabled:
        found = torch.autograd.grad(alias.sageattn(*inputs).square().sum(), inputs)
    expected = torch.autograd.grad(torch_attention(*inputs).square().sum(), inputs)
    assert enabled.stats.quantized == quantized
    for each, exact in zip(found, expected, strict=True):
        assert relative_error(each, exact) <= 0.04 * quantized


CALLS = {
    "grouped heads": lambda: (qkv(heads=4, kv_heads=2), {"sm_scale": 0.1}),
    "causal with more keys": lambda: (qkv(), {"is_causal": True}),
    "causal with a mask": lambda: (qkv(), {"is_causal": True, "attn_mask": torch.randn(150, 333)}),
    "a mask of keys": lambda: (qkv(heads=4, kv_heads=2), {"attn_mask": coin(333)}),
    "a wider mask": lambda: (qkv(), {"attn_mask": additive(coin(150, 333), torch.float32)}),
    "mixed dtypes": lambda: ((*qkv(dtype=torch.float16)[:2], qkv()[2]), {}),
}


@on_backends("reference", "mma")
@both_ways
@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_meaning_and_its_outputs_memory(backend, always, name):
    tensors, options = CALLS[name]()
    expected = exact_attention(*tensors, **options)
    options = {key: backend.put(value) for key, value in options.items()}
    for layout, axes in (("HND", (1, 1)), ("NHD", (1, 2))):
        q, k, v = (backend.put(x).transpose(*axes) for x in tensors)
        with enable(always=always, backend=backend.name) as enabled:
            out = alias.sageattn(q, k, v, layout, **options)
        assert enabled.stats.quantized == always
        assert (out.dtype, out.stride()[1:]) == (q.dtype, q.stride()[1:])
        assert_close(out.transpose(*axes).cpu(), expected, HARD if always else 0.006)


def test_a_row_behind_a_wider_masks_lowest_float_is_not_hidden():
    (q, k, v), mask = qkv(), torch.zeros(150, 333)
    mask[0], mask[1] = torch.finfo(torch.float32).min, -math.inf
    out = alias.sageattn(q, k, v, attn_mask=mask)
    assert relative_error(out[:, :, 0], v.double().mean(2)) < 0.01
    assert not out[:, :, 1].any()


@both_ways
def test_autocast_changes_no_dtype_and_overflows_nothing(always):
    q, k, v = qkv()
    with enable(always=always), torch.autocast("cpu", torch.float16):
        assert_close(alias.sageattn(q, k, v * 1e6), exact_attention(q, k, v * 1e6))
        assert alias.sageattn(q.float(), k.float(), v.float()).dtype == torch.float32


@pytest.mark.parametrize("name", alias.__all__[1:-1])
def test_a_kernels_name_keeps_its_signature_and_its_formats(name):
    routed, own = getattr(alias, name), getattr(sageattn256, name)
    assert inspect.signature(routed) == inspect.signature(own)
    causal = ("cuda", True) if name.endswith("triton") else (True,)
    call = *qkv(), "HND", *causal
    with enable(always=True, qk_dtype="fp8", softmax="linear") as enabled:
        assert_same_bits(routed(*call, sm_scale=0.1), own(*call, sm_scale=0.1))
    assert enabled.stats.quantized == 1


def test_heads_that_do_not_group_are_an_error():
    with pytest.raises(ValueError, match="multiple of k's"):
        alias.sageattn(*qkv(heads=1, kv_heads=2))


def test_an_lse_is_always_quantized_with_enables_formats():
    call = *(x.transpose(1, 2) for x in qkv()), "NHD"
    with enable(pv_dtype="fp16") as enabled:
        found = alias.sageattn(*call, return_lse=True)
    expected = sageattn256.sageattn(*call, return_lse=True, pv_dtype="fp16")
    assert enabled.stats.quantized == 1
    for each, own in zip(found, expected, strict=True):
        assert_same_bits(each, own)


def test_the_packages_own_keywords_and_its_own_function_always_quantize():
    q, k, v = qkv(300, 300)
    with enable():
        expected, out = sageattn256.sageattn(q, k, v), torch.empty_like(q)
        assert alias.sageattn(q, k, v, out=out) is out
    assert_same_bits(out, expected)
    assert not torch.equal(expected, torch_attention(q, k, v))


@both_ways
def test_packed_sequences_are_causal_from_the_top_left(always):
    q, k, v = (x[0].transpose(0, 1) for x in qkv())
    bounds = torch.tensor([0, 100, 150]), torch.tensor([0, 200, 333])
    with enable(always=always) as enabled:
        out = alias.sageattn_varlen(q, k, v, *bounds, 100, 200, True)
    second = (x.transpose(0, 1)[None] for x in (q[100:], k[200:], v[200:]))
    assert_close(out[100:].transpose(0, 1)[None], exact_attention(*second, is_causal=True), HARD)
    assert enabled.stats.quantized == 2 * always and out.is_contiguous()


def test_all_of_it_compiles_whole():
    torch.compiler.reset()

    def program(q, k, v, bounds):
        first = alias.sageattn_qk_int8_pv_fp16_cuda(q, k, v, "NHD", scale=0.1)
        return first, alias.sageattn_varlen(q[0], k[0], v[0], bounds, bounds, 100, 100)

    call = *(x.transpose(1, 2) for x in qkv(150, 150)), torch.tensor([0, 100, 150])
    with enable(always=True):
        found = torch.compile(program, backend="aot_eager", fullgraph=True)(*call)
        for each, expected in zip(found, program(*call), strict=True):
            assert_close(each, expected.double(), HARD)


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_layout": "BHD"},
        {"causal": True},
        {"dropout_p": 0.1},
        {"pv_dtype": "fp4"},
        {"mask": None},
        {"attn_mask": [True]},
        {"sm_scale": "1"},
    ],
    ids=str,
)
def test_bad_input_gets_the_packages_error(options):
    errors = []
    for function in (alias.sageattn, sageattn256.sageattn):
        with pytest.raises((TypeError, ValueError)) as error:
            function(*qkv(), **options)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]
