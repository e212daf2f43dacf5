"""The decode benchmark's inputs and table."""

import torch

from sageattn256.bench import decode

CPU = torch.device("cpu")


def test_layers_share_no_page():
    work = decode.paged_batch([130, 64, 1], 3, CPU)
    used = [table[0, :3].tolist() + table[1:, 0].tolist() for table in work.page_tables]
    assert sorted(page for pages in used for page in pages) == list(range(len(work.k_cache)))


def test_contenders_solve_the_same_problem(monkeypatch):
    class PlainFlashAttention:
        def get_scheduler_metadata(self, *args):
            return None

        def flash_attn_with_kvcache(self, q, k, v, cache_seqlens, scheduler_metadata):
            seen = torch.arange(k.shape[1]) < cache_seqlens[:, None, None, None]
            q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
            return out.transpose(1, 2)

    monkeypatch.setattr(decode, "flash_attention_3", PlainFlashAttention)
    calls = decode.contenders(decode.paged_batch([130, 64, 9], 2, CPU))
    assert list(calls) == list(decode.COLUMNS)
    for dynamic, static, fa3 in zip(*calls.values(), strict=True):
        for ours in (dynamic, static):
            torch.testing.assert_close(ours().float(), fa3(), atol=0.016, rtol=0)


def test_the_table_shows_only_what_ran():
    row = {
        "case": "64 x 512",
        "cache_bytes": 2**27,
        "copy_gb_s": 1000.0,
        "us": {"dynamic": 200.0, "static": 400.0},
        "share_of_copy": {"dynamic": 0.671, "static": 0.336},
    }
    text = decode.report([row])
    assert "200.0 us, 67.1%" in text and "400.0 us, 33.6%" in text and "FA3" not in text
