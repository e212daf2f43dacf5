"""`sageattn256.flash_attn` against FlashAttention's documented meaning, worked out in float64."""

import inspect
import math
from contextlib import contextmanager
from itertools import accumulate, pairwise

import pytest
import torch
from support import HARD, assert_close, assert_same_bits, on_backends

from sageattn256 import UnsupportedError, enable, flash_attn, sageattn
from sageattn256.core.accuracy import relative_error
from sageattn256.flash_attn import flash_attn_func, flash_attn_varlen_func

both_devices = on_backends("reference", "mma")
both_ways = pytest.mark.parametrize("always", [False, True], ids=["torch", "quantized"])


def meant(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None
):
    """For one sequence, of (tokens, heads, head_dim)."""
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    queries, keys = q.shape[1], k.shape[1]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    logits = q @ k.mT * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    if alibi_slopes is not None:
        logits = logits - alibi_slopes.cpu()[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    seen = (-left <= ahead) & (ahead <= (0 if causal else right))
    weights = logits.masked_fill(~seen, -1e30).softmax(-1) * seen
    return (weights @ v).transpose(0, 1)


def tensors(queries, keys, *batch, device="cpu", kv_heads=2):
    shapes = (queries, 4), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(*batch, *shape, 64).to(device, torch.bfloat16) for shape in shapes]


def starts(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def routing(backend, always, **options):
    return enable(always=always, backend=backend.name, **options)


def test_the_signatures_are_flash_attentions():
    options = [("dropout_p", 0.0), ("softmax_scale", None), ("causal", False)]
    options += [("window_size", (-1, -1)), ("softcap", 0.0), ("alibi_slopes", None)]
    options += [("deterministic", False), ("return_attn_probs", False)]
    dense, varlen = (
        [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (flash_attn_func, flash_attn_varlen_func)
    )
    assert dense[3:] == options
    assert varlen[7:] == [*options, ("block_table", None)]
    sequences = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    assert [name for name, _ in varlen[:7]] == [*"qkv", *sequences]


MEANINGS = {
    "plain": {"softmax_scale": 0.1},
    "causal": {"causal": True},
    "window": {"window_size": (30, 11)},
    "left": {"window_size": (30, -1)},
    "right": {"window_size": [-1, 11]},
    "causal window": {"window_size": (30, 11), "causal": True},
    "wide window": {"window_size": (500, 500)},
    "softcap": {"softcap": 1.5, "causal": True},
    "alibi": {"alibi_slopes": torch.tensor([0.1, 0.05, 0.02, 0.0]), "window_size": (70, 70)},
}


@both_devices
@both_ways
@pytest.mark.parametrize("name", MEANINGS)
def test_each_option_has_flash_attentions_meaning(backend, always, name, monkeypatch):
    monkeypatch.setattr(flash_attn, "_BAND", 64)
    options = {key: backend.put(value) for key, value in MEANINGS[name].items()}
    for queries, keys in [(100, 100), (70, 150), (150, 70), (1, 90)]:
        q, k, v = tensors(queries, keys, 2, device=backend.device)
        with routing(backend, always) as enabled:
            out = flash_attn_func(q, k, v, **options)
        assert out.is_contiguous() and out.dtype == q.dtype
        expected = torch.stack([meant(*each, **options) for each in zip(q, k, v, strict=True)])
        assert_close(out.cpu(), expected, HARD if always else 0.006)
        assert bool(enabled.stats.quantized) == (always and name != "softcap")
        assert {row.layer for row in enabled.stats.rows()} == {"flash_attn"}


@both_devices
@both_ways
@pytest.mark.parametrize(
    ("queries", "keys", "spare", "calls"),
    [
        ([90], [120], 0, 1),
        ([60, 60, 60], [80, 80, 80], 0, 1),
        ([90, 10, 10, 0, 30], [70, 40, 40, 5, 0], 0, 2),
        ([90], [120], 7, 1),
    ],
    ids=["one", "equal", "uneven", "spare tokens"],
)
def test_packed_sequences_and_their_gradients(backend, always, queries, keys, spare, calls):
    inputs = tensors(sum(queries) + spare, sum(keys) + spare, device=backend.device)
    q, k, v = (x.requires_grad_() for x in inputs)
    bounds = starts(queries, q.device), starts(keys, q.device)
    with routing(backend, always, train=True) as enabled:
        out = flash_attn_varlen_func(q, k, v, *bounds, max(queries), max(keys), 0.0, None, True)
    spans = zip(*(pairwise(x.tolist()) for x in bounds), strict=True)
    parts = [meant(q[a:b], k[c:d], v[c:d], causal=True) for (a, b), (c, d) in spans]
    expected = torch.cat([*parts, torch.zeros(spare, 4, 64)])
    assert_close(out.detach().cpu(), expected.detach(), HARD if always else 0.006)
    assert sum(row.calls for row in enabled.stats.rows()) == calls
    assert enabled.stats.quantized == calls * always
    weights = torch.randn(out.shape)
    found, wanted = (
        torch.autograd.grad((x.cpu() * weights).sum(), inputs) for x in (out, expected)
    )
    for each, exact in zip(found, wanted, strict=True):
        assert relative_error(each, exact) < (0.04 if always else 0.01)


def test_each_sequence_has_its_own_slopes():
    (q, k, v), bounds, slopes = tensors(50, 50), starts([20, 30]), torch.rand(2, 4) / 4
    out = flash_attn_varlen_func(q, k, v, bounds, bounds, 30, 30, alibi_slopes=slopes)
    assert_close(out[20:], meant(q[20:], k[20:], v[20:], alibi_slopes=slopes[1]), 0.006)


def test_on_the_cpu_sizes_that_only_look_even_are_read():
    (q, k, v), bounds = tensors(60, 60), starts([30, 20])
    out = flash_attn_varlen_func(q, k, v, bounds, bounds, 30, 30)
    assert_close(out[30:50], meant(q[30:50], k[30:50], v[30:50]), 0.006)
    assert not out[50:].any()


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"always": True}, {"always": True, "density": 0.5}])
@pytest.mark.parametrize("count", [1, 3])
def test_equal_lengths_never_wait_for_the_gpu(options, count):
    q, k, v = tensors(count * 1024, count * 1024, device="cuda", kv_heads=4)
    bounds = starts(count * [1024], "cuda")
    with enable(**options):
        first = flash_attn_varlen_func(q, k, v, bounds, bounds, 1024, 1024)
        with never_waiting():
            again = flash_attn_varlen_func(q, k, v, bounds, bounds, 1024, 1024)
    assert_same_bits(again, first)


def test_one_sequence_can_be_sparse_and_shorter_than_its_bound():
    (q, k, v), bounds = tensors(700, 700), starts([700])
    with enable(always=True, density=0.5):
        out = flash_attn_varlen_func(q, k, v, bounds, bounds, 800, 800)
    assert_same_bits(out, sageattn(q[None], k[None], v[None], "NHD", density=0.5)[0])


def test_equal_lengths_compile_whole_and_others_break_the_graph():
    torch.compiler.reset()
    q, k, v = tensors(140, 140)
    for lengths, whole in (([70, 70], True), ([100, 40], False)):
        call = q, k, v, starts(lengths), starts(lengths), max(lengths), max(lengths)
        compiled = torch.compile(flash_attn_varlen_func, backend="aot_eager", fullgraph=whole)
        for always in (False, True):
            with enable(always=always):
                expected = flash_attn_varlen_func(*call, causal=True)
                assert_same_bits(compiled(*call, causal=True), expected)


def test_dropout_is_torchs():
    q, k, _ = tensors(100, 100, 1)
    with enable(always=True) as enabled:
        out = flash_attn_func(q, k, torch.ones_like(k), 0.5).float()
    assert enabled.stats.exact == {"dropout": 1}
    assert out.std() > 0.05 and abs(out.mean() - 1) < 0.05


def test_stacked_inputs_give_the_same():
    (q, k, v), bounds = tensors(40, 40, 1, kv_heads=4), starts([40])
    qkv, expected = torch.stack([q, k, v], 2), flash_attn_func(q, k, v, causal=True)
    kv, sequences = qkv[:, :, 1:], (bounds, bounds, 40, 40)
    for out in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        flash_attn.flash_attn_kvpacked_func(q, kv, causal=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], bounds, 40, causal=True)[None],
        flash_attn.flash_attn_varlen_kvpacked_func(q[0], kv[0], *sequences, causal=True)[None],
    ):
        assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("changes", "error", "shown"),
    [
        ({"return_attn_probs": True}, UnsupportedError, "return_attn_probs"),
        ({"block_table": torch.zeros(1, 2)}, UnsupportedError, "block_table"),
        ({"window_size": 5}, ValueError, "got 5"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"got \(3,\)"),
        ({"v": torch.ones(9, 2, 64)}, ValueError, r"\(9, 2, 64\)"),
        ({"max_seqlen_q": 5}, ValueError, "max_seqlen_q is 5"),
        ({"cu_seqlens_k": starts([50])}, ValueError, r"\[0, 50\]"),
        ({"cu_seqlens_k": [0, 40]}, TypeError, r"\[0, 40\]"),
    ],
)
def test_what_cannot_be_done_raises(changes, error, shown):
    call = dict(zip("qkv", tensors(40, 40), strict=True), max_seqlen_q=40, max_seqlen_k=40)
    call |= {"cu_seqlens_q": starts([40]), "cu_seqlens_k": starts([40])}
    with pytest.raises(error, match=shown):
        flash_attn_varlen_func(**call | changes)


@pytest.mark.gpu
def test_deterministic_gradients_need_torchs_setting():
    q, k, v = tensors(40, 40, 1, device="cuda")
    flash_attn_func(q, k, v, deterministic=True)
    with pytest.raises(UnsupportedError, match="use_deterministic_algorithms"):
        flash_attn_func(q.requires_grad_(), k, v, deterministic=True)
