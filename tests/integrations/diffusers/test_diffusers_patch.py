import contextlib
import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tiny_models import Block, step, tiny

from sageattn256 import (
    UnsupportedError,
    patch_diffusers,
    router,
    sageattn,
    scaled_dot_product_attention,
)
from sageattn256.core.recipe import Precision
from sageattn256.integrations.diffusers.hooks import intercept
from sageattn256.integrations.diffusers.models import denoisers
from sageattn256.profile import CHOSEN_EXACT, NOT_TUNED, Profile, ProfileError
from sageattn256.router import routes, workload

TORCHS = F.scaled_dot_product_attention
X = torch.randn(1, 2, 20, 32, generator=torch.Generator().manual_seed(0))
LONG = X.repeat(1, 1, 2, 1).half()


def exact():
    return TORCHS(X, X.flip(2), X + 1)


def quantized(**options):
    return sageattn(X, X.flip(2), X + 1, **options)


def test_only_the_denoisers_are_patched_and_only_while_they_run():
    names = ["unet", "transformer", "transformer_2", "unconditional_transformer", "controlnet"]
    pipe = SimpleNamespace(**{name: Block() for name in [*names, "vae", "text_encoder"]})
    with patch_diffusers(pipe, always=True) as patch:
        assert all(torch.equal(getattr(pipe, name)(X), quantized()) for name in names)
        assert all(
            torch.equal(other(X), exact()) for other in (pipe.vae, pipe.text_encoder, Block())
        )
    assert list(denoisers(pipe)) == names
    assert (patch.stats.quantized, patch.stats.exact) == (5, {})


def test_undo_leaves_no_trace_and_can_be_repeated():
    model, inputs = tiny("Flux")

    def attributes():
        return [(set(vars(module)), dict(vars(type(module)))) for module in model.modules()]

    before = attributes()
    signature = inspect.signature(model.forward)
    patch = patch_diffusers(model, always=True)
    assert inspect.signature(model.forward) == signature
    patch.undo()
    patch.undo()
    step(model, inputs)
    assert attributes() == before and F.scaled_dot_product_attention is TORCHS
    assert patch.stats.quantized == 0


@pytest.mark.parametrize("undone_first", [0, 1])
def test_of_two_patches_the_newer_applies_and_either_can_be_undone_first(undone_first):
    model, formats = Block(), ["fp8", "fp16"]
    patches = [patch_diffusers(model, always=True, pv_dtype=name) for name in formats]
    assert torch.equal(model(X), quantized(pv_dtype="fp16"))
    assert [patch.stats.quantized for patch in patches] == [0, 1]
    patches[undone_first].undo()
    assert torch.equal(model(X), quantized(pv_dtype=formats[1 - undone_first]))
    patches[1 - undone_first].undo()
    assert torch.equal(model(X), exact())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_the_model_restores_torch_and_keeps_the_patch(error):
    def fail():
        raise error

    model = Block(fail)
    with patch_diffusers(model, always=True):
        with pytest.raises(error):
            model(X)
        assert torch.equal(Block()(X), exact())
        model.before = None
        assert torch.equal(model(X), quantized())


def test_threads_that_overlap_each_keep_their_own_attention():
    together = threading.Barrier(3, timeout=60)
    models = [torch.nn.Sequential(Block(together.wait)) for _ in range(3)]
    with (
        patch_diffusers(models[0], always=True) as first,
        patch_diffusers(models[1], always=True, pv_dtype="fp8") as second,
        ThreadPoolExecutor(3) as pool,
    ):
        outs = list(pool.map(lambda model: [model(X) for _ in range(10)], models))
    for runs, expected in zip(outs, (quantized(), quantized(pv_dtype="fp8"), exact()), strict=True):
        assert all(torch.equal(out, expected) for out in runs)
    assert (first.stats.quantized, second.stats.quantized) == (10, 10)
    assert F.scaled_dot_product_attention is TORCHS


def test_another_thread_keeps_torchs_attention_while_a_denoiser_runs():
    seen = []
    with ThreadPoolExecutor(1) as pool:
        model = Block(lambda: seen.append(pool.submit(Block(), X).result()))
        with patch_diffusers(model, always=True):
            assert torch.equal(model(X), quantized())
    assert torch.equal(seen[0], exact())


def test_someone_elses_replacement_gets_the_exact_calls_and_is_put_back(monkeypatch):
    def theirs(query, *args, **kwargs):
        return query * 2

    monkeypatch.setattr(F, "scaled_dot_product_attention", theirs)
    model = Block()
    with patch_diffusers(model):
        assert torch.equal(model(X), X * 2)
    assert F.scaled_dot_product_attention is theirs


def test_our_own_function_in_torchs_place_leaves_exact_layers_exact(fake_gpu, monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.ModuleList([Block()])), LONG.float()
    expected = model[0][0](x)
    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    assert not torch.equal(model[0][0](x), expected)
    with patch_diffusers(model, exact_blocks="0"):
        assert torch.equal(model[0][0](x), expected)
    with intercept(model, lambda _, *tensors: F.scaled_dot_product_attention(*tensors[:3])):
        assert torch.equal(model[0][0](x), expected)


def test_a_wrapper_added_over_the_patch_outlives_undo():
    model = Block()
    with patch_diffusers(model, always=True):
        inner = model.forward
        model.forward = lambda x: -inner(x)
        assert torch.equal(model(X), -quantized())
    assert torch.equal(model(X), -exact())
    with patch_diffusers(model, always=True):
        assert torch.equal(model(X), -quantized())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_patched_model_runs_its_own_weights_unpatched(duplicate):
    model = torch.nn.Sequential(Block(), torch.nn.Linear(32, 32)).requires_grad_(False)
    expected = model(X)
    with patch_diffusers(model, always=True) as patch:
        twin = duplicate(model)
        model[1].weight.zero_()
        assert torch.equal(twin(X), expected)
    with patch_diffusers(twin, always=True) as own:
        twin(X)
    assert torch.equal(twin(X), expected)
    assert (patch.stats.quantized, own.stats.quantized) == (0, 1)


def test_training_gets_torchs_gradients():
    model, inputs = tiny("Flux")
    weight = model.requires_grad_().transformer_blocks[0].attn.to_q.weight

    def gradient():
        return torch.autograd.grad(model(**inputs).sample.square().sum(), weight)[0]

    expected = gradient()
    with patch_diffusers(model, always=True) as patch:
        assert torch.equal(gradient(), expected)
    assert patch.stats.exact == {"gradients required": 3}
    with (
        patch_diffusers(model, always=True, strict=True),
        pytest.raises(UnsupportedError, match=r"model.transformer_blocks.0.attn .*gradients"),
    ):
        gradient()


@pytest.mark.parametrize("pipe", [None, "fal/AuraFlow", SimpleNamespace(transformer=None)])
def test_something_without_a_denoiser_is_refused(pipe):
    with pytest.raises(TypeError, match=type(pipe).__name__):
        patch_diffusers(pipe)


def test_a_handler_learns_the_layer_and_may_call_torch_itself():
    layers = []

    def handler(layer, q, k, v, *rest):
        layers.append((layer, rest))
        return -F.scaled_dot_product_attention(q, k, v)

    pipe = SimpleNamespace(unet=torch.nn.Sequential(Block()))
    with intercept(pipe, handler):
        assert torch.equal(pipe.unet(X), -exact())
    assert layers == [("unet.0", (None, 0.0, False, None, False))]


@pytest.mark.parametrize(
    ("blocks", "exact_layers"),
    [
        (
            "0",
            {
                f"{m}.{b}transformer_blocks.0"
                for m in ("transformer", "transformer_2")
                for b in ("", "single_")
            },
        ),
        (
            "single_transformer_blocks.1",
            {f"transformer{n}.single_transformer_blocks.1" for n in ("", "_2")},
        ),
        (
            "transformer_2.single_transformer_blocks.0-1",
            {f"transformer_2.single_transformer_blocks.{i}" for i in (0, 1)},
        ),
    ],
)
def test_exact_blocks(blocks, exact_layers):
    (first, inputs), (second, _) = tiny("Flux", side=4), tiny("Flux", side=4)
    pipe = SimpleNamespace(transformer=first, transformer_2=second)
    with patch_diffusers(pipe, always=True, exact_blocks=blocks) as patch:
        step(first, inputs), step(second, inputs)
    kept = {row.layer for row in patch.stats.rows() if row.outcome.detail == "in exact_blocks"}
    assert kept == {f"{block}.attn" for block in exact_layers}
    assert patch.stats.quantized == 6 - len(kept)


def test_compiled_blocks_keep_their_own_choice():
    torch.compiler.reset()
    model, inputs = tiny("Ideogram 4", side=4, num_layers=4)
    with patch_diffusers(model, always=True, exact_blocks="1-2") as patch:
        expected = step(model, inputs)
        model.compile_repeated_blocks(fullgraph=True, backend="eager")
        assert torch.equal(step(model, inputs), expected)
    assert patch.stats.quantized == 4


@pytest.mark.parametrize(
    ("blocks", "shown"),
    [("2", "'2'.*single_transformer_blocks.0-1"), ("a.0", "'a.0'"), ([0], r"\[0\]")],
)
def test_blocks_that_the_model_lacks_are_refused(blocks, shown):
    with pytest.raises((ValueError, TypeError), match=shown):
        patch_diffusers(tiny("Flux")[0], exact_blocks=blocks)


def test_stats_can_be_reset():
    model = Block()
    with patch_diffusers(model, always=True) as patch:
        model(X)
        patch.stats.reset()
        assert str(patch.stats) == "No attention calls yet."
        model(X)
        assert patch.stats.quantized == 1


class TestRepeatedCalls:
    class Attention(torch.nn.Module):
        def forward(self, *args, **kwargs):
            return F.scaled_dot_product_attention(*args, **kwargs)

    @pytest.mark.parametrize(
        ("query", "key", "options"),
        [
            (LONG.repeat(1, 1, 2, 1), LONG, {}),
            (LONG, LONG.repeat(1, 1, 2, 1), {}),
            (LONG.float(), LONG.float(), {}),
            (LONG, LONG, {"is_causal": True}),
            (LONG, LONG, {"attn_mask": torch.ones(40, 40) > 0}),
        ],
    )
    def test_a_call_unlike_the_last_is_judged_afresh(self, fake_gpu, query, key, options):
        model, fake_gpu.speedup = self.Attention(), 0.5
        with patch_diffusers(model) as patch:
            for _ in range(3):
                assert torch.equal(model(LONG, LONG, LONG), TORCHS(LONG, LONG, LONG))
            fake_gpu.speedup = 2
            model(query, key, key, **options)
            model(LONG, LONG, LONG)
        assert (patch.stats.quantized, patch.stats.exact) == (1, {router.SLOWER: 4})
        assert len(fake_gpu.timed) == 2

    def test_so_is_one_on_another_device(self, monkeypatch):
        monkeypatch.setattr(
            workload, "_on_gpu", lambda target, at: target._replace(refusal=reasons[at.type])
        )
        reasons, model = {"cpu": None, "meta": "no kernels"}, self.Attention()
        with patch_diffusers(model) as patch:
            for x in (X, X, X.to("meta")):
                model(x, x, x)
        assert patch.stats.exact == {router.NO_GPU: 2, "no kernels": 1}

    @pytest.mark.parametrize(
        "options", [{"scale": 0.5}, {"dropout_p": 1.0}, {"is_causal": True}, {"enable_gqa": True}]
    )
    def test_torch_gets_the_optional_arguments_of_a_repeat(self, fake_gpu, options):
        model, key = self.Attention(), X.half()
        tensors = key.repeat(1, 2, 1, 1) if "enable_gqa" in options else key, key, key
        as_in_a_unet = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False}
        with patch_diffusers(model) as patch:
            for attend in (model, scaled_dot_product_attention):
                for _ in range(2):
                    assert torch.equal(attend(key, key, key, **as_in_a_unet), TORCHS(key, key, key))
                    found = attend(*tensors, **as_in_a_unet | options)
                    assert torch.equal(found, TORCHS(*tensors, **options))
        assert patch.stats.exact == {router.SLOWER: 4}

    @pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
    def test_a_nested_tensor_is_no_repeat(self, fake_gpu, monkeypatch, layout):
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, *_, **__: query)
        rows = [X[0].transpose(0, 1), X[0].transpose(0, 1)[:9]]
        model, nested = self.Attention(), torch.nested.nested_tensor(rows, layout=layout)
        with patch_diffusers(model) as patch:
            for x in (X.half(), nested.half().transpose(1, 2)):
                assert model(x, x, x) is x
        assert (patch.stats.quantized, sum(patch.stats.exact.values())) == (0, 2)

    def test_each_layer_counts_the_calls_it_made_and_asks_only_once(self, fake_gpu, monkeypatch):
        class Model(torch.nn.ModuleList):
            def forward(self, layers):
                for index in layers:
                    with contextlib.suppress(TypeError):
                        self[index](X, X, X)
                        self[index]()
                F.scaled_dot_product_attention(X, X, X)

        asked = mock.Mock(wraps=routes.find_target)
        monkeypatch.setattr(routes, "find_target", asked)
        model = Model([self.Attention(), self.Attention()])
        with patch_diffusers(model) as patch:
            for layers in ([0, 1], [1], [1, 1, 0], [], [1]):
                model(layers)
        counts = {row.layer: row.calls for row in patch.stats.rows()}
        assert (counts, asked.call_count) == ({"model.0": 2, "model.1": 5, "model": 5}, 1)

    def test_none_is_lost_between_threads(self):
        model = self.Attention()
        with patch_diffusers(model) as patch, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda x: model(x, x, x), [X, X, X, X[:, :1]] * 250))
        assert patch.stats.exact == {router.NO_GPU: 1000}


class TestProfile:
    @pytest.fixture
    def model(self):
        return torch.nn.ModuleList([Block(), Block(), Block()])

    def test_each_layer_gets_its_precision(self, model, tmp_path):
        path = tmp_path / "profile.json"
        Profile({"model.0": Precision(pv="fp16"), "model.1": None}).save(path)
        with patch_diffusers(model, always=True, strict=True, profile=path) as patch:
            outs = [block(X) for block in model]
        assert all(map(torch.equal, outs, (quantized(pv_dtype="fp16"), exact(), exact())))
        assert patch.stats.exact == {CHOSEN_EXACT: 1, NOT_TUNED: 1}

    def test_one_for_another_model_patches_nothing(self, model):
        with pytest.raises(ProfileError, match=r"model\.7"):
            patch_diffusers(model, always=True, profile=Profile({"model.7": None}))
        assert torch.equal(model[0](X), exact())

    def test_a_precision_beside_it_is_refused(self, model):
        with pytest.raises(ValueError, match="pv_dtype='fp8'"):
            patch_diffusers(model, profile=Profile({"model.0": None}), pv_dtype="fp8")
