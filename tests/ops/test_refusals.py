"""Bad calls raise an error of the right kind that shows the offending value."""

import math

import pytest
import torch
from support import coin, normal, qkv

from sageattn256 import UnsupportedError, backends, sageattn


def call(**changes):
    return sageattn(**dict(zip("qkv", qkv(5, 7, heads=4), strict=True)) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensor_layout": "BHSD"}, "tensor_layout.*'BHSD'"),
        ({"q": normal(4, 5, 64)}, r"q must have 4 dimensions.*\(4, 5, 64\)"),
        ({"k": normal(1, 4, 7, 32)}, r"same head_dim.*\(1, 4, 7, 32\)"),
        ({"v": normal(1, 4, 8, 64)}, r"same number of tokens.*\(1, 4, 8, 64\)"),
        ({"q": normal(1, 6, 5, 64)}, r"multiple of k's.*\(1, 6, 5, 64\)"),
        ({"k": normal(1, 4, 7, 64).to("meta")}, "one device.*meta"),
        ({"attn_mask": coin(5, 7).to("meta")}, "one device.*meta"),
        ({"attn_mask": coin(7, 5)}, r"\(7, 5\) does not broadcast.*\(1, 4, 5, 7\)"),
        ({"attn_mask": coin(2, 1, 5, 7)}, r"\(2, 1, 5, 7\) does not broadcast"),
        ({"attn_mask": coin(1, 1, 1, 5, 7)}, r"\(1, 1, 1, 5, 7\) does not broadcast"),
        ({"sm_scale": math.nan}, "sm_scale.*nan"),
        ({"sm_scale": math.inf}, "sm_scale.*inf"),
        ({"sm_scale": 1e39}, r"sm_scale.*1e\+39"),
        ({"backend": "cuda"}, "backend.*hopper.*'cuda'"),
        ({"qk_dtype": "int4"}, "qk_dtype.*'int4'"),
        ({"pv_dtype": torch.float16}, "pv_dtype.*torch.float16"),
        ({"pv_accum_dtype": "bf16"}, "pv_accum_dtype.*'bf16'"),
        ({"pv_dtype": "int8", "pv_accum_dtype": "fp16"}, "needs pv_dtype 'fp8' or 'fp16'"),
    ],
)
def test_a_meaningless_call_is_a_value_error(changes, message):
    call()  # a good call of the same shapes must not let the bad one skip its checks
    with pytest.raises(ValueError, match=message) as caught:
        call(**changes)
    assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "v must be a tensor, got None"),
        ({"attn_mask": [True]}, r"attn_mask must be a tensor, got \[True\]"),
        ({"sm_scale": "0.1"}, "sm_scale.*'0.1'"),
        ({"sm_scale": torch.ones(2)}, r"sm_scale.*\[1., 1.\]"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
def test_a_wrong_type_or_unknown_keyword_is_a_type_error(changes, message):
    with pytest.raises(TypeError, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("changes", "reason", "shown"),
    [
        (dict(zip("qkv", qkv(5, 7, 257), strict=True)), "head_dim above 256", "257"),
        ({"v": normal(1, 4, 7, 32)}, "V's head_dim", "32"),
        ({"q": normal(1, 4, 5, 64).double()}, "dtype other than", "float64"),
        ({"attn_mask": coin(5, 7).long()}, "mask dtype", "int64"),
        ({"q": normal(3, 4, 5, 64)}, "batch sizes differ", "3, 4, 5, 64"),
        ({"backend": "hopper"}, "unsupported device", "cpu"),
        ({"backend": "mma"}, "unsupported device", "cpu"),
    ],
)
def test_what_cannot_run_quantized_is_unsupported_with_a_reason(changes, reason, shown):
    with pytest.raises(UnsupportedError, match=shown) as caught:
        call(**changes)
    assert reason in caught.value.reason


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setattr(backends, "_capability", lambda device: (8, 6))
    monkeypatch.setattr(backends, "_why_unusable", lambda name, device: None)
    return lambda **options: backends.select.__wrapped__(torch.device("cuda"), "mma", **options)


def test_a_precision_that_the_gpu_lacks_lists_the_ones_it_has(ampere):
    with pytest.raises(UnsupportedError, match=r"lacks int8/fp8/fp32.*has .*int8/fp16/fp16\+fp32"):
        ampere(pv_dtype="fp8")


def test_an_fp16_accumulator_alone_chooses_fp16_without_fp8(ampere):
    assert str(ampere(pv_accum_dtype="fp16")[1]) == "int8/fp16/fp16"
