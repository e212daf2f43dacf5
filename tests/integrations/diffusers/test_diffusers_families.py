import contextlib
import json
from dataclasses import replace

import pytest
import torch
from more_models import NAMES, any_model
from tiny_models import CALLS, TINY, step

from sageattn256 import patch_diffusers
from sageattn256.bench import models
from sageattn256.bench.families import Family
from sageattn256.bench.settings import Settings
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.integrations.diffusers.hooks import intercept
from sageattn256.router import NO_GPU, scope

CPU = Settings(torch.device("cpu"))


@pytest.mark.parametrize("name", NAMES)
def test_every_call_is_found_and_quantizing_stays_close(name):
    model, inputs, calls = any_model(name)
    exact = step(model, inputs)
    with patch_diffusers(model, always=True, strict=True) as patch:
        assert 0 < relative_error(step(model, inputs), exact) < 0.01
    assert (patch.stats.quantized, patch.stats.exact) == (calls, {})
    with patch_diffusers(model) as patch:
        assert torch.equal(step(model, inputs), exact)
    assert (patch.stats.quantized, patch.stats.exact) == (0, {NO_GPU: calls})


@pytest.mark.parametrize(
    "name", ["Ideogram 4", "Qwen-Image", "HunyuanVideo", "LTX-Video", "LTX-2", "Qwen-Image 2.1"]
)
def test_the_models_mask_is_honoured(name):
    def without_mask(layer, q, k, v, *_):
        return exact_attention(q, k, v).float()

    model, inputs, _ = any_model(name)
    exact = step(model, inputs)
    with intercept(model, without_mask):
        cost_of_ignoring = relative_error(step(model, inputs), exact)
    with patch_diffusers(model, always=True):
        assert relative_error(step(model, inputs), exact) < cost_of_ignoring / 10


# Calls by (query shape, keys, mask shape).
FULL_SIZE = {
    "AuraFlow 1024 px": {((2, 12, 4360, 256), 4360, None): 36},
    "AuraFlow 1536 px": {((2, 12, 9480, 256), 9480, None): 36},
    "Ideogram 4 2048 px": {((1, 18, 18432, 256), 18432, (1, 1, 18432, 18432)): 34},
    "Flux 1024 px": {((1, 24, 4608, 128), 4608, None): 57},
    "Qwen-Image 1024 px": {((1, 24, 4224, 128), 4224, (1, 1, 1, 4224)): 60},
    "SDXL 1024 px": {
        ((2, heads, tokens, 64), keys, None): calls
        for heads, tokens, calls in ((10, 4096, 10), (20, 1024, 60))
        for keys in (tokens, 77)
    },
    "SD 1.5 512 px": {
        ((2, 8, tokens, head_dim), keys, None): calls
        for tokens, head_dim, calls in ((4096, 40, 5), (1024, 80, 5), (256, 160, 5), (64, 160, 1))
        for keys in (tokens, 77)
    },
    "Wan 14B 480p": {((1, 40, 32760, 128), keys, None): 40 for keys in (32760, 512)},
}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_the_benchmarks_models_make_the_published_calls(name, monkeypatch):
    [size] = [size for size in models.CASES if size.name == name]
    # Ideogram turns autocast off for a moment, and the meta device has none.
    monkeypatch.setattr(torch, "autocast", lambda **_: contextlib.nullcontext())
    seen = {}

    def note(layer, q, k, v, mask, *_):
        assert q.dtype == torch.bfloat16
        call = (tuple(q.shape), k.shape[2], None if mask is None else tuple(mask.shape))
        seen[call] = seen.get(call, 0) + 1
        return torch.empty_like(q)

    model = models.build(size.family, torch.device("meta"))
    with intercept(model, note):
        step(model, size.family.inputs(model, size.side, size.text))
    assert seen == FULL_SIZE[size.name]


def test_the_benchmark_keeps_its_other_rows_when_a_model_fails():
    some = {name: TINY[name] for name in ("Flux", "Wan 14B")}
    steps = [
        models.Case("missing", Family("NoSuchModel", TINY["Flux"].inputs), 4, 8, 1),
        *(models.Case(name, family, 4, 8, 1) for name, family in some.items()),
    ]
    failed, *rows = json.loads(json.dumps(list(models.measure(CPU, steps))))
    assert "NoSuchModel" in failed["error"]
    assert [row.get("exact") for row in rows] == [{NO_GPU: CALLS[name]} for name in some], rows
    text = models.report([failed, *rows])
    assert "missing failed: AttributeError" in text
    assert all(name in text for name in some)
    assert torch.get_default_dtype() == torch.float32


def test_the_benchmarks_rows_are_chosen_by_pattern():
    chosen = models.matching(["*compiled", "flux 1024 px"])
    assert [(step.name[:4], step.compiled) for step in chosen] == [
        ("Flux", False),
        ("Flux", True),
        ("Aura", True),
    ]
    assert models.matching([]) == list(models.CASES)


def test_the_benchmark_resolves_one_percent_on_a_host_that_drifts_and_stalls():
    order = []

    def side(cost):
        def run():
            order.append(cost)
            stall = 30 * (len(order) % 7 == 0)
            return cost * (80 + 20 * (len(order) // 9 % 2)) + stall

        return run

    row = models.compare(side(1), side(1.01), 50)
    assert order[:4] == [1.01, 1, 1, 1.01]
    assert [row["speedup"], *row["speedup_range"]] == pytest.approx([1 / 1.01] * 3)


def test_the_benchmarks_torch_side_runs_without_the_patch():
    seen = []

    def inputs(model, side, text):
        layer = model.transformer_blocks[0].attn
        layer.register_forward_pre_hook(lambda *_: seen.append(scope.thread.layer is not None))
        return TINY["Flux"].inputs(model, side, text)

    family = replace(TINY["Flux"], inputs=inputs)
    list(models.measure(CPU, [models.Case("Flux", family, 4, 8, 2)]))
    assert seen == [False, True, True, False, False, True]
