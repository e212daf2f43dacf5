"""The judge of all other tests agrees with torch, and notices what it should."""

import pytest
import torch
from support import additive, assert_close, coin, normal, qkv
from torch.nn.functional import scaled_dot_product_attention

from sageattn256.core import accuracy


@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "additive"])
def test_exact_attention_is_torchs_in_bands(kind, monkeypatch):
    monkeypatch.setattr(accuracy, "_SCORES_AT_ONCE", 1000)
    q, k, v = qkv(30, 50, heads=4, kv_heads=2, dtype=torch.float64)
    keep = coin(4, 30, 50) & coin(30, 1)
    mask = {"bool": keep, "additive": additive(keep).double() + normal(30, 50)}.get(kind)
    options = {"attn_mask": mask, "is_causal": kind == "causal"}
    torch.testing.assert_close(
        accuracy.exact_attention(q, k, v, sm_scale=0.2, **options),
        scaled_dot_product_attention(q, k, v, scale=0.2, enable_gqa=True, **options),
    )


def test_sampled_rows_keep_their_place_under_a_causal_mask():
    q, k, v = qkv(30, 50, dtype=torch.float64)
    rows = torch.tensor([17, 0, 29, 4])
    torch.testing.assert_close(
        accuracy.exact_attention(q[:, :, rows], k, v, is_causal=True, positions=rows),
        scaled_dot_product_attention(q, k, v, is_causal=True)[:, :, rows],
    )


@pytest.mark.parametrize("value", [0, torch.nan])
def test_one_wrong_row_among_many_is_noticed(value):
    expected = normal(10_000, 64)
    out = expected.clone()
    out[1234] = value
    with pytest.raises(AssertionError, match="1234"):
        assert_close(out, expected)
