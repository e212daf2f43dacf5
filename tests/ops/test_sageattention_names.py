"""The functions named after SageAttention's kernels."""

import inspect

import pytest
import torch
from support import assert_same_bits, coin, every_backend, qkv

import sageattn256
from sageattn256 import sageattn
from sageattn256.core.recipe import Precision

REQUIRED = inspect.Parameter.empty
CUDA = {
    "tensor_layout": "HND",
    "is_causal": False,
    "qk_quant_gran": "per_thread",
    "sm_scale": None,
    "pv_accum_dtype": "fp32",
    "smooth_k": True,
    "smooth_v": False,
    "return_lse": False,
}
# SageAttention 2.2's parameters after q, k and v, in order, with their defaults.
PARAMETERS = {
    "sageattn": {"tensor_layout": "HND", "is_causal": False, "sm_scale": None, "return_lse": False},
    "sageattn_qk_int8_pv_fp16_triton": {
        "tensor_layout": "HND",
        "quantization_backend": "triton",
        "is_causal": False,
        "attn_mask": None,
        "sm_scale": None,
        "smooth_k": True,
        "return_lse": False,
    },
    "sageattn_qk_int8_pv_fp16_cuda": CUDA,
    "sageattn_qk_int8_pv_fp8_cuda": CUDA | {"pv_accum_dtype": "fp32+fp16"},
    "sageattn_qk_int8_pv_fp8_cuda_sm90": {name: CUDA[name] for name in CUDA if name != "smooth_v"}
    | {"pv_accum_dtype": "fp32+fp32"},
    "sageattn_varlen": {
        "cu_seqlens_q": REQUIRED,
        "cu_seqlens_k": REQUIRED,
        "max_seqlen_q": REQUIRED,
        "max_seqlen_k": REQUIRED,
        "is_causal": False,
        "sm_scale": None,
        "smooth_k": True,
    },
}
MEANS = {
    "sageattn_qk_int8_pv_fp16_triton": Precision(pv="fp16"),
    "sageattn_qk_int8_pv_fp16_cuda": Precision(pv="fp16"),
    "sageattn_qk_int8_pv_fp8_cuda": Precision(pv="fp8", accum="fp16+fp32"),
    "sageattn_qk_int8_pv_fp8_cuda_sm90": Precision(pv="fp8"),
}
# Another valid value for each parameter that has no effect.
UNUSED = {
    "quantization_backend": "cuda",
    "qk_quant_gran": "per_warp",
    "smooth_k": False,
    "smooth_v": True,
}
# Ids without the suffix, which `-k triton` would take for a backend.
every_name = pytest.mark.parametrize("name", MEANS, ids=["fp16 t", "fp16", "fp8", "fp8 sm90"])


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_have_sageattentions_order_and_defaults(name):
    found = inspect.signature(getattr(sageattn256, name)).parameters
    positional = [(p.name, p.default) for p in found.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == [*((x, REQUIRED) for x in "qkv"), *PARAMETERS[name].items()]
    assert "attn_mask" in found
    assert name in sageattn256.__all__


@every_backend
@every_name
def test_a_name_selects_its_formats_on_any_backend(backend, name):
    options, tensors = MEANS[name].options(), qkv()
    backend.require(backend.device, **options)
    out = backend.call(getattr(sageattn256, name), *tensors)
    assert_same_bits(out, backend.attend(*tensors, **options))


@every_name
def test_every_parameter_with_an_effect_is_honoured(name):
    tensors = [x.transpose(1, 2) for x in qkv()]
    options = {"tensor_layout": "NHD", "is_causal": True, "sm_scale": 0.05, "return_lse": True}
    options["attn_mask"] = coin(150, 333)
    if "pv_accum_dtype" in PARAMETERS[name]:
        options["pv_accum_dtype"] = "fp16"
    found = getattr(sageattn256, name)(*tensors, **options)
    expected = sageattn(*tensors, **MEANS[name].options() | options)
    assert_same_bits(found[0], expected[0])
    assert_same_bits(found[1], expected[1])
    with pytest.raises(sageattn256.UnsupportedError, match="'hopper'"):
        getattr(sageattn256, name)(*qkv(), backend="hopper")


@pytest.mark.parametrize(
    ("name", "parameter"), [(n, p) for n in PARAMETERS for p in UNUSED if p in PARAMETERS[n]]
)
def test_parameters_without_effect_are_still_checked(name, parameter):
    function, arguments = getattr(sageattn256, name), qkv(40, 40)
    if name == "sageattn_varlen":
        cuts = torch.tensor([0, 40])
        arguments = [*(x[0].transpose(0, 1) for x in arguments), cuts, cuts, 40, 40]
    assert_same_bits(function(*arguments, **{parameter: UNUSED[parameter]}), function(*arguments))
    with pytest.raises(ValueError, match=f"{parameter} must be one of.*'other'"):
        function(*arguments, **{parameter: "other"})


@every_name
def test_each_name_compiles_into_one_graph(name):
    torch.compiler.reset()
    function, tensors = getattr(sageattn256, name), qkv()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert_same_bits(compiled(*tensors), function(*tensors))
