"""Hopper's attention kernel, running beside the rest of the pre-pass."""

import pytest
import torch
from support import assert_same_bits, coin, on_backends, qkv, quantizing

from sageattn256 import sageattn

pytestmark = on_backends("hopper")

KEYS = 1_100
OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"is_causal": True},
    "key mask": lambda: {"attn_mask": coin(2, 1, 1, KEYS)},
    "dense mask": lambda: {"attn_mask": coin(KEYS, KEYS)},
    "16-bit V": lambda: {"pv_dtype": "fp16"},
}


@pytest.fixture(params=[128, 256])
def head_dim(request):
    return request.param


def tensors(head_dim):
    return qkv(KEYS, KEYS, head_dim, batch=2, heads=12, kv_heads=6)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("early_heads", "prepass_sms"), [(1, 1), (3, 40), (11, 1_000)])
def test_overlapping_changes_no_bit(backend, head_dim, options, early_heads, prepass_sms):
    inputs, how = tensors(head_dim), OPTIONS[options]()
    with quantizing(early_heads, prepass_sms):
        found = backend.attend(*inputs, return_lse=True, **how)
    with quantizing(12, 0):
        expected = backend.attend(*inputs, return_lse=True, **how)
    for one, other in zip(found, expected, strict=True):
        assert_same_bits(one, other)


@pytest.mark.parametrize(("tokens", "head_dim"), [(4_360, 256), (4_608, 128)])
def test_a_call_that_overlaps_by_its_size_matches_float64(backend, tokens, head_dim):
    backend.check(*qkv(tokens, tokens, head_dim, batch=2, heads=12))


def test_no_call_reads_the_tiles_of_the_one_before(backend, head_dim):
    """Each stream's calls share a workspace, and the streams compete for SMs."""
    inputs = [[*map(backend.put, tensors(head_dim))] for _ in range(2)]
    with quantizing(12, 0):
        expected = [sageattn(*each) for each in inputs]
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    found = []
    with quantizing(2, 8):
        for turn in range(60):
            with torch.cuda.stream(streams[turn % 3]):
                found.append(sageattn(*inputs[turn % 2]))
    torch.cuda.synchronize()
    for turn, out in enumerate(found):
        assert_same_bits(out, expected[turn % 2])


def test_a_cuda_graph_replays_an_overlapping_call(backend, head_dim):
    inputs = [*map(backend.put, tensors(head_dim))]
    graph = torch.cuda.CUDAGraph()
    with quantizing(2, 8):
        sageattn(*inputs)
        with torch.cuda.graph(graph):
            out = sageattn(*inputs)
        for _ in range(3):
            for x in inputs:
                x.normal_()
            graph.replay()
            assert_same_bits(out, sageattn(*inputs))
