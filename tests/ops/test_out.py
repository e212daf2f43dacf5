"""`out=`: the result goes where the caller says, also over Q, or nothing is written."""

from functools import partial
from unittest import mock

import pytest
import torch
from large_logits import huge_key, large_norms
from support import (
    assert_close,
    assert_same_bits,
    coin,
    emptied,
    every_backend,
    every_kernel,
    every_width,
    normal,
    on_backends,
    qkv,
    quantizing,
    shifted,
)
from torch.autograd import forward_ad

from sageattn256 import UnsupportedError, sageattn, sageattn_qk_int8_pv_fp16_cuda, sageattn_varlen
from sageattn256.backends import head_groups
from sageattn256.ops import forward, in_place

sparse_backends = on_backends("reference", "hopper", "mma")


def check_in_place(backend, q, k, v, **options):
    """With `out=q`, a call gives the bits that it gives without."""
    q, k, v = map(backend.put, (q, k, v))
    options = {name: backend.put(x) for name, x in options.items()}
    attend = partial(sageattn, q, k, v, return_lse=True, backend=backend.name, **options)
    expected, expected_lse = attend()
    kept = k.clone(), v.clone()
    out, lse = attend(out=q)
    assert out is q and k.equal(kept[0]) and v.equal(kept[1])
    assert_same_bits(out, expected)
    assert_same_bits(lse, expected_lse)


@every_backend
@every_width
def test_out_may_be_q(backend, head_dim):
    check_in_place(backend, *qkv(head_dim=head_dim, batch=2, heads=4, kv_heads=2))


@every_backend
@pytest.mark.parametrize("call", ["NHD", "causal", "masked", "KV splits", "no keys", "no queries"])
def test_out_may_be_q_in_every_kind_of_call(backend, call):
    tensors, options = {
        "NHD": ([x.transpose(1, 2).contiguous() for x in qkv()], {"tensor_layout": "NHD"}),
        "causal": (qkv(), {"is_causal": True}),
        "masked": (qkv(), {"attn_mask": coin(150, 333) & coin(150, 1)}),
        "KV splits": (qkv(3, 5000), {}),
        "no keys": (qkv(keys=0), {}),
        "no queries": (qkv(0), {}),
    }[call]
    check_in_place(backend, *tensors, **options)


@every_backend
@pytest.mark.parametrize("make", [huge_key, large_norms])
@pytest.mark.parametrize(("queries", "keys"), [(130, 333), (3, 5000)])
def test_coarse_logits_read_their_queries_before_they_are_overwritten(backend, make, queries, keys):
    check_in_place(backend, *(x.bfloat16() for x in make(*qkv(queries, keys, dtype=torch.float32))))


@every_kernel
@pytest.mark.parametrize("factor", [1, 6], ids=["Gaussian", "coarse"])
def test_out_may_be_q_over_many_waves_of_blocks(backend, factor):
    q, k, v = qkv(4100, 1500, heads=24, kv_heads=6)
    check_in_place(backend, factor * q, factor * k, v)


@on_backends("hopper")
def test_out_may_be_q_while_the_pre_pass_still_runs(backend):
    fused = backend.put(normal(1, 2000, 3, 12, 128))
    with quantizing(early_heads=2, prepass_sms=4):
        check_in_place(backend, *fused.permute(2, 0, 3, 1, 4))


@every_backend
def test_out_may_be_q_in_groups_of_heads(backend, monkeypatch):
    monkeypatch.setattr(head_groups, "MAX_WORKSPACE", 1)
    monkeypatch.setattr(forward, "_prepared", emptied(forward._prepared))
    check_in_place(backend, *qkv(batch=2, heads=4, kv_heads=2))


@sparse_backends
def test_out_may_be_q_in_sparse_calls(backend):
    check_in_place(backend, *qkv(300, 333), block_mask=coin(3, 3) & coin(3, 1))
    check_in_place(backend, *qkv(1000, 1000, heads=4, kv_heads=2), density=0.3)
    q, k, v = qkv(1000, 1000)
    check_in_place(backend, 6 * q, 6 * k, v, density=0.3, dense_tokens=slice(900, None))


@every_backend
@pytest.mark.parametrize("order", ["B N 3 H D", "B N H 3 D", "3 B H N D", "B N H D 3"])
def test_out_may_be_the_q_of_a_fused_projection(backend, order):
    axes, sizes = order.split(), {"B": 2, "N": 150, "3": 3, "H": 2, "D": 64}
    fused = backend.put(normal(*map(sizes.get, axes)))
    check_in_place(backend, *fused.permute(*map(axes.index, "3BHND")))


@every_backend
def test_out_may_be_an_unaligned_q_or_another_view_of_it(backend):
    q, k, v = qkv()
    check_in_place(backend, shifted(q), k, v)
    q, k, v = map(backend.put, qkv())
    expected = backend.attend(q, k, v)
    backend.attend(q, k, v, out=q[0][None].as_strided(q.shape, (7, *q.stride()[1:])))
    assert_same_bits(q.cpu(), expected)


OUTS = {
    "dense": lambda x: x[: 2 * 150 * 64].view(1, 2, 150, 64),
    "tokens first": lambda x: x[: 2 * 150 * 64].view(1, 150, 2, 64).transpose(1, 2),
    "wider rows": lambda x: x.view(1, 2, 150, 128)[..., 8:72],
    "odd address": lambda x: x[1 : 1 + 2 * 150 * 64].view(1, 2, 150, 64),
    "odd rows": lambda x: x[: 2 * 150 * 67].view(1, 2, 150, 67)[..., :64],
    "every other channel": lambda x: x.view(1, 2, 150, 128)[..., ::2],
}


@every_backend
@pytest.mark.parametrize("view", OUTS.values(), ids=OUTS)
def test_out_may_have_any_strides_and_nothing_around_it_changes(backend, view):
    tensors, memory = qkv(), backend.put(torch.full((2 * 150 * 128,), torch.nan).bfloat16())
    backend.attend(*tensors)  # whose prepared launch must not serve the next call
    backend.attend(*tensors, out=view(memory))
    assert_close(view(memory).cpu(), backend.exact(*tensors))
    assert memory.isnan().sum() == memory.numel() // 2


def packed(backend):
    """The second sequence has no keys, the third no queries, and ten queries are in none."""
    tensors = backend.put(normal(300, 3, 2, 64)).unbind(1)
    starts = torch.tensor([[0, 100, 140, 140, 290], [0, 90, 90, 120, 300]], dtype=torch.int32)
    return *tensors, *backend.put(starts), 150, 180


@every_backend
@pytest.mark.parametrize("in_place", [False, True])
def test_packed_rows_without_keys_become_zero(backend, in_place):
    arguments = packed(backend)
    expected = sageattn_varlen(*arguments, backend=backend.name)
    out = arguments[0] if in_place else torch.full_like(expected, torch.nan)
    assert sageattn_varlen(*arguments, backend=backend.name, out=out) is out
    assert_same_bits(out, expected)
    assert not out[100:140].any() and not out[290:].any()


def test_sageattentions_names_take_out():
    q, k, v = qkv()
    expected = sageattn_qk_int8_pv_fp16_cuda(q, k, v)
    assert sageattn_qk_int8_pv_fp16_cuda(q, k, v, out=q) is q and q.equal(expected)


def bad_outs(memory):
    """Q, K and V lie in `memory`, with room for one more after Q. Gives options, and a message."""
    q, spare, k, v = memory
    bools = spare.view(torch.bool).flatten()
    return {
        "k": ({"out": k}, r"out overlaps k; .*\(1, 2, 64, 64\).* 0 bytes"),
        "v": ({"out": v.transpose(2, 3)}, r"out overlaps v; .*\(8192, 4096, 1, 64\)"),
        "one element of k": ({"out": memory.flatten()[8193:16385].view_as(q)}, "overlaps k"),
        "part of q": ({"out": memory.flatten()[64:8256].view_as(q)}, "without being q.* -128 b"),
        "q transposed": ({"out": q.transpose(2, 3)}, "overlaps q without being q"),
        "mask": ({"out": spare, "attn_mask": spare[0, 1]}, "out overlaps attn_mask"),
        "bool mask": ({"out": spare, "attn_mask": bools[-64:]}, "out overlaps attn_mask"),
        "block mask": ({"out": spare, "block_mask": bools[1:2]}, "out overlaps block_mask"),
        "expanded": ({"out": spare[:, :1].expand_as(q)}, r"itself.*\(8192, 0, 64, 1\)"),
        "windows": ({"out": spare.as_strided(q.shape, (0, 4096, 63, 1))}, "overlaps itself"),
        "shape": ({"out": spare[0]}, r"shape \(1, 2, 64, 64\), got \(2, 64, 64\)"),
        "dtype": ({"out": spare.view(torch.float16)}, "bfloat16, got torch.float16"),
        "device": ({"out": spare.to("meta")}, "got meta"),
        "sparse": ({"out": spare.to_sparse()}, "got torch.sparse_coo"),
        "another argument": ({"out": q, "attn_mask": coin(3).to(q.device)}, "does not broadcast"),
    }


@every_backend
@pytest.mark.parametrize("case", bad_outs(normal(4, 1, 2, 64, 64)))
def test_a_bad_out_is_refused_before_anything_is_written(backend, case):
    memory = backend.put(normal(4, 1, 2, 64, 64))
    (q, _, k, v), before = memory, memory.clone()
    sageattn(q, k, v, out=torch.empty_like(q), backend=backend.name)  # prepares such a call
    options, message = bad_outs(memory)[case]
    with pytest.raises(ValueError, match=message):
        sageattn(q, k, v, backend=backend.name, **options)
    assert memory.equal(before) and memory._version == 0


def test_q_cannot_be_out_where_it_is_k_too():
    x = normal(1, 2, 64, 64)
    for q in (x, torch.nn.Parameter(x, requires_grad=False), x.to("meta")):
        with pytest.raises(ValueError, match="out overlaps k"):
            sageattn(q, q, q, out=q)


def test_out_must_be_a_tensor_apart_from_the_starts():
    q, k, v = normal(3, 20, 2, 64)
    with pytest.raises(TypeError, match=r"out must be a tensor, got \[1\]"):
        sageattn(q[None], k[None], v[None], out=[1])
    out = torch.empty_like(q)
    starts = out.view(torch.int32).flatten()[:2].copy_(torch.tensor([0, 20]))
    with pytest.raises(ValueError, match="out overlaps cu_seqlens_k"):
        sageattn_varlen(q, k, v, starts.clone(), starts, 20, 20, out=out)


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_gradients_are_refused(name):
    tensors = dict(zip("qkv", qkv(), strict=True), out=torch.zeros(1, 2, 150, 64).bfloat16())
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match=f"{name} requires a grad"):
        sageattn(**tensors | {name: forward_ad.make_dual(tensors[name], tensors[name].clone())})
    tensors[name].requires_grad_()
    with pytest.raises(UnsupportedError, match=f"{name} has requires_grad=True"):
        sageattn(**tensors)
    assert not tensors["out"].any()
    with torch.no_grad():
        assert sageattn(**tensors).equal(sageattn(*(tensors[name] for name in "qkv")))


@every_backend
@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(backend, kind):
    q, k, v = map(backend.put, qkv())
    q = q.as_subclass(kind)
    loss = (q * torch.ones_like(q, requires_grad=True)).sum()
    sageattn(q, k, v, out=q, backend=backend.name)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_backend
def test_an_inference_tensor_is_written_only_in_inference_mode(backend):
    with torch.inference_mode():
        q, k, v = map(backend.put, qkv())
        check_in_place(backend, q, k, v)
    before = q.clone()
    with pytest.raises(ValueError, match="inference_mode"):
        sageattn(q, k, v, out=q, backend=backend.name)
    assert q.equal(before)


@every_backend
def test_the_operator_passes_opcheck(backend):
    q, k, v = map(backend.put, qkv(40, 50))
    call = (q, k, v, None, None, None, 0, 0, "HND", False, None, True, backend.name)
    results = torch.library.opcheck(in_place.attention_out, (torch.zeros_like(q), *call))
    assert set(results.values()) == {"SUCCESS"}


def block(x, backend):
    q, k, v = (2 * x).permute(2, 0, 3, 1, 4)
    _, lse = sageattn(q, k, v, return_lse=True, backend=backend, out=q)
    return q.transpose(1, 2).flatten(2) + 1, lse


def over_q(q, k, v, backend):
    return sageattn(q, k, v, backend=backend, out=q)


compilers = pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])


@on_backends("reference", "hopper")
@compilers
def test_one_compiled_graph_writes_over_a_fused_q_of_any_length(backend, compiler):
    torch.compiler.reset()
    compiled = torch.compile(block, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, stance in ((150, "default"), (97, "fail_on_recompile")):
        x = normal(2, tokens, 3, 4, 64)
        with torch.compiler.set_stance(stance):
            found = backend.call(compiled, x)
        for result, expected in zip(found, backend.call(block, x), strict=True):
            assert_same_bits(result, expected)


@every_backend
@compilers
@pytest.mark.parametrize("fused", [False, True], ids=["apart", "fused"])
def test_a_compiled_call_writes_over_the_callers_q(backend, compiler, fused):
    torch.compiler.reset()
    projection = backend.put(normal(1, 150, 3, 2, 64)).permute(2, 0, 3, 1, 4)
    q, k, v = (x if fused else x.clone() for x in projection)
    expected, kept = backend.attend(q, k, v), k.clone()
    out = torch.compile(over_q, backend=compiler, fullgraph=True)(q, k, v, backend.name)
    assert out.data_ptr() == q.data_ptr() and k.equal(kept)
    assert_same_bits(q.cpu(), expected)


def test_inductor_makes_no_copy_of_q():
    torch.compiler.reset()
    q, k, v = qkv()
    with mock.patch.object(forward, "run", wraps=forward.run) as run:
        torch.compile(over_q, fullgraph=True)(q, k, v, "reference")
    call, out = run.call_args.args
    assert call.q.data_ptr() == out.data_ptr() == q.data_ptr()


def test_inductor_may_put_out_where_an_input_was():
    def attend(q, k, v):
        v = 2 * v
        return sageattn(q, k, v, out=v.clone()) + 1

    torch.compiler.reset()
    tensors = qkv(150, 150)
    assert_same_bits(torch.compile(attend, fullgraph=True)(*tensors), attend(*tensors))


@pytest.mark.parametrize("dynamic", [False, True])
def test_overlap_is_refused_when_a_call_is_traced(dynamic):
    def attend(x):
        q, k, v = x[:, :, :, 1:]
        return sageattn(q, k, v, out=x[1, :, :, :-1])

    torch.compiler.reset()
    x = normal(3, 1, 2, 40, 64)
    before = x.clone()
    with pytest.raises((ValueError, RuntimeError), match="out overlaps k"):
        torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)(x)
    assert x.equal(before)


def test_an_exported_program_writes_over_q():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return over_q(q, k, v, None) + 1

    program = torch.export.export(Attention(), qkv())
    for module in (program.module(), program.run_decompositions().module()):
        q, k, v = qkv()
        expected = sageattn(q, k, v)
        assert module(q, k, v).equal(expected + 1) and q.equal(expected)


def test_a_packed_call_compiles():
    def attend(q, *rest):
        q = q + 1
        return sageattn_varlen(q, *rest, out=q)

    torch.compiler.reset()
    arguments = packed(mock.Mock(put=lambda x: x))
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(*arguments), attend(*arguments))


@every_kernel
@pytest.mark.parametrize("layout", ["HND", "packed"])
def test_a_cuda_graph_writes_over_q_in_each_replay(backend, layout):
    function = sageattn_varlen if layout == "packed" else sageattn
    arguments = packed(backend) if layout == "packed" else [backend.put(x) for x in qkv()]
    attend, q = partial(function, *arguments, backend=backend.name), arguments[0]
    attend(out=q)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        attend(out=q)
    for _ in range(2):
        q.normal_()
        expected = attend()
        graph.replay()
        assert_same_bits(q, expected)
