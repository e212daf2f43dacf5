"""torch's and FlashAttention's keywords, as hosts pass them to SageAttention's six functions."""

from functools import partial

import pytest
import torch
from support import assert_same_bits, qkv

import sageattn256
from sageattn256 import UnsupportedError, sageattn

NAMES = [name for name in sageattn256.__all__ if name.startswith("sageattn")]
WAN_VIDEO_WRAPPER = {"attn_mask": None, "dropout_p": 0.0, "scale": None, "enable_gqa": False}
YUNCHANG = {
    "dropout_p": 0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "return_softmax": False,
}
COMFYUI = {"smooth_k": False}
FROM_JSON = {"window_size": [-1, -1], "softcap": None, "causal": None, "enable_gqa": True}


# Ids without the suffix, which `-k triton` would take for a backend.
@pytest.fixture(params=NAMES, ids=lambda name: name.removesuffix("riton"))
def attend(request):
    arguments = qkv(40, 40)
    if request.param == "sageattn_varlen":
        cuts = torch.tensor([0, 40])
        arguments = [*(x[0].transpose(0, 1) for x in arguments), cuts, cuts, 40, 40]
    return partial(getattr(sageattn256, request.param), *arguments)


def test_neutral_values_change_nothing(attend):
    expected = attend()
    for keywords in (WAN_VIDEO_WRAPPER, YUNCHANG, COMFYUI, FROM_JSON):
        assert_same_bits(attend(**keywords), expected)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"scale": 0.03}, {"sm_scale": 0.03}),
        ({"softmax_scale": 0.0}, {"sm_scale": 0.0}),
        ({"sm_scale": 0.03, "scale": None, "softmax_scale": 0.03}, {"sm_scale": 0.03}),
        ({"causal": True}, {"is_causal": True}),
        ({"is_causal": True, "causal": None}, {"is_causal": True}),
    ],
)
def test_other_names_are_honoured(attend, theirs, ours):
    found = attend(**theirs)
    assert_same_bits(found, attend(**ours))
    assert not torch.equal(found, attend())


@pytest.mark.parametrize(
    ("keywords", "error", "shown"),
    [
        ({"dropout_p": 0.1}, UnsupportedError, "dropout_p=0.1"),
        ({"window_size": (8, -1)}, UnsupportedError, r"window_size=\(8, -1\)"),
        ({"softcap": 30.0}, UnsupportedError, "softcap=30.0"),
        ({"alibi_slopes": torch.ones(4)}, UnsupportedError, "alibi_slopes=tensor"),
        ({"return_softmax": True}, UnsupportedError, "return_softmax=True"),
        ({"sm_scale": 0.1, "scale": 0.2}, ValueError, "sm_scale=0.1 and scale=0.2 disagree"),
        ({"scale": 0.1, "softmax_scale": 0.2}, ValueError, "^scale=0.1 and softmax_scale=0.2"),
        ({"is_causal": True, "causal": False}, ValueError, "is_causal=True and causal=False"),
        ({"enable_gqa": "yes"}, ValueError, "enable_gqa.*'yes'"),
        ({"scale": "0.1"}, TypeError, "scale must be a number, got '0.1'"),
        ({"mask": None}, TypeError, "unexpected keyword argument mask=None"),
    ],
)
def test_what_cannot_be_honoured_raises(attend, keywords, error, shown):
    with pytest.raises(error, match=shown):
        attend(**keywords)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize(("queries", "keys"), [(30, 50), (50, 30)])
def test_flash_attentions_causal_needs_equal_lengths(layout, queries, keys):
    tensors = [x if layout == "HND" else x.transpose(1, 2) for x in qkv(queries, keys)]
    with pytest.raises(ValueError, match=f"causal=True needs .* got {queries} and {keys}"):
        sageattn(*tensors, layout, causal=True)
    assert_same_bits(sageattn(*tensors, layout, causal=False), sageattn(*tensors, layout))


def test_flash_attentions_causal_needs_equal_lengths_in_every_packed_sequence():
    tensors, cuts = [x[0].transpose(0, 1) for x in qkv(40, 40)], torch.tensor([0, 15, 40])
    attend = partial(sageattn256.sageattn_varlen, *tensors, cuts)
    with pytest.raises(ValueError, match="got 15 and 25"):
        attend(torch.tensor([0, 25, 40]), 25, 25, causal=True)
    assert_same_bits(attend(cuts.int(), 25, 25, causal=True), attend(cuts, 25, 25, True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_keywords_compile_into_one_graph(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(sageattn, backend="eager", fullgraph=True, dynamic=dynamic)
    tensors, keywords = qkv(40, 40), YUNCHANG | {"softmax_scale": 0.03, "causal": True}
    expected = sageattn(*tensors, is_causal=True, sm_scale=0.03)
    assert_same_bits(compiled(*tensors, **keywords), expected)
