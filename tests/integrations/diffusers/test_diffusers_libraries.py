"""The patch beside libraries that wrap, copy, compile or watch a model, set up in either order."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from tiny_models import CALLS, Block, step, tiny
from torch.nn.attention import SDPBackend, sdpa_kernel

from sageattn256 import patch_diffusers
from sageattn256.core.accuracy import relative_error
from sageattn256.router.function import FUNCTION_MODE
from sageattn256.router.routes import MATH_ONLY

X = torch.randn(1, 2, 20, 32, generator=torch.Generator().manual_seed(0))
either_order = pytest.mark.parametrize("first", ["patch", "library"])


@contextlib.contextmanager
def both(first, model, library, **options):
    """The patch, and what `library(model)` returns."""
    made = library(model) if first == "library" else None
    with patch_diffusers(model, always=True, **options) as patch:
        yield patch, made if first == "library" else library(model)


class Recorder:
    """A backend for torch.compile that keeps the code of each graph that runs."""

    def __init__(self):
        torch.compiler.reset()
        self.compiled, self.ran = 0, []

    def __call__(self, graph, _):
        code = graph.print_readable(print_output=False)
        self.compiled += 1
        return lambda *args: (self.ran.append(code), graph(*args))[1]

    def operators(self):
        return [code.count("sageattn256.attention") for code in self.ran]


def trainable_flux():
    model, inputs = tiny("Flux", side=4)
    weight = model.requires_grad_().train().transformer_blocks[0].attn.to_q.weight
    return model, lambda m: torch.autograd.grad(m(**inputs)[0].float().square().sum(), weight)[0]


@either_order
def test_accelerates_mixed_precision(first):
    model, gradient = trainable_flux()
    with torch.autocast("cpu", torch.bfloat16):
        exact = gradient(model)
    try:
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        with both(first, model, accelerator.prepare, train=True) as (patch, prepared):
            assert 0 < relative_error(gradient(prepared), exact) < 0.05
            gradient(accelerator.unwrap_model(prepared, keep_fp32_wrapper=False))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert (patch.stats.quantized, patch.stats.exact) == (2 * CALLS["Flux"], {})


@pytest.mark.parametrize("patched", ["before", "after"])
def test_accelerates_compile_regions(patched):
    model, inputs = tiny("Flux", side=4, num_layers=2)
    with patch_diffusers(model, always=True):
        expected = step(model, inputs)
    compiler = Recorder()
    with contextlib.ExitStack() as stack:
        if patched == "before":
            stack.enter_context(patch_diffusers(model, always=True))
        copy = compile_regions(model, backend=compiler)
        if patched == "after":
            stack.enter_context(patch_diffusers(copy, always=True))
        assert torch.equal(step(copy, inputs), expected)
    assert sum(compiler.operators()) == 4


@either_order
def test_diffusers_perturbed_attention_guidance(first):
    def perturb(model):
        blocks = {"indices": [0], "fqn": "mid_block.attentions.0.transformer_blocks"}
        parts = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        apply_layer_skip(model, LayerSkipConfig(**blocks, **parts))

    model, inputs = tiny("SD 1.5", side=4)
    twin, _ = tiny("SD 1.5", side=4)
    twin.load_state_dict(model.state_dict())
    plain = step(twin, inputs)
    perturb(twin)
    perturbed = step(twin, inputs)
    with both(first, model, perturb, strict=True) as (patch, _):
        assert relative_error(step(model, inputs), perturbed) < relative_error(plain, perturbed) / 3
    assert (patch.stats.quantized, patch.stats.exact) == (CALLS["SD 1.5"] - 1, {FUNCTION_MODE: 1})


@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_mode_around_the_model_gets_its_calls(compiled):
    class Identity(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_attention = func is F.scaled_dot_product_attention
            return args[2] if is_attention else func(*args, **kwargs or {})

    model = Block()
    run = torch.compile(model, backend=Recorder()) if compiled else model
    with patch_diffusers(model, always=True) as patch:
        with Identity():
            assert torch.equal(run(X), X + 1)
        run(X)
    assert (patch.stats.quantized, patch.stats.exact) == (1, {FUNCTION_MODE: 1})


@either_order
def test_diffusers_first_block_cache(first):
    model, inputs = tiny("Flux", side=4)
    config = diffusers.FirstBlockCacheConfig(threshold=0.2)
    with both(first, model, lambda m: m.enable_cache(config)) as (patch, _):
        for _ in range(2):
            with model.cache_context("cond"):
                step(model, inputs)
        assert patch.stats.quantized == CALLS["Flux"] + 1
        model.disable_cache()
        patch.stats.reset()
        step(model, inputs)
        assert (patch.stats.quantized, patch.stats.exact) == (CALLS["Flux"], {})


@either_order
def test_a_step_cache_that_sets_forward_on_the_class(first, monkeypatch):
    model, inputs = tiny("Flux", side=4)
    forward, runs = type(model).forward, []

    def cached(self, *args, **kwargs):
        runs.append(self)
        return forward(self, *args, **kwargs)

    with both(first, model, lambda m: monkeypatch.setattr(type(m), "forward", cached)) as (
        patch,
        _,
    ):
        step(model, inputs)
    step(model, inputs)
    assert (runs, patch.stats.quantized) == ([model, model], CALLS["Flux"])


@either_order
def test_a_wrapper_of_torchs_function_sees_each_call_that_torch_gets(first, monkeypatch):
    def wrap(model):
        inner = F.scaled_dot_product_attention
        wrapper = lambda *args, **kwargs: seen.append(1) or inner(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(F, "scaled_dot_product_attention", wrapper)

    model, seen = torch.nn.Sequential(torch.nn.ModuleList([Block()])), []
    with both(first, model, wrap, exact_blocks="0") as (patch, _):
        with patch_diffusers(Block()):  # its stand-in goes over the wrapper
            model[0][0](X)
        monkeypatch.undo()
    assert (len(seen), sum(patch.stats.exact.values())) == (1, 1)


def test_a_gradient_penalty_under_the_math_kernel():
    model, x = Block(), X.clone().requires_grad_()

    def penalty():
        with sdpa_kernel(SDPBackend.MATH):
            [gradient] = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    expected = penalty()
    with patch_diffusers(model, always=True, strict=True, train=True) as patch:
        model(x)
        assert torch.equal(penalty(), expected)
    assert (patch.stats.quantized, patch.stats.exact) == (1, {MATH_ONLY: 1})


@either_order
def test_a_checkpointed_model_compiles_to_one_graph(first):
    model, gradient = trainable_flux()
    with patch_diffusers(model, always=True, train=True):
        expected = gradient(model)
    model.enable_gradient_checkpointing()
    compiler = Recorder()

    def library(model):
        model.compile(backend=compiler, fullgraph=True)

    with both(first, model, library, train=True):
        assert relative_error(gradient(model), expected) < 1e-5
    assert compiler.operators() == [CALLS["Flux"]] and "checkpoint" in compiler.ran[0]


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"dynamic_shapes": "tokens"}])
def test_export_holds_the_operator_and_nothing_of_the_patch(fake_gpu, options):
    if "strict" in options and torch.__version__ < "2.11":
        pytest.skip("an older strict export does not run a class's __call__")
    model = torch.nn.Sequential(Block(), Block())
    if "dynamic_shapes" in options:
        options = {"dynamic_shapes": ({2: torch.export.Dim.AUTO},)}
    with patch_diffusers(model, always=True):
        expected, program = model(X), torch.export.export(model, (X,), **options)
    ours = [str(node.target) for node in program.graph.nodes if "sageattn256" in str(node.target)]
    assert ours == 2 * ["sageattn256.attention.default"]
    assert torch.equal(program.module()(X), expected)


@pytest.mark.parametrize("speedup", [0.5, 2])
def test_export_takes_the_route_of_eager_calls(fake_gpu, speedup):
    model, x = Block(), X.repeat(1, 1, 3, 1)
    fake_gpu.speedup, fake_gpu.table_expects_gain = speedup, speedup < 1
    with patch_diffusers(model):
        expected, program = model(x), torch.export.export(model, (x,))
    assert ("sageattn256" in program.graph_module.code) == (speedup > 1)
    assert torch.equal(program.module()(x), expected)


def test_a_whole_graph_runs_on_a_thread_that_is_new_to_the_patch():
    model, compiler = Block(), Recorder()
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    with patch_diffusers(model, always=True):
        for _ in range(2):
            with ThreadPoolExecutor(1) as pool:
                assert torch.equal(pool.submit(compiled, X).result(), model(X))
    assert (compiler.compiled, compiler.operators()) == (1, [1, 1])


@pytest.mark.parametrize("make", [Block, lambda: torch.nn.Sequential(Block())])
def test_a_patched_model_and_its_unpatched_twin_share_no_graph(make):
    compiler, models = Recorder(), [make(), make()]
    twin, patched = (torch.compile(model, backend=compiler, fullgraph=True) for model in models)
    with patch_diffusers(models[1], always=True):
        for run in (twin, patched, twin):
            run(X)
    assert compiler.operators() == [0, 1, 0]


def test_a_model_compiled_while_another_was_patched_notices_its_own_patch():
    compiler, model = Recorder(), torch.nn.Sequential(Block())
    compiled = torch.compile(lambda x: model(x), backend=compiler, fullgraph=True)
    with patch_diffusers(torch.nn.Linear(1, 1)):
        compiled(X)
        with patch_diffusers(model, always=True):
            compiled(X)
        compiled(X)
    assert compiler.operators() == [0, 1, 0]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_other_code_can_still_be_scripted(caplog):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    expected = attend(X)
    with caplog.at_level(logging.INFO, "sageattn256"), patch_diffusers(Block(), always=True):
        assert torch.equal(torch.jit.script(attend)(X), expected)
    assert not caplog.records
