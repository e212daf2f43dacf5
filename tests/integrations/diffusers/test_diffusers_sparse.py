"""`density` and `dense_first_steps` in the patch."""

from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
from fake_gpu import Host
from more_models import IMAGE, NAMES, NEWEST, any_model
from tiny_models import Block, step, tiny

from sageattn256 import patch_diffusers, sageattn
from sageattn256.ops import forward
from sageattn256.router import SLOWER, tables
from sageattn256.router.decision import UNKNOWN_LAYOUT

X = torch.randn(1, 1, 600, 32, generator=torch.Generator().manual_seed(0))
# These have their text in cross-attention, or a mask that rules `density` out.
NO_TEXT_FOUND = ("Wan 14B", "LTX-Video", "SDXL", "SD 1.5", "Ideogram 4", "HunyuanVideo 1.5")
NO_TEXT_FOUND += ("LTX-2",)


@pytest.fixture
def kernel(monkeypatch):
    """Stands in for the operator, and notes what it is asked for."""
    noted = mock.Mock(side_effect=lambda call: (torch.zeros_like(call.q), None))
    monkeypatch.setattr(forward, "run", noted)
    return noted


def asked(kernel, name):
    return [getattr(call.args[0], name) for call in kernel.call_args_list]


@pytest.mark.parametrize("compiled", [None, {}, {"dynamic": True}])
def test_a_bare_module_is_sparse_from_its_first_call(compiled):
    torch.compiler.reset()
    model = Block()
    with patch_diffusers(model, always=True, density=0.4) as patch:
        if compiled is not None:
            model = torch.compile(model, fullgraph=True, backend="eager", **compiled)
        assert torch.equal(model(X), sageattn(X, X.flip(2), X + 1, density=0.4))
    assert str(patch.stats).endswith("reference int8/int8/fp32, density 0.4")


@pytest.mark.parametrize(("first", "dense"), [(None, 2), (0, 0), (3, 3)])
def test_the_first_steps_are_dense(kernel, first, dense):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(10)
    pipe = SimpleNamespace(transformer=Block(), scheduler=scheduler)
    with patch_diffusers(pipe, always=True, density=0.2, dense_first_steps=first):
        for timestep in scheduler.timesteps:
            scheduler.step(pipe.transformer(X), timestep, X)
    assert asked(kernel, "density") == dense * [None] + (10 - dense) * [0.2]


@pytest.mark.parametrize(
    ("dense", "sparse", "shown"),
    [
        (2, 4, "4.00x  reference int8/int8/fp32, density 0.2"),
        (0.5, 2, "2.00x  reference int8/int8/fp32, density 0.2"),
        (2, 2.02, "2.00x  reference int8/int8/fp32, dense: sparse is no faster"),
        (0.5, 0.9, f"0.50x  exact: {SLOWER}"),
    ],
)
def test_density_is_used_only_where_it_is_the_fastest_way(fake_gpu, kernel, dense, sparse, shown):
    fake_gpu.speedup, fake_gpu.sparse_speedup = dense, sparse
    router = Host()
    router.attend(X, X, X, density=0.2)
    assert str(router.stats).endswith(shown)
    assert (0.2 in asked(kernel, "density")) == ("density" in shown)


@pytest.mark.parametrize(
    ("keys", "options", "shown"),
    [
        (600, {"attn_mask": torch.ones(1, 600, dtype=torch.bool)}, "density 0.2"),
        (50, {}, "dense: not self-attention"),
        (600, {"is_causal": True}, "dense: a mask other than bool key padding"),
        (600, {"attn_mask": torch.zeros(1, 600)}, "dense: a mask other than bool key padding"),
    ],
)
def test_a_call_that_cannot_be_sparse_is_quantized_and_says_why(fake_gpu, keys, options, shown):
    router = Host()
    assert router.attend(X, X[:, :, :keys], X[:, :, :keys], **options, density=0.2) is not None
    assert str(router.stats).endswith(shown)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NO_TEXT_FOUND])
def test_a_joint_models_text_stays_dense(kernel, monkeypatch, name):
    """With attention's output at zero, the text is what the image has no effect on."""
    monkeypatch.setattr(tables, "CACHED_PREFIX", tables.Least(1, 1))
    model, inputs, _ = any_model(name)
    with patch_diffusers(model, always=True, density=0.2):
        step(model, inputs)
        before, sparse = kernel.call_args.args[0].v, kernel.call_args.args[0]
        if name == "Z-Image":
            inputs["x"] += 1
        else:  # in the newest models, references come before the image
            inputs["hidden_states"][:, -IMAGE if name in NEWEST else 0 :] += 1
        step(model, inputs)
    is_text = (kernel.call_args.args[0].v == before).all(-1)[0, 0]
    dense = range(len(is_text))[sparse.dense_start : sparse.dense_stop]
    assert list(dense) == is_text.nonzero().flatten().tolist() != []


@pytest.mark.parametrize("name", NAMES)
def test_a_tested_model_is_never_sparse_with_an_unknown_layout(kernel, name):
    model, inputs, _ = any_model(name)
    with patch_diffusers(model, always=True, density=0.2) as patch:
        step(model, inputs)
    assert kernel.called and UNKNOWN_LAYOUT not in str(patch.stats)


@pytest.mark.parametrize("dense_tokens", [None, slice(4)])
def test_a_joint_model_of_unknown_layout_says_so(kernel, dense_tokens):
    config = {"in_channels": 4, "num_layers": 1, "num_single_layers": 0, "num_attention_heads": 1}
    config |= {"attention_head_dim": 32, "axes_dims_rope": (8, 12, 12), "joint_attention_dim": 16}
    model = diffusers.LongCatImageTransformer2DModel(**config)
    _, inputs = tiny("Flux")
    del inputs["pooled_projections"]
    with patch_diffusers(model, always=True, density=0.2, dense_tokens=dense_tokens) as patch:
        step(model, inputs)
    assert str(patch.stats).endswith(UNKNOWN_LAYOUT if dense_tokens is None else "density 0.2")


@pytest.mark.parametrize("compiled", [False, True])
def test_dense_tokens_take_the_place_of_the_text(kernel, compiled):
    torch.compiler.reset()
    model, inputs = tiny("Flux")
    if compiled:
        model.compile(fullgraph=True, backend="eager")
    with patch_diffusers(model, always=True, density=0.2, dense_tokens=slice(-40, -8)):
        step(model, inputs)
    assert (asked(kernel, "dense_start"), asked(kernel, "dense_stop")) == (3 * [-40], 3 * [-8])


def test_a_bare_module_that_is_told_its_steps_has_dense_ones(kernel):
    model = Block()
    with patch_diffusers(model, always=True, density=0.2) as patch:
        for index in range(6):
            with patch.step(index, 6):
                model(X)
    assert asked(kernel, "density") == 2 * [None] + 4 * [0.2]


def test_compiled_blocks_follow_the_prompts_length():
    torch.compiler.reset()
    config = {"num_layers": 0, "num_single_layers": 1}
    model, _ = tiny("Flux", **config)
    runs = [tiny("Flux", 20, text, **config)[1] for text in (8, 140, 200)]
    with patch_diffusers(model, always=True, density=0.3):
        expected = [step(model, inputs) for inputs in runs]
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
        assert all(torch.equal(step(model, x), out) for x, out in zip(runs, expected, strict=True))


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"density": 0}, "got 0"),
        ({"density": "0.2"}, "got '0.2'"),
        ({"dense_first_steps": 0}, "dense_first_steps=0 needs a density"),
        ({"dense_tokens": slice(4)}, "dense_tokens=slice.None, 4, None. needs a density"),
        ({"density": 0.2, "dense_tokens": 77}, "got 77"),
        ({"density": 0.2, "train": True}, "density=0.2"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, shown):
    with pytest.raises((ValueError, TypeError), match=shown):
        patch_diffusers(Block(), **options)
