"""Sequences packed into one tensor."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from support import (
    HARD,
    additive,
    assert_close,
    assert_same_bits,
    coin,
    every_backend,
    every_kernel,
    every_width,
    normal,
)

from sageattn256 import sageattn_varlen
from sageattn256.core.accuracy import exact_attention

QUERIES = (200, 0, 1, 129, 40, 0, 64)
KEYS = (200, 0, 300, 77, 0, 50, 1)


def starts(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def packed(queries=QUERIES, keys=KEYS, head_dim=64, heads=2, kv_heads=2):
    """The positional arguments of `sageattn_varlen`."""
    q = normal(sum(queries), heads, head_dim)
    k, v = normal(2, sum(keys), kv_heads, head_dim)
    return [q, k, v, starts(queries), starts(keys), max(queries, default=0), max(keys, default=0)]


def assert_each_sequence_is_close(out, arguments, attn_mask=None, **options):
    q, k, v, query_starts, key_starts, queries, keys = arguments
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    for i, ((q0, q1), (k0, k1)) in enumerate(spans):
        if attn_mask is not None:
            whole = attn_mask.expand(len(query_starts) - 1, q.shape[1], queries, keys)
            options["attn_mask"] = whole[i, :, : q1 - q0, : k1 - k0]
        found, *own = (x.transpose(0, 1)[None] for x in (out[q0:q1], q[q0:q1], k[k0:k1], v[k0:k1]))
        assert_close(found, exact_attention(*own, **options), HARD)


def check(backend, arguments, **options):
    out = backend.call(sageattn_varlen, *arguments, **options)
    assert_each_sequence_is_close(out, arguments, **options)
    return out


@every_backend
@every_width
def test_each_sequence_attends_to_its_own_keys(backend, head_dim):
    check(backend, packed(head_dim=head_dim))


@every_backend
def test_causal_starts_again_in_each_sequence(backend):
    check(backend, packed(), is_causal=True)


@every_backend
def test_grouped_heads_and_a_scale(backend):
    check(backend, packed(head_dim=40, heads=6), sm_scale=-0.1)


@every_backend
@pytest.mark.parametrize("shape", [(300,), (7, 1, 1, 300), (200, 300), (7, 4, 200, 300)], ids=str)
def test_masks_go_by_position_within_a_sequence(backend, shape):
    arguments, keep = packed(heads=4), coin(*shape)
    check(backend, arguments, attn_mask=keep)
    check(backend, arguments, attn_mask=keep, is_causal=True)
    check(backend, arguments, attn_mask=additive(keep) + normal(*shape))


@every_backend
def test_each_sequence_has_its_own_means_and_scales(backend):
    arguments = packed((100, 100), (150, 150))
    _, k, v = arguments[:3]
    k[:150] += 40
    v[:150] *= 1e9
    check(backend, arguments)


@every_backend
def test_nan_stays_in_its_sequence(backend):
    arguments = packed((70, 90, 50), (100, 45, 130))
    clean = check(backend, arguments)
    q, k, v = arguments[:3]
    q[70:160] = k[100:145] = v[100:145] = math.nan
    out = backend.call(sageattn_varlen, *arguments)
    assert out[70:160].isnan().all()
    out[70:160] = clean[70:160]
    assert_same_bits(out, clean)


@every_backend
def test_tokens_after_the_last_sequence_are_not_read_and_give_zero(backend):
    arguments = packed((100, 30), (150, 20))
    q, k, v = arguments[:3]
    q[100:] = k[150:] = v[150:] = math.nan
    arguments[3:5] = starts([100]), starts([150])
    assert (check(backend, arguments)[100:] == 0).all()


@every_backend
@pytest.mark.parametrize(
    ("queries", "keys"), [((), ()), ((0, 0), (3, 4)), ((3, 4), (0, 0))], ids=str
)
def test_nothing_to_attend_over_gives_zero(backend, queries, keys):
    out = backend.call(sageattn_varlen, *packed(queries, keys))
    assert_same_bits(out, torch.zeros(sum(queries), 2, 64, dtype=torch.bfloat16))


@every_backend
def test_the_same_shapes_may_be_cut_differently_on_the_next_call(backend):
    check(backend, packed((200, 30, 70), (200, 30, 70)))
    check(backend, packed((1, 200, 99), (100, 0, 200)))


@every_backend
def test_few_queries_against_long_and_short_sequences(backend):
    check(backend, packed((2, 3, 1), (6000, 10, 2500)))


@every_kernel
def test_hundreds_of_short_sequences(backend):
    check(backend, packed(*torch.randint(0, 40, (2, 300)).tolist()))


@every_backend
def test_arguments_come_in_the_forms_that_callers_have(backend):
    fused = normal(230, 3, 2, 64)
    cuts = starts((200, 30))
    check(backend, [*fused.unbind(1), cuts, cuts, 200, 200])
    check(backend, [*fused.unbind(1), cuts.long(), cuts.repeat_interleave(2)[::2], 200, 1000])
    on_device = backend.put(fused).unbind(1)
    longest = cuts.diff().max()
    out = sageattn_varlen(*on_device, cuts, cuts, longest, longest, backend=backend.name)
    assert_each_sequence_is_close(out.cpu(), [*fused.unbind(1), cuts, cuts, 200, 200])


@every_backend
@pytest.mark.parametrize("side", [3, 4], ids=["q", "k"])
@pytest.mark.parametrize("cuts", [[0, 30, 20], [5, 10, 30], [0, 10, 31], [0, -1, 19]], ids=str)
def test_bad_cu_seqlens_are_refused_even_after_a_good_call(backend, side, cuts):
    arguments = packed((10, 20), (10, 20))
    check(backend, arguments)
    arguments[side] = torch.tensor(cuts, dtype=torch.int32)
    with pytest.raises(ValueError, match=f"cu_seqlens_{'qk'[side - 3]} must rise") as caught:
        backend.call(sageattn_varlen, *arguments)
    assert str(cuts) in str(caught.value)


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, normal(1, 30, 2, 64), ValueError, r"q must have 3 dimensions.*\(1, 30, 2, 64\)"),
        (3, [0, 10, 30], TypeError, r"cu_seqlens_q.*\[0, 10, 30\]"),
        (4, torch.tensor([0.0, 10.0, 30.0]), TypeError, "cu_seqlens_k must be an int32"),
        (4, starts([30]), ValueError, r"\(3,\) and \(2,\)"),
        (5, 19, ValueError, "max_seqlen_q is 19, but a sequence has 20"),
        (6, -1, ValueError, "max_seqlen_k is -1"),
        (6, 20.5, TypeError, "max_seqlen_k.*20.5"),
        (5, None, TypeError, "max_seqlen_q.*None"),
    ],
)
def test_bad_arguments_are_shown(position, value, error, message):
    arguments = packed((10, 20), (10, 20))
    arguments[position] = value
    with pytest.raises(error, match=message):
        sageattn_varlen(*arguments)


@every_backend
def test_it_compiles_into_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(sageattn_varlen, backend="aot_eager", fullgraph=True, dynamic=True)
    for arguments in (packed(), packed((30, 50), (90, 20))):
        assert_same_bits(backend.call(compiled, *arguments), check(backend, arguments))


@every_kernel
def test_a_cuda_graph_replays_with_new_lengths(backend):
    static = [backend.put(x) for x in packed((200, 30, 70), (200, 30, 70))]
    sageattn_varlen(*static, backend=backend.name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sageattn_varlen(*static, backend=backend.name)
    arguments = packed((1, 200, 99), (100, 0, 200))
    for target, source in zip(static[:5], arguments, strict=False):
        target.copy_(source)
    graph.replay()
    assert_each_sequence_is_close(out.cpu(), arguments)


@every_kernel
@pytest.mark.parametrize("which", [3, 4], ids=["q", "k"])
@pytest.mark.parametrize(
    "starts",
    [[0, 250, 260, 300], [0, 100, 50, 200], [5, 100, 200, 300], [0, 200, 230, 301]],
    ids=["too long", "falling", "late start", "past the end"],
)
def test_a_replay_with_lengths_that_would_raise_gives_nan(backend, which, starts):
    static = [backend.put(x) for x in packed((200, 30, 70), (200, 30, 70))]
    sageattn_varlen(*static, backend=backend.name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sageattn_varlen(*static, backend=backend.name)
    static[which].copy_(torch.tensor(starts))
    graph.replay()
    assert out.isnan().all()
