"""`density` and `dense_first_steps` in the patch."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tiny_models import Block, step, tiny

from sageattn256 import patch_diffusers, sageattn
from sageattn256.integrations.diffusers.hooks import intercept
from sageattn256.integrations.diffusers.text import text_finder
from sageattn256.router import SLOWER, Router, run

X = torch.randn(1, 1, 600, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def kernel(monkeypatch):
    """Stands in for `sageattn`, and notes what it is asked for."""
    noted = mock.Mock(side_effect=lambda q, *_, **__: torch.zeros_like(q))
    monkeypatch.setattr(run, "sageattn", noted)
    return noted


def asked(kernel, name):
    return [call.kwargs[name] for call in kernel.call_args_list]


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
    scheduler = SimpleNamespace(timesteps=range(10), order=1, step_index=None)
    pipe = SimpleNamespace(transformer=Block(), scheduler=scheduler)
    with patch_diffusers(pipe, always=True, density=0.2, dense_first_steps=first):
        for scheduler.step_index in range(10):
            pipe.transformer(X)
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
    router = Router()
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
    router = Router()
    assert router.attend(X, X[:, :, :keys], X[:, :, :keys], **options, density=0.2) is not None
    assert str(router.stats).endswith(shown)


@pytest.mark.parametrize(("name", "text"), [("Flux", 6), ("Qwen-Image", 6), ("AuraFlow", 14)])
def test_a_joint_models_text_stays_dense(kernel, name, text):
    model, inputs = tiny(name, side=4, text=6)
    with patch_diffusers(model, always=True, density=0.2):
        step(model, inputs)
    assert asked(kernel, "dense_tokens") == kernel.call_count * [slice(0, text)] != []

    def first_values():
        seen = []
        with intercept(model, lambda _, q, k, v, *rest: seen.append(v)):
            step(model, inputs)
        return seen[0]

    before = first_values()
    inputs["hidden_states"] += 1
    changed = (first_values() != before).any(-1)[0, 0]
    assert changed.tolist() == text * [False] + 16 * [True]


def test_text_at_the_end_is_counted_from_the_end():
    class SD3Transformer2DModel(torch.nn.Module):
        def forward(self, hidden_states, encoder_hidden_states):
            return F.scaled_dot_product_attention(*3 * [hidden_states])

    assert text_finder(SD3Transformer2DModel())((X, torch.zeros(1, 7, 4)), {}) == (-7, None)
    assert text_finder(Block()) is None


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
        ({"density": 0.2, "dense_first_steps": 2}, "dense_first_steps=2 needs a pipeline"),
        ({"density": 0.2, "train": True}, "density=0.2"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, shown):
    with pytest.raises(ValueError, match=shown):
        patch_diffusers(Block(), **options)
