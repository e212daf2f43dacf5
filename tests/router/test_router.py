import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from fake_gpu import Host
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from sageattn256 import UnsupportedError, router, sageattn, scaled_dot_product_attention
from sageattn256.core.accuracy import relative_error
from sageattn256.router import routes
from sageattn256.router.stats import Stats


def qkv(q=(2, 4, 33, 32), k=None, dtype=torch.float32):
    k = k or (*q[:-2], 47, q[-1])
    return [torch.randn(shape).to(dtype) for shape in (q, k, k)]


@pytest.mark.parametrize(
    ("q", "k", "mask", "options"),
    [
        ((33, 32), None, None, {}),
        ((33, 32), None, (33, 47), {}),
        ((3, 33, 32), None, (3, 1, 47), {}),
        ((4, 33, 32), (2, 47, 32), None, {"enable_gqa": True}),
        ((2, 4, 33, 32), None, None, {"is_causal": True}),
        ((2, 4, 33, 32), None, (4, 33, 47), {"scale": 0.05}),
        ((2, 4, 33, 32), (2, 2, 47, 32), None, {"enable_gqa": True}),
        ((2, 4, 33, 32), (2, 1, 47, 32), None, {}),
        ((2, 4, 33, 32), (1, 4, 47, 32), (2, 1, 1, 47), {}),
        ((2, 3, 2, 33, 32), None, (3, 1, 33, 47), {}),
        ((2, 3, 4, 33, 32), (2, 1, 2, 47, 32), (2, 1, 1, 1, 47), {"enable_gqa": True}),
    ],
)
def test_quantized_calls_mean_what_they_mean_in_torch(q, k, mask, options, fake_gpu):
    q, k, v = qkv(q, k)
    mask = mask and torch.rand(mask) > 0.3
    out = scaled_dot_product_attention(q, k, v, mask, **options)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **options)
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert 1e-4 < relative_error(out, expected) < 0.02


@pytest.mark.parametrize(
    ("tensors", "options", "reason"),
    [
        (lambda: qkv((1, 1, 8, 512)), {}, "head_dim above 256"),
        (lambda: qkv(dtype=torch.float64), {}, "dtype other than"),
        (lambda: [*qkv()[:2], torch.randn(2, 4, 47, 16)], {}, "V's head_dim"),
        (lambda: qkv((2, 1, 33, 32), (2, 4, 47, 32)), {}, "mismatched shapes"),
        (lambda: qkv((2, 4, 0, 32)), {}, "empty"),
        (qkv, {"dropout_p": 0.5}, "dropout"),
        (lambda: [x.requires_grad_() for x in qkv()], {}, "gradients"),
        (qkv, {"attn_mask": torch.zeros(33, 47, requires_grad=True)}, "gradients"),
    ],
)
def test_what_only_torch_can_do_goes_to_torch_or_raises_if_strict(
    tensors, options, reason, fake_gpu
):
    tensors = tensors()
    outs = []
    for attend in (scaled_dot_product_attention, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        outs.append(attend(*tensors, **options))
    assert torch.equal(*outs)
    assert outs[0].requires_grad == outs[1].requires_grad

    lenient = Host(always=True)
    assert lenient.attend(*tensors, **options) is None
    [(counted, calls)] = lenient.stats.exact.items()
    assert (reason in counted, calls, lenient.stats.quantized) == (True, 1, 0)
    shape = re.escape(str(tuple(tensors[0].shape)))
    with pytest.raises(UnsupportedError, match=f"in a.b .*{reason}.*{shape}"):
        Host(strict=True).attend(*tensors, **options, layer="a.b")


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        (lambda: qkv(k=(2, 2, 47, 32)), {}),
        (lambda: qkv(k=(2, 3, 47, 32)), {"enable_gqa": True}),
        (lambda: qkv(k=(2, 4, 47, 16)), {}),
        (lambda: [torch.randn(50)] * 3, {}),
        (lambda: [qkv()[0].half(), *qkv()[1:]], {}),
        (qkv, {"attn_mask": torch.ones(33, 46, dtype=torch.bool)}),
        (qkv, {"attn_mask": torch.ones(33, 47, dtype=torch.int64)}),
        (qkv, {"attn_mask": torch.ones(33, 47, dtype=torch.float16)}),
        (lambda: qkv((33, 32)), {"attn_mask": torch.ones(33, 47) > 0, "is_causal": True}),
    ],
)
def test_what_torch_refuses_gets_torchs_error(tensors, options, fake_gpu):
    with pytest.raises(RuntimeError) as expected:
        F.scaled_dot_product_attention(*tensors(), **options)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value)[:40])):
        scaled_dot_product_attention(*tensors(), **options)


def test_tensors_that_want_gradients_are_quantized_while_autograd_is_off():
    q, k, v = (x.requires_grad_() for x in qkv())
    for off in (torch.no_grad, torch.inference_mode):
        with off():
            assert torch.equal(Host(always=True).attend(q, k, v), sageattn(q, k, v))


def test_forward_mode_derivatives_and_vmap_go_to_torch(fake_gpu):
    q, k, v = qkv((3, 33, 32))
    q = q.mT.contiguous().mT  # so that torch runs its math kernel, the only one with a forward mode
    with forward_ad.dual_level():
        out = scaled_dot_product_attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)
        assert forward_ad.unpack_dual(out).tangent.abs().sum() > 0
    out = torch.vmap(scaled_dot_product_attention)(q, k, v)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_go_to_torch(fake_gpu):
    x = torch.nested.nested_tensor([torch.randn(2, 50, 32), torch.randn(2, 60, 32)])
    ours, torchs = scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x, x, x)
    assert torch.equal(ours[1], torchs[1])


def test_autocast_casts_every_tensor_as_in_torch(fake_gpu):
    q, k, v = qkv()
    k, bias = k.half(), torch.randn(33, 47)
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(q, k, v, bias)
        assert out.dtype == F.scaled_dot_product_attention(q, k, v, bias).dtype == torch.bfloat16
    q, k, v, bias = (x.bfloat16() for x in (q, k, v, bias))
    assert torch.equal(out, sageattn(q, k, v, attn_mask=bias))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_output_has_the_strides_of_torchs(fake_gpu, order, compiled):
    torch.compiler.reset()
    attend = scaled_dot_product_attention
    attend = torch.compile(attend, backend="eager", fullgraph=True) if compiled else attend
    x = torch.randn(2, 48, 48, 32).permute(order)
    assert attend(x, x, x).stride() == F.scaled_dot_product_attention(x, x, x).stride()
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]):  # a CPU lacks the second
        torch.compiler.reset()
        assert attend(x, x, x).stride() == F.scaled_dot_product_attention(x, x, x).stride()


def test_in_place_of_the_memory_efficient_kernel_the_heads_merge_by_a_view(fake_gpu, monkeypatch):
    monkeypatch.setattr(
        routes, "choose_kernel", lambda *_, **__: SDPBackend.EFFICIENT_ATTENTION.value
    )
    q, k, v = qkv()
    merged = scaled_dot_product_attention(q, k, v).transpose(1, 2).view(2, 33, 128)
    assert torch.equal(merged, sageattn(q, k, v).transpose(1, 2).flatten(2))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_on_a_gpu_the_output_has_the_strides_of_each_of_torchs_kernels(kernel, order):
    x = torch.randn(2, 256, 256, 64, device="cuda", dtype=torch.float16).permute(order)
    with sdpa_kernel([getattr(SDPBackend, kernel), SDPBackend.MATH]):
        ours, torchs = Host(always=True).attend(x, x, x), F.scaled_dot_product_attention(x, x, x)
    assert ours.stride() == torchs.stride()


def test_a_size_that_torch_runs_faster_is_no_error_even_if_strict(fake_gpu):
    strict, short = Host(strict=True), qkv(k=(2, 4, 39, 32))
    assert strict.attend(*short) is None
    assert strict.attend(*qkv()) is not None
    assert (strict.stats.quantized, strict.stats.exact) == (1, {router.SLOWER: 1})
    assert Host(always=True).attend(*short) is not None


def test_a_device_without_the_backend_is_a_reason():
    lenient = Host(backend="hopper")
    assert lenient.attend(*qkv()) is None
    assert lenient.stats.exact == {"unsupported device": 1}
    with pytest.raises(UnsupportedError, match="unsupported device"):
        Host(backend="hopper", strict=True).attend(*qkv())


def test_each_reason_is_logged_once(fake_gpu, caplog, monkeypatch):
    monkeypatch.setattr("sageattn256.router.stats._unreported", Stats())
    with caplog.at_level(logging.INFO, "sageattn256"):
        for keys in (8, 9, 10):
            scaled_dot_product_attention(*qkv(k=(2, 4, keys, 32)))
            scaled_dot_product_attention(*qkv((1, 1, keys, 300)))
    assert [(r.levelname, r.args[0]) for r in caplog.records] == [
        ("INFO", router.SLOWER),
        ("WARNING", "head_dim above 256"),
    ]


def test_the_public_function_can_take_the_place_of_torchs(monkeypatch):
    q, k, v = qkv()
    expected = F.scaled_dot_product_attention(q, k, v)
    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    assert torch.equal(F.scaled_dot_product_attention(query=q, key=k, value=v), expected)


def test_options_reach_sageattn():
    q, k, v = qkv()
    fp8 = Host(always=True, pv_dtype="fp8")
    assert torch.equal(fp8.attend(q, k, v), sageattn(q, k, v, pv_dtype="fp8"))
    assert fp8.attend(q, k, v, keep_exact="an early step") is None
    assert fp8.stats.exact == {"an early step": 1}


@pytest.mark.parametrize(
    ("options", "error", "shown"),
    [
        ({"pv_dtyp": "fp8"}, TypeError, "pv_dtyp"),
        ({"is_causal": True}, TypeError, "is_causal"),
        ({"pv_dtype": "int4"}, ValueError, "int4"),
        ({"always": "no"}, TypeError, "'no'"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, shown):
    with pytest.raises(error, match=shown):
        Host(**options)


def test_no_count_is_lost_between_threads():
    shared, tensors = Host(), qkv()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [shared.attend(*tensors) for _ in range(2000)], range(4)))
    assert shared.stats.exact == {router.NO_GPU: 8000}


def test_the_report_gathers_repeated_layers():
    counted, tensors = Host(always=True), qkv()
    assert str(counted.stats) == "No attention calls yet."
    for block in (0, 1, 2, 5):
        counted.attend(*tensors, layer=f"blocks.{block}.attn")
    counted.attend(*tensors, layer="blocks.3.attn", dropout_p=0.1)
    assert str(counted.stats).splitlines() == [
        "Attention calls: 4 quantized, 1 exact",
        "layer                calls  query shape x keys   ran as",
        "blocks.{0-2,5}.attn      4  (2, 4, 33, 32) x 47  reference int8/int8/fp32",
        "blocks.3.attn            1  (2, 4, 33, 32) x 47  exact: dropout",
    ]


@pytest.mark.gpu
def test_on_a_gpu_long_calls_are_quantized_and_short_ones_are_torchs():
    q, k, v = torch.randn(3, 2, 12, 4360, 256, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(scaled_dot_product_attention(q, k, v), sageattn(q, k, v))
    short = q, k[:, :, :77], v[:, :, :77]
    assert torch.equal(scaled_dot_product_attention(*short), F.scaled_dot_product_attention(*short))
