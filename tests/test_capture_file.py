"""The capture's file format."""

import pytest
import torch
from safetensors.torch import save_file

from sageattn256 import capture

HEADER = {"format": "sageattn256-capture", "version": "1"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.safetensors"


def test_views_of_one_tensor_come_back_with_their_options(path):
    q, k, v = torch.randn(2, 9, 3, 4, 16).bfloat16().permute(2, 0, 3, 1, 4)
    mask = (torch.rand(2, 1, 1, 9) < 0.5).expand(2, 4, 9, 9)
    capture.Capture(q, k, v, mask, sm_scale=0.1, layer="unet.attn").save(path)
    found = capture.load(path)
    assert all(map(torch.equal, (found.q, found.k, found.v), (q, k, v)))
    assert found.q.dtype == torch.bfloat16
    assert torch.equal(found.attn_mask, mask[:, :1, :1])
    assert (found.is_causal, found.sm_scale, found.layer) == (False, 0.1, "unet.attn")


def test_one_tensor_may_be_all_three(path):
    x = torch.randn(1, 1, 4, 8)
    capture.Capture(x, x, x, is_causal=True).save(path)
    found = capture.load(path)
    assert torch.equal(found.v, x)
    assert (found.attn_mask, found.is_causal, found.sm_scale) == (None, True, None)


@pytest.mark.parametrize(
    ("names", "rank", "metadata", "cause"),
    [
        ("qkv", 4, None, "lacks format"),
        ("qkv", 4, HEADER | {"version": "2"}, "version is '2'"),
        ("qk", 4, HEADER, "tensor v"),
        ("qkv", 3, HEADER, r"four dimensions, got \[\(2, 2, 2\)"),
        ("qkv", 4, HEADER | {"sm_scale": '"big"'}, "sm_scale.*big"),
        ("qkv", 4, HEADER | {"is_causal": "maybe"}, "is_causal.*maybe"),
    ],
)
def test_other_files_are_refused_with_the_cause(path, names, rank, metadata, cause):
    save_file({name: torch.zeros(rank * [2]) for name in names}, path, metadata)
    with pytest.raises(ValueError, match=f"call.safetensors.*{cause}"):
        capture.load(path)


def test_it_gets_the_permissions_of_any_new_file(path, tmp_path):
    capture.Capture(*torch.zeros(3, 1, 1, 4, 8)).save(path)
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_cut_file_is_refused(path):
    capture.Capture(*torch.zeros(3, 1, 1, 4, 8)).save(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=r"call\.safetensors as a capture"):
        capture.load(path)
