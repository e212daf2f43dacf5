"""`tune` on a pretrained model, whose six attention layers have head_dim 256."""

from collections import defaultdict

import pytest
import torch

from sageattn256 import patch_diffusers, router, sageattn, tune
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.recipe import Precision
from sageattn256.profile import Profile

pytestmark = pytest.mark.hub

BUDGET = 0.007  # tight enough that INT8 serves some layers and not others


@pytest.fixture
def pipe():
    from diffusers import DDPMPipeline

    pipe = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, seed, steps):
    return pipe(num_inference_steps=steps, generator=torch.Generator().manual_seed(seed))


def test_every_layer_meets_the_budget_at_every_step_of_an_unseen_seed(pipe, tmp_path, monkeypatch):
    path, steps = tmp_path / "ddpm.json", 12
    tune(pipe, lambda: generate(pipe, 0, steps), BUDGET, always=True, progress=False).save(path)
    layers = Profile.load(path).layers
    assert {Precision(), Precision(pv="fp16")} <= set(layers.values())

    errors = defaultdict(list)

    def checked(caller, baseline, q, k, v, *args, **options):
        out = router.attend(caller, baseline, q, k, v, *args, **options)
        if out is not None:
            errors[caller.layer].append(relative_error(out, exact_attention(q, k, v)))
        return out

    monkeypatch.setattr(router.function, "attend", checked)
    with patch_diffusers(pipe, profile=path, always=True):
        generate(pipe, 1, steps)
    for layer, found in errors.items():
        print(f"{layer}: {layers[layer]}, at most {max(found):.2%}")
        assert len(found) == steps and max(found) <= BUDGET
    assert set(errors) == {layer for layer, choice in layers.items() if choice}


def test_a_layer_whose_values_cancel_is_sent_to_exact_attention(pipe):
    """Pairs of equal keys get huge values of opposite sign. Rounding loses what they leave."""
    name = "up_blocks.2.attentions.2"
    layer = pipe.unet.get_submodule(name)

    def pair(module, inputs, keys):
        keys[:, 1::2] = keys[:, ::2]

    def enlarge(module, inputs, values):
        huge = 1e4 * torch.randn_like(values[:, ::2])
        values[:, ::2] += huge
        values[:, 1::2] -= huge

    layer.to_k.register_forward_hook(pair)
    layer.to_v.register_forward_hook(enlarge)
    profile = tune(pipe, lambda: generate(pipe, 0, 3), always=True, capture=True, progress=False)
    print(profile, profile.errors[f"unet.{name}"], sep="\n")

    assert profile.layers.pop(f"unet.{name}") is None
    assert set(profile.layers.values()) == {Precision()}
    assert min(profile.errors[f"unet.{name}"].values()) > profile.max_error
    qkv = profile.worst.q, profile.worst.k, profile.worst.v
    assert relative_error(sageattn(*qkv), exact_attention(*qkv)) > 0.1
