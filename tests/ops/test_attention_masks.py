"""Masks mean what they mean in torch, and what they hide has no effect."""

import itertools
import math

import pytest
import torch
from support import (
    CONSTANT,
    HARD,
    additive,
    assert_close,
    assert_same_bits,
    coin,
    every_backend,
    every_width,
    normal,
    qkv,
    shifted,
)

pytestmark = every_backend

SCORES = (2, 4, 141, 275)
BROADCASTS = [*itertools.product(*((1, n) for n in SCORES)), *(SCORES[i:] for i in range(1, 5))]
either_kind = pytest.mark.parametrize("kind", ["bool", "additive"])


def grouped():
    return qkv(*SCORES[2:], batch=2, heads=4, kv_heads=2)


def hiding(keep, kind):
    return keep if kind == "bool" else additive(keep)


def random_mask(kind, *shape):
    keep = coin(*shape)
    return keep if kind == "bool" else additive(keep) + normal(*shape)


@either_kind
@pytest.mark.parametrize("shape", BROADCASTS, ids=str)
def test_every_shape_that_broadcasts_works(backend, kind, shape):
    backend.check_lse(*grouped(), HARD, attn_mask=random_mask(kind, *shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_an_additive_mask_has_its_own_dtype(backend, dtype):
    for shape in [(2, 1, 1, 275), (141, 275)]:
        mask = additive(coin(*shape), dtype) + normal(*shape, dtype=dtype)
        backend.check_lse(*grouped(), HARD, attn_mask=mask)


STRIDES = {
    "dense": lambda mask: mask,
    "transposed": lambda mask: mask.mT.contiguous().mT,
    "misaligned": shifted,
    "aligned to 4 elements": lambda mask: shifted(mask, 4),
    "rows padded to 16": lambda mask: torch.nn.functional.pad(mask, (0, 16 - mask.shape[-1] % 16))[
        ..., : mask.shape[-1]
    ],
    "every other key": lambda mask: mask.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda mask: mask[:, :1, :1].expand_as(mask),
}


@either_kind
@pytest.mark.parametrize("keys", [256, 275])
def test_masks_of_any_strides_are_read_in_place(backend, kind, keys):
    q, k, v = qkv(141, keys, batch=2)
    for rows in (1, 141):
        # In this order, a misaligned mask follows an aligned one of the same shape and strides.
        for arrange in STRIDES.values():
            backend.check(q, k, v, HARD, attn_mask=arrange(random_mask(kind, 2, 2, rows, keys)))


@every_width
def test_key_padding_on_either_side(backend, head_dim):
    position = torch.arange(700)
    keep = torch.stack([position < 301, position >= 450, position >= 0, position == 515])
    backend.check_lse(*qkv(150, 700, head_dim, batch=4), attn_mask=keep.view(4, 1, 1, 700))


@every_width
def test_two_segments_attend_within_themselves(backend, head_dim):
    segment = torch.arange(811) >= 397
    backend.check_lse(*qkv(811, 811, head_dim, heads=1), attn_mask=segment[:, None] == segment)


@pytest.mark.parametrize(
    ("kind", "head_dim"),
    [("bool", 64), ("bool", 128), ("bool", 256), ("additive", 64), ("additive", 256)],
)
def test_block_sparse_masks_mix_empty_full_and_partial_tiles(backend, kind, head_dim):
    # 384 is a multiple of every tile's height and width. 0 is empty, 1 full, 2 partial.
    blocks = torch.tensor([[[1, 0, 2], [0, 0, 0], [0, 2, 1]], [[0, 0, 1], [2, 1, 0], [1, 0, 0]]])
    blocks = blocks.repeat_interleave(384, 1).repeat_interleave(384, 2)[:, :800, :850]
    keep = (blocks == 1) | (blocks == 2) & coin(2, 800, 850)
    backend.check_lse(*qkv(800, 850, head_dim, kv_heads=1), attn_mask=hiding(keep, kind))


@either_kind
@pytest.mark.parametrize("rest", [False, True], ids=["in an empty tile", "in a full tile"])
def test_a_single_differing_entry_counts(backend, kind, rest):
    q, k, v = qkv(400, 400, heads=1)
    keep = torch.full((400, 400), rest)
    keep[:, :32] = True
    for row, key in [(0, 128), (127, 255), (191, 383), (192, 256), (399, 399)]:
        k[:, :, key] = q[:, :, row]  # this key dominates its row, where the mask lets it
        keep[row, key] = not rest
    backend.check_lse(q, k, v, HARD, attn_mask=hiding(keep, kind))


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (141, 400), (400, 141)])
def test_a_mask_combines_with_causal(backend, queries, keys):
    q, k, v = qkv(queries, keys, heads=4, kv_heads=2)
    for mask in (coin(4, queries, keys), torch.arange(keys) >= 130):
        backend.check_lse(q, k, v, HARD, attn_mask=mask, is_causal=True)


def test_an_additive_mask_cannot_reveal_later_keys(backend):
    bias = normal(200, 200) + torch.full((200, 200), 1e4).triu(1).bfloat16()
    backend.check_lse(*qkv(200, 200), HARD, attn_mask=bias, is_causal=True)


@either_kind
@pytest.mark.parametrize("sm_scale", [0.0, -0.1])
def test_masks_hold_under_a_zero_or_negative_scale(backend, kind, sm_scale):
    for shape in [(275,), (141, 275)]:
        backend.check_lse(*grouped(), HARD, attn_mask=random_mask(kind, *shape), sm_scale=sm_scale)


def test_a_steep_bias_moves_the_weight_to_the_nearest_keys(backend):
    distance = (torch.arange(500)[:, None] - torch.arange(500)).abs()
    slopes = torch.tensor([1.0, 1 / 16]).view(2, 1, 1)
    backend.check_lse(*qkv(500, 500), HARD, attn_mask=(-slopes * distance).bfloat16())


@pytest.mark.parametrize("offset", [-1000.0, 1000.0])
def test_a_constant_bias_changes_only_the_lse(backend, offset):
    backend.check_lse(*qkv(), attn_mask=torch.full((150, 333), offset).bfloat16())


@either_kind
def test_rows_that_see_no_key_give_zero(backend, kind):
    q, k, v = qkv(batch=2)
    some_rows = coin(2, 1, 150, 333) & coin(150, 1)
    one_entry = torch.tensor([False, True]).view(2, 1, 1, 1).repeat(1, 1, 1, 333)
    for keep in (some_rows, one_entry, torch.zeros(150, 333, dtype=torch.bool)):
        out, lse = backend.attend(q, k + 1, v + 3, attn_mask=hiding(keep, kind), return_lse=True)
        blind = ~keep.any(-1).expand(2, 2, 150)
        assert (out[blind] == 0).all()
        assert (lse[blind] == -math.inf).all()
        assert_close(out, backend.exact(q, k + 1, v + 3, attn_mask=keep), CONSTANT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 150, 333), (2, 1, 1, 333)], ids=["dense", "padding"])
def test_rows_of_the_lowest_float_give_the_mean_of_v(backend, dtype, shape):
    q, k, v = qkv(batch=2)
    v[:, :, 200:] += 1  # the keys that no other row sees count too
    keep = (torch.arange(333) < 200).expand(shape).clone()
    keep[0, :, ::3] = False
    out = backend.check(q, k, v, HARD, attn_mask=additive(keep, dtype, torch.finfo(dtype).min))
    rows = out[0, :, ::3]
    assert_close(rows, v[0].double().mean(1, keepdim=True).expand_as(rows))


def test_the_lowest_float16_is_too_small_to_drown_the_logits(backend):
    keep = coin(150, 333) & coin(150, 1)
    backend.check(*qkv(), HARD, attn_mask=additive(keep, torch.float16, -65504))


def padding_and_dense(keys=500):
    """Keys hidden from all queries (a whole tile, a ragged run, strays), and two such masks."""
    position = torch.arange(keys)
    live = (position >= 140) & (position < keys - 37) & (position % 29 != 0)
    return live, [live, live & coin(2, 150, keys)]


@pytest.mark.parametrize(("kind", "head_dim"), [("bool", 64), ("bool", 256), ("additive", 64)])
def test_output_bits_do_not_depend_on_what_masked_keys_hold(backend, kind, head_dim):
    q, k, v = qkv(150, 500, head_dim, kv_heads=1)
    live, masks = padding_and_dense()
    for keep in masks:
        clean = backend.check(q, k, v, attn_mask=hiding(keep, kind))
        for garbage in (0, 1e4, -3e38, math.inf, math.nan):
            dirty = (x.masked_fill(~live[:, None], garbage) for x in (k, v))
            assert_same_bits(backend.attend(q, *dirty, attn_mask=hiding(keep, kind)), clean)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_keys_behind_the_lowest_float_touch_no_scale(backend, dtype):
    q, k, v = qkv(150, 500)
    live, masks = padding_and_dense()
    k, v = (x.where(live[:, None], x * 1000) for x in (k, v))
    for keep in masks:
        backend.check(q, k, v, attn_mask=additive(keep, dtype, torch.finfo(dtype).min))


def test_a_key_seen_by_one_head_of_a_group_stays_live(backend):
    q, k, v = qkv(heads=3, kv_heads=1)
    keep = (torch.arange(333) % 3 == torch.arange(3)[:, None]).view(3, 1, 333)
    backend.check_lse(q, k, v, attn_mask=keep)


def test_a_mask_edited_in_place_is_read_again(backend):
    q, k, v = qkv(400, 400)
    mask = backend.put(torch.ones(400, 400, dtype=torch.bool))
    backend.check(q, k, v, attn_mask=mask)
    mask.data[:, :256] = False  # through .data, which leaves the version counter alone
    backend.check(q, k, v, attn_mask=mask)


def test_a_mask_is_in_hnd_order_under_either_layout(backend):
    tensors, mask = grouped(), coin(*SCORES)
    nhd = (x.transpose(1, 2).contiguous() for x in tensors)
    out = backend.attend(*nhd, tensor_layout="NHD", attn_mask=mask)
    assert_close(out.transpose(1, 2), backend.exact(*tensors, attn_mask=mask))
