"""sageattn as a torch operator: tracing, modes, threads and repeatability."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    coin,
    every_backend,
    normal,
    on_backends,
    qkv,
)

from sageattn256 import sageattn


@pytest.fixture
def graphs():
    """The graphs that `graphs.compiler`, a torch.compile backend, has been given."""

    class Graphs(list):
        def compiler(self, graph, inputs):
            self.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return Graphs()


@every_backend
@pytest.mark.parametrize("call", ["plain", "masked NHD with LSE", "packed"])
def test_the_operator_passes_opcheck(backend, call):
    q, k, v = (backend.put(x) for x in qkv(40, 50))
    if call == "plain":
        arguments = (q, k, v, None, None, None, 0, 0, "HND", False, None, False)
    elif call == "packed":
        cuts = backend.put(torch.tensor([0, 15, 40], dtype=torch.int32))
        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        arguments = (*packed, None, cuts, cuts.clone(), 25, 25, "packed", False, None, False)
    else:
        nhd = (x.transpose(1, 2) for x in (q, k, v))
        arguments = (*nhd, backend.put(coin(40, 50)), None, None, 0, 0, "NHD", False, 0.1, True)
    results = torch.library.opcheck(
        torch.ops.sageattn256.attention.default, (*arguments, backend.name, None, None, None)
    )
    assert set(results.values()) == {"SUCCESS"}


def block(fused, mask, backend):
    """Attention as a model calls it, from a fused projection to merged heads."""
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    out, lse = sageattn(q, k, v, return_lse=True, attn_mask=mask, backend=backend)
    return out.transpose(1, 2).flatten(2), lse


def assert_block_matches_eager(backend, compiled):
    for tokens in (150, 97, 260):
        arguments = normal(2, tokens, 3, 4, 64), coin(2, 1, 1, tokens)
        found, expected = backend.call(compiled, *arguments), backend.call(block, *arguments)
        assert_same_bits(found[0], expected[0])
        assert_same_bits(found[1], expected[1])


@every_backend
def test_one_compiled_graph_serves_every_length(backend, graphs):
    compiled = torch.compile(block, backend=graphs.compiler, fullgraph=True, dynamic=True)
    assert_block_matches_eager(backend, compiled)
    assert len(graphs) == 1


@on_backends("reference", "hopper")
def test_inductor_gives_the_eager_bits(backend):
    torch.compiler.reset()
    assert_block_matches_eager(backend, torch.compile(block, fullgraph=True, dynamic=True))


@every_backend
def test_a_compiled_call_follows_a_changing_scale(backend, graphs):
    compiled = torch.compile(sageattn, backend=graphs.compiler, fullgraph=True)
    tensors = qkv()
    for sm_scale in (0.1, 0.05, 0.02):
        found = backend.call(compiled, *tensors, sm_scale=sm_scale)
        assert_same_bits(found, backend.attend(*tensors, sm_scale=sm_scale))


def test_export_records_the_operator():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return sageattn(q, k, v, is_causal=True)

    program = torch.export.export(Attention(), qkv())
    tensors = qkv()
    assert "sageattn256.attention" in str(program.graph)
    assert_same_bits(program.module()(*tensors), sageattn(*tensors, is_causal=True))


def test_meta_tensors_give_the_real_shapes_and_strides():
    tensors = normal(2, 30, 3, 4, 40).permute(2, 0, 3, 1, 4)
    real, meta = (sageattn(*x, return_lse=True) for x in (tensors, tensors.to("meta")))
    for x, y in zip(real, meta, strict=True):
        assert (x.shape, x.stride(), x.dtype) == (y.shape, y.stride(), y.dtype)
        assert y.is_meta


@every_backend
def test_vmap_attends_over_each_slice(backend):
    stacked = [backend.put(torch.stack(x)) for x in zip(qkv(), qkv(), strict=True)]
    out = torch.vmap(sageattn)(*stacked, backend=backend.name)
    for i in range(2):
        assert_same_bits(out[i].cpu(), backend.attend(*(x[i] for x in stacked)))


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_changes_nothing(backend, dtype):
    tensors = qkv(dtype=dtype)
    with torch.autocast(backend.device.type, torch.float16):
        out = backend.attend(*tensors)
    assert_same_bits(out, backend.attend(*tensors))


@every_backend
def test_a_shape_first_seen_in_inference_mode_works_outside_it(backend):
    tensors = qkv(151, 173)
    with torch.inference_mode():
        inside = backend.check(*(x.clone() for x in tensors))
    outside = backend.attend(*tensors)
    assert_same_bits(outside, inside)
    assert not outside.is_inference()


@every_backend
def test_default_dtype_and_device_change_nothing(backend):
    tensors = [backend.put(x) for x in qkv(152, 174)]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out = sageattn(*tensors, backend=backend.name)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(out.cpu(), backend.check(*tensors))


def test_parameters_work_without_gradients():
    tensors = qkv()
    with torch.no_grad():
        assert_same_bits(sageattn(*map(torch.nn.Parameter, tensors)), sageattn(*tensors))


@every_backend
def test_threads_do_not_disturb_each_other(backend):
    # Most of these share a shape, and so whatever the backend keeps for it.
    jobs = [[backend.put(x) for x in qkv(queries, 301)] for queries in (153, 153, 153, 21)]

    def repeat(tensors):
        return [sageattn(*tensors, backend=backend.name) for _ in range(20)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(repeat, jobs))
    for tensors, outs in zip(jobs, results, strict=True):
        expected = backend.check(*tensors)
        assert_same_bits(torch.stack(outs).cpu(), expected.expand(20, -1, -1, -1, -1))


@every_backend
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(300, 700, 256), (3, 5000, 64)])
def test_every_run_gives_the_same_bits(backend, queries, keys, head_dim):
    tensors = [backend.put(x) for x in qkv(queries, keys, head_dim)]
    for mask in (None, coin(queries, keys)):
        first = backend.attend(*tensors, attn_mask=mask, return_lse=True)
        for _ in range(3):
            again = backend.attend(*tensors, attn_mask=mask, return_lse=True)
            assert_same_bits(again[0], first[0])
            assert_same_bits(again[1], first[1])


@every_backend
def test_a_later_call_leaves_an_earlier_output_alone(backend):
    tensors = [backend.put(x) for x in qkv()]
    out = sageattn(*tensors, backend=backend.name)
    backend.check(*qkv())
    assert_close(out.cpu(), backend.exact(*tensors))


@every_backend
def test_the_random_generator_is_left_alone(backend):
    tensors = qkv(154, 700)
    state = torch.get_rng_state()
    backend.attend(*tensors)
    assert torch.get_rng_state().equal(state)


@every_backend
def test_nothing_depends_on_what_torch_empty_returns(backend):
    tensors, mask = qkv(head_dim=40), coin(150, 333) & coin(150, 1)
    clean = backend.check(*tensors, attn_mask=mask)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh tensors with NaN
    try:
        out = backend.attend(*tensors, attn_mask=mask)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(out, clean)
