"""Bad input gets an error that names the argument and shows the value."""

import math
import subprocess
import sys

import pytest
from paged import paged

from sageattn256 import decode_attention, plan_decode

NAMES = ("q", "k_cache", "v_cache", "page_table", "kv_lengths")
CACHES = ("k_cache", "v_cache")


def good():
    return dict(zip(NAMES, paged([20, 3], group=4).tensors, strict=True))


@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        (["q"], lambda x: x[:, 0], r"q must be \(batch, q_len, heads, head_dim\).*\(2, 8, 128\)"),
        (
            ["q"],
            lambda x: x.float(),
            "q must be torch.float16 or torch.bfloat16, got torch.float32",
        ),
        (["q"], lambda x: x.bfloat16(), "q is torch.bfloat16, but k_cache is torch.float16"),
        (["q"], lambda x: x[:, :, :7], "7 heads are no multiple of the caches' 2"),
        (["q"], lambda x: x.repeat(1, 1, 1, 2), "head_dim 256, but the caches have 128"),
        (["q"], lambda x: x.requires_grad_(), "q requires grad"),
        (["q", *CACHES], lambda x: x[..., :64], "head_dim must be one of .* got 64"),
        (CACHES, lambda x: x[:, :8], "page_size must be one of .* got 8"),
        (CACHES, lambda x: x.transpose(1, 2), "got 2: with tensor_layout='NHD'"),
        (CACHES, lambda x: x[:, :, :0], "kv_heads must be a positive integer, got 0"),
        (["v_cache"], lambda x: x[:2], r"but v_cache has \(2, 16, 2, 128\)"),
        (["v_cache"], lambda x: x.mT.contiguous().mT, "v_cache must be contiguous in head_dim"),
        (["page_table"], lambda x: x.long(), "page_table must be torch.int32, got torch.int64"),
        (["page_table"], lambda x: x[:1], "batch of 2, but page_table has 1"),
        (["kv_lengths"], lambda x: x.long(), "kv_lengths must be torch.int32, got torch.int64"),
        (["kv_lengths"], lambda x: x[:1], "batch of 2, but kv_lengths has 1"),
        (["kv_lengths"], lambda x: x.to("meta"), "q is on cpu, but kv_lengths is on meta"),
    ],
)
def test_bad_tensors(names, change, message):
    tensors = good()
    with pytest.raises(ValueError, match=message):
        decode_attention(**tensors | {name: change(tensors[name]) for name in names})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tensor_layout": "nhd"}, ValueError, "tensor_layout .* got 'nhd'"),
        ({"schedule": "auto"}, ValueError, "schedule .* got 'auto'"),
        ({"sm_scale": math.nan}, ValueError, "sm_scale .* got nan"),
        ({"sm_scale": "1"}, ValueError, "sm_scale .* got '1'"),
        ({"kv_lengths": [20, 3]}, TypeError, "kv_lengths must be a tensor, got list"),
        ({"plan": {}}, TypeError, "plan must come from plan_decode, got dict"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        decode_attention(**good() | options)


def test_a_plan_must_fit_the_call():
    tensors = good()
    lengths = tensors["kv_lengths"]
    with pytest.raises(ValueError, match="made for batch 1, but this call has 2"):
        decode_attention(**tensors, plan=plan_decode(lengths[:1], 2))
    with pytest.raises(ValueError, match="made for kv_heads 8, but this call has 2"):
        decode_attention(**tensors, plan=plan_decode(lengths, 8))
    with pytest.raises(ValueError, match="takes no plan"):
        decode_attention(**tensors, schedule="static", plan=plan_decode(lengths, 2))
    with pytest.raises(ValueError, match="out was made for batch 1"):
        plan_decode(lengths, 2, out=plan_decode(lengths[:1], 2))
    with pytest.raises(ValueError, match=r"kv_heads must be a positive integer, got 2\.0"):
        plan_decode(lengths, 2.0)


def test_a_cpu_needs_no_triton_and_a_gpu_says_that_it_does():
    script = """
import sys
sys.modules["triton"] = None
import torch, sageattn256
sageattn256.plan_decode(torch.ones(1, dtype=torch.int32), 1)
try:
    sageattn256.decode.attention._implementation(torch.device("cuda"))
except sageattn256.SetupError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "pip install" in printed
