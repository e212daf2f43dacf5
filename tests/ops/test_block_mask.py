"""`block_mask` gives the attention of the expanded mask."""

import math

import numpy
import pytest
import torch
from support import (
    HARD,
    additive,
    assert_close,
    assert_same_bits,
    coin,
    every_width,
    exact_lse,
    normal,
    on_backends,
    qkv,
)

from sageattn256 import UnsupportedError, sageattn

sparse_backends = on_backends("reference", "hopper", "mma")
QUERIES, KEYS = 450, 700


def blocks_and_pairs(size=(128, 128), planes=(1, 2), chance=0.5):
    """A random block mask, and the same for each query and key."""
    blocks = coin(*planes, -(-QUERIES // size[0]), -(-KEYS // size[1]), chance=chance)
    pairs = blocks.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
    return blocks, pairs[..., :QUERIES, :KEYS]


@sparse_backends
@pytest.mark.parametrize(
    ("head_dim", "size"),
    [
        (64, (128, 128)),
        (64, (64, 64)),
        (64, (192, 320)),
        (128, (128, 128)),
        (128, (128, 64)),
        (128, (64, 128)),
        (256, (128, 128)),
        (256, (64, 64)),
    ],
    ids=str,
)
def test_blocks_of_any_multiple_of_64_match_float64(backend, head_dim, size):
    q, k, v = qkv(QUERIES, KEYS, head_dim)
    blocks, pairs = blocks_and_pairs(size)
    out, lse = backend.attend(q, k, v, block_mask=blocks, block_size=size, return_lse=True)
    assert_close(out, backend.exact(q, k, v, attn_mask=pairs))
    torch.testing.assert_close(lse, exact_lse(q, k, attn_mask=pairs).float(), atol=0.05, rtol=0)


@sparse_backends
@pytest.mark.parametrize("planes", [(), (2, 1), (1, 4), (2, 4)], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_it_broadcasts_over_grouped_heads_and_combines_with_causal(backend, planes, is_causal):
    q, k, v = qkv(QUERIES, KEYS, batch=2, heads=4, kv_heads=2)
    blocks, pairs = blocks_and_pairs(planes=planes)
    out = backend.attend(q, k, v, block_mask=blocks.mT.contiguous().mT, is_causal=is_causal)
    assert_close(out, backend.exact(q, k, v, attn_mask=pairs, is_causal=is_causal))


@sparse_backends
@pytest.mark.parametrize("kind", ["keys", "dense", "additive"])
def test_it_combines_with_attn_mask(backend, kind):
    q, k, v = qkv(QUERIES, KEYS)
    blocks, pairs = blocks_and_pairs()
    if kind == "additive":
        mask = normal(QUERIES, KEYS)
        both = mask + additive(pairs)
    else:
        mask = coin(KEYS) if kind == "keys" else coin(QUERIES, KEYS)
        both = mask & pairs
    out = backend.attend(q, k, v, block_mask=blocks, attn_mask=mask)
    assert_close(out, backend.exact(q, k, v, attn_mask=both), HARD)


@sparse_backends
@every_width
@pytest.mark.parametrize("garbage", [1e4, math.nan])
def test_keys_in_no_block_have_no_say(backend, head_dim, garbage):
    q, k, v = qkv(QUERIES, KEYS, head_dim)
    blocks = torch.tensor([False, True, False, False, True, False])
    seen = blocks.repeat_interleave(128)[:KEYS]
    out = backend.attend(q, k + 5, v + 1, block_mask=blocks)
    assert_close(out, backend.exact(q, k + 5, v + 1, attn_mask=seen))
    spoilt = (x.where(seen[:, None], garbage) for x in (k + 5, v + 1))
    assert_same_bits(backend.attend(q, *spoilt, block_mask=blocks), out)


@sparse_backends
def test_a_row_of_no_blocks_gives_zeros(backend):
    blocks = torch.tensor([[True], [False], [True], [False]])
    out, lse = backend.attend(*qkv(QUERIES, KEYS), block_mask=blocks, return_lse=True)
    empty = ~blocks[:, 0].repeat_interleave(128)[:QUERIES]
    assert (out[:, :, empty] == 0).all() and (lse[:, :, empty] == -math.inf).all()
    assert lse[:, :, ~empty].isfinite().all()


@sparse_backends
def test_it_compiles_into_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(sageattn, backend="aot_eager", fullgraph=True)
    tensors, (blocks, _) = qkv(QUERIES, KEYS), blocks_and_pairs()
    expected = backend.attend(*tensors, block_mask=blocks)
    assert_same_bits(backend.call(compiled, *tensors, block_mask=blocks), expected)


def test_sizes_may_be_numpy_s_integers():
    tensors, (blocks, _) = qkv(QUERIES, KEYS), blocks_and_pairs((64, 64))
    out = sageattn(*tensors, block_mask=blocks, block_size=numpy.int64(64))
    assert_same_bits(out, sageattn(*tensors, block_mask=blocks, block_size=(64, 64)))


BLOCKS = torch.ones(2, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_mask": BLOCKS, "block_size": (128, 100)}, UnsupportedError, r"64.*\(128, 100\)"),
        ({"block_mask": BLOCKS, "block_size": (0, 64)}, ValueError, r"\(0, 64\)"),
        ({"block_mask": BLOCKS, "block_size": 64}, ValueError, r"\(2, 3\).*\(1, 2, 3, 6\)"),
        ({"block_mask": BLOCKS.float()}, ValueError, "float32"),
        ({"block_mask": [[True]]}, TypeError, r"\[\[True\]\]"),
        ({"block_mask": BLOCKS, "density": 0.5}, ValueError, "density=0.5"),
        ({"block_mask": BLOCKS, "density": 1, "dense_tokens": slice(9)}, ValueError, "None, 9"),
        ({"block_size": (64, 64)}, ValueError, r"\(64, 64\).*there is none"),
    ],
)
def test_bad_arguments_are_shown(options, error, message):
    with pytest.raises(error, match=message):
        sageattn(*qkv(), **options)
