import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import CALLS, Block, step, tiny
from torch._dynamo.testing import CompileCounterWithBackend

from sageattn256 import patch_diffusers, router, sageattn, scaled_dot_product_attention
from sageattn256.core.accuracy import relative_error
from sageattn256.core.recipe import Precision
from sageattn256.profile import Profile
from sageattn256.router import NO_GPU


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounterWithBackend("eager")
    torch.compiler.reset()


def small_flux():
    return tiny("Flux", side=4, text=8, num_layers=0, num_single_layers=1)


def patched_step(model, inputs):
    with patch_diffusers(model, always=True):
        return step(model, inputs)


def test_compiling_a_patched_model_counts_every_run(compiler):
    model, inputs = tiny("AuraFlow", side=4)
    expected = patched_step(model, inputs)
    with patch_diffusers(model, always=True) as patch:
        compiled = torch.compile(model, fullgraph=True, backend=compiler)
        for _ in range(3):
            assert torch.equal(step(compiled, inputs), expected)
    assert (patch.stats.quantized, compiler.frame_count) == (3 * CALLS["AuraFlow"], 1)
    assert "model.single_transformer_blocks.*.attn" in str(patch.stats)


@pytest.mark.parametrize("how", ["wrapper", "in place", "forward", "blocks"])
def test_patching_and_undoing_a_model_that_has_already_run_compiled(how, compiler):
    model, inputs = small_flux()
    exact, expected = step(model, inputs), patched_step(model, inputs)
    options = {"fullgraph": True, "backend": compiler}
    if how == "wrapper":
        model = torch.compile(model, **options)
    elif how == "in place":
        model.compile(**options)
    elif how == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        model.compile_repeated_blocks(**options)
    assert torch.equal(step(model, inputs), exact)
    with patch_diffusers(model, always=True) as patch:
        assert torch.equal(step(model, inputs), expected)
    assert torch.equal(step(model, inputs), exact)
    assert patch.stats.quantized == 1


def test_repeated_blocks_share_one_graph_and_so_does_the_next_patch(compiler):
    model, inputs = tiny("Ideogram 4", side=4, num_layers=4)
    expected = patched_step(model, inputs)
    model.compile_repeated_blocks(fullgraph=True, backend=compiler)
    for _ in range(3):
        with patch_diffusers(model, always=True) as patch:
            assert torch.equal(step(model, inputs), expected)
        assert (patch.stats.quantized, compiler.frame_count) == (4, 1)


def test_a_profile_costs_one_graph_for_each_precision(compiler):
    model, inputs = tiny("Ideogram 4", side=4, num_layers=6)
    choices = [Precision(), Precision(pv="fp16"), None] * 2
    layers = {f"model.layers.{i}.attention": c for i, c in enumerate(choices)}
    with patch_diffusers(model, always=True, profile=Profile(layers)):
        expected = step(model, inputs)
        model.compile_repeated_blocks(fullgraph=True, backend=compiler)
        assert torch.equal(step(model, inputs), expected)
    assert compiler.frame_count == 3


def test_dynamic_lengths_share_one_graph(compiler):
    model = Block()
    with patch_diffusers(model, always=True) as patch:
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
        for tokens in (40, 57, 130):
            x = torch.randn(2, 3, tokens, 32)
            assert torch.equal(compiled(x), model(x))
    assert (patch.stats.quantized, compiler.frame_count) == (6, 1)
    assert "(2, 3, 57, 32) x 57" in str(patch.stats)


def test_dynamic_lengths_on_a_real_model(compiler):
    model, _ = small_flux()
    with patch_diffusers(model, always=True):
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
        for side, text in ((5, 7), (6, 9)):
            _, inputs = tiny("Flux", side, text, num_layers=0, num_single_layers=1)
            assert torch.equal(step(compiled, inputs), step(model, inputs))
    assert compiler.frame_count == 1


def test_a_compiled_call_left_to_torch_counts_once(compiler):
    model, x = Block(), torch.randn(1, 2, 20, 32)
    exact = model(x)
    with patch_diffusers(model) as patch:
        compiled = torch.compile(model, fullgraph=True, backend=compiler)
        for _ in range(3):
            assert torch.equal(compiled(x), exact)
    assert (patch.stats.quantized, patch.stats.exact) == (0, {NO_GPU: 1})


def test_eager_repeats_neither_enter_a_graph_nor_compile_it_anew(compiler, fake_gpu):
    model, x = torch.nn.Sequential(Block()), torch.randn(1, 2, 20, 32)
    exact = model(x)
    with patch_diffusers(model) as patch:
        compiled = torch.compile(model, fullgraph=True, backend=compiler)
        for _ in range(3):
            assert torch.equal(compiled(x), exact)
            assert torch.equal(model(x), exact)
    assert (patch.stats.exact, compiler.frame_count) == ({router.SLOWER: 3 + 1}, 1)


@pytest.mark.parametrize("where", ["in the layer", "between layers"])
def test_a_graph_break_loses_no_call(where, compiler):
    pause = torch.compiler.disable(lambda: None)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Block(pause if where == "in the layer" else None), Block()

        def forward(self, x):
            x = self.first(x)
            pause()
            return self.second(x)

    model, x = Model(), torch.randn(1, 2, 20, 32)
    with patch_diffusers(model, always=True) as patch:
        expected = model(x)
        compiled = torch.compile(model, backend=compiler)
        for _ in range(2):
            assert torch.equal(compiled(x), expected)
    assert patch.stats.quantized == 6


def test_a_compiled_model_does_not_disturb_a_thread_that_starts_while_it_runs(compiler):
    started, graph_done, futures = threading.Event(), threading.Event(), []
    eager, x = Block(lambda: (started.set(), graph_done.wait(60))), torch.randn(1, 2, 20, 32)

    def backend(graph, _):
        def run(*inputs):
            futures.append(pool.submit(eager, x))
            started.wait(60)
            return graph(*inputs)

        return run

    model = Block()
    with (
        patch_diffusers(model, always=True),
        patch_diffusers(eager, always=True),
        ThreadPoolExecutor(1) as pool,
    ):
        out = torch.compile(model, fullgraph=True, backend=backend)(x)
        graph_done.set()
        assert torch.equal(futures[0].result(), out)


def test_counting_survives_inductor():
    torch.compiler.reset()
    model, x = Block(), torch.randn(1, 2, 20, 32)
    # Without fused kernels inductor needs no C++ compiler, and still removes dead code.
    model.forward = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x)
    with patch_diffusers(model, always=True) as patch:
        compiled = torch.compile(model, fullgraph=True)
        for _ in range(2):
            assert torch.equal(compiled(x), model(x))
    assert patch.stats.quantized == 4


def test_the_public_function_chooses_by_a_dynamic_length(compiler, fake_gpu):
    compiled = torch.compile(
        scaled_dot_product_attention, fullgraph=True, dynamic=True, backend=compiler
    )
    for tokens in (20, 50, 30, 60):
        x = torch.randn(1, 2, tokens, 64)
        attend = sageattn if tokens >= 40 else torch.nn.functional.scaled_dot_product_attention
        assert torch.equal(compiled(x, x, x, is_causal=True), attend(x, x, x, is_causal=True))
    assert compiler.frame_count == 2


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture
    def flux(self):
        torch.compiler.reset()
        model, inputs = tiny("Flux", 24, 32, "cuda", num_layers=0, num_single_layers=2)
        return model, inputs, step(model, inputs)

    @pytest.mark.parametrize("name", CALLS)
    def test_eager(self, name):
        model, inputs = tiny(name, 16, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            exact = step(model, inputs)
            with patch_diffusers(model, always=True, strict=True) as patch:
                out = step(model, inputs)
        assert patch.stats.quantized == CALLS[name]
        assert "reference" not in str(patch.stats)
        assert 0 < relative_error(out, exact) < 0.03

    def test_inductor_on_repeated_blocks(self, flux):
        model, inputs, exact = flux
        model.compile_repeated_blocks(fullgraph=True)
        with patch_diffusers(model, always=True, strict=True) as patch:
            # The second block's strides differ, and from then on its graph serves both.
            _, *outs = (step(model, inputs) for _ in range(3))
        assert patch.stats.quantized == 6
        assert torch.equal(*outs)
        assert relative_error(outs[0], exact) < 0.01

    def test_inductors_cuda_graphs(self):
        torch.compiler.reset()
        model = Block()
        with patch_diffusers(model, always=True, strict=True):
            compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
            for _ in range(4):
                x = torch.randn(1, 2, 300, 256, device="cuda", dtype=torch.bfloat16)
                assert torch.equal(compiled(x), model(x))

    def test_a_cuda_graph_replays_with_new_inputs(self, flux):
        model, inputs, _ = flux
        with patch_diffusers(model, always=True, strict=True):
            step(model, inputs)  # kernels are compiled and loaded before the capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = step(model, inputs)
            inputs["hidden_states"].normal_()
            graph.replay()
            assert relative_error(out, step(model, inputs)) < 1e-3
