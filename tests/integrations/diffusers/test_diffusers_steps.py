"""`exact_first_steps` and `exact_last_steps`, with diffusers' real schedulers."""

import copy
import multiprocessing
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import diffusers
import pytest
import torch
import torch.nn.functional as F
from tiny_models import tiny
from torch._dynamo.testing import CompileCounterWithBackend

from sageattn256 import patch_diffusers, sageattn
from sageattn256.integrations.diffusers.models import denoisers
from sageattn256.router import scope
from sageattn256.router.steps import EARLY, LATE, UNKNOWN_STEP, Steps

X = torch.randn(1, 2, 20, 32, generator=torch.Generator().manual_seed(0))
QUANTIZED = sageattn(X, X, X)


class Denoiser(torch.nn.Module):
    def forward(self, sample, timestep=None):
        return F.scaled_dot_product_attention(sample, sample, sample)


class Pipeline(SimpleNamespace):
    def __call__(self, steps, skipped=0):
        """A letter for each forward pass: q if it was quantized, else e."""
        scheduler, letters = self.scheduler, ""
        scheduler.set_timesteps(steps)
        if skipped and hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(skipped * scheduler.order)
        for t in scheduler.timesteps[skipped * scheduler.order :]:
            if hasattr(scheduler, "scale_model_input"):
                scheduler.scale_model_input(X, t)
            letters += "q" if torch.equal(self.unet(X, t), QUANTIZED) else "e"
            scheduler.step(X, t, X)
        return letters


@pytest.mark.filterwarnings("ignore:__array")
@pytest.mark.parametrize(
    ("scheduler", "whole", "from_an_image"),
    [
        ("FlowMatchEulerDiscreteScheduler", "eeqqe", "eeqe"),
        ("EulerDiscreteScheduler", "eeqqe", "eeqe"),
        ("UniPCMultistepScheduler", "eeqqe", "eeqe"),
        ("DDIMScheduler", "eeqqe", "eeqe"),
        ("HeunDiscreteScheduler", "eeeeqqqqe", "eeeeqqe"),
    ],
)
def test_each_generation_has_its_exact_steps(scheduler, whole, from_an_image):
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.DDPMScheduler())
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1) as patch:
        assert pipe(4) == "eeqe"
        assert patch.stats.exact == {EARLY: 2, LATE: 1}
        pipe.scheduler = getattr(diffusers, scheduler)()
        assert [pipe(5), pipe(6, skipped=2), pipe(5)] == [whole, from_an_image, whole]


def test_a_compiled_denoiser_needs_a_graph_for_each_kind_of_step_and_not_for_each_step():
    torch.compiler.reset()
    compiler = CompileCounterWithBackend("eager")
    unet = torch.compile(Denoiser(), backend=compiler)
    pipe = Pipeline(unet=unet, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=2):
        assert [pipe(7), pipe(5)] == ["eeqqqee", "eeqee"]
    assert compiler.frame_count == 2


def test_a_denoiser_inside_a_compiled_function_still_finds_its_step():
    torch.compiler.reset()
    model = torch.nn.Sequential(Denoiser())
    pipe = Pipeline(unet=model, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1):
        pipe.unet = torch.compile(lambda x, t: model(x.clone()), backend="eager")
        assert [pipe(5), pipe(4)] == ["eeqqe", "eeqe"]


def test_a_loop_that_ignores_the_pipelines_unused_scheduler_has_unknown_steps():
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, always=True, exact_last_steps=1) as patch:
        for timestep in (1000, 750, 500, 250):
            pipe.unet(X, timestep)
    assert patch.stats.exact == {UNKNOWN_STEP: 4}


def test_a_loop_with_a_scheduler_of_its_own_beside_the_pipelines():
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    own, letters = diffusers.DDIMScheduler(), ""
    own.set_timesteps(5)
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1):
        for timestep in [*own.timesteps, *own.timesteps[1:]]:
            letters += "q" if torch.equal(pipe.unet(X, timestep), QUANTIZED) else "e"
    assert letters == "eeqqe" + "eeqe"


@pytest.mark.parametrize("scheduler", ["FlowMatchEulerDiscreteScheduler", "DDIMScheduler"])
@pytest.mark.parametrize("where", ["an attribute", "another thread", "beside a copy"])
def test_a_loop_that_shows_no_single_scheduler_goes_by_the_patched_pipelines(scheduler, where):
    def generate(app, pool):
        app.pipe.scheduler.set_timesteps(5)
        _audio = copy.deepcopy(app.pipe.scheduler) if where == "beside a copy" else None
        _video = _audio and app.pipe.scheduler
        for t in app.pipe.scheduler.timesteps:
            threaded = where == "another thread"
            out = pool.submit(app.pipe.unet, X, t).result() if threaded else app.pipe.unet(X, t)
            yield "q" if torch.equal(out, QUANTIZED) else "e"
            app.pipe.scheduler.step(X, t, X)

    app = SimpleNamespace(pipe=Pipeline(unet=Denoiser(), scheduler=diffusers.DDPMScheduler()))
    with patch_diffusers(app.pipe, always=True, exact_first_steps=2, exact_last_steps=1):
        app.pipe.scheduler = getattr(diffusers, scheduler)()
        with ThreadPoolExecutor(1) as pool:
            assert ["".join(generate(app, pool)) for _ in range(2)] == 2 * ["eeqqe"]


def test_a_call_on_another_thread_does_not_take_a_running_generations_step():
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    pipe.scheduler.set_timesteps(5)
    with patch_diffusers(pipe, always=True, exact_first_steps=1) as patch:
        for t in pipe.scheduler.timesteps:
            pipe.unet(X, t)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(pipe.unet, X, t).result()
            pipe.scheduler.step(X, t, X)
    assert (patch.stats.quantized, patch.stats.exact) == (4, {EARLY: 1, UNKNOWN_STEP: 5})


def test_looking_for_the_scheduler_keeps_no_variable_of_the_caller_alive():
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    pipe.scheduler.set_timesteps(5)
    model = weakref.ref(pipe.unet)
    with patch_diffusers(pipe, exact_first_steps=1):
        pipe.unet(X, 1000)
        del pipe
        freed = model() is None
    assert freed


def test_nor_does_it_empty_the_callers_own_locals():
    def generate(pipe, seed):
        settings = locals()
        pipe.unet(X, 1000)
        return settings["seed"]

    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, exact_first_steps=1):
        assert generate(pipe, 7) == 7


def test_a_step_that_cannot_be_told_stays_exact():
    pipe = SimpleNamespace(unet=Denoiser(), scheduler=diffusers.DDIMScheduler())
    with patch_diffusers(pipe, always=True, exact_last_steps=1) as patch:
        pipe.unet(X)
    assert patch.stats.exact == {UNKNOWN_STEP: 1}


@pytest.mark.parametrize(
    ("steps", "shown"),
    [(-1, "got -1"), (0.2, "got 0.2")],
)
def test_steps_that_would_be_ignored_are_refused(steps, shown):
    model = Denoiser()
    with pytest.raises(ValueError, match=shown):
        patch_diffusers(model, exact_first_steps=steps)
    assert vars(model).keys() == vars(Denoiser()).keys()


def test_the_first_fifth_of_the_steps_is_dense_by_default():
    dense = [sum(Steps().is_dense(i, total) for i in range(total)) for total in (4, 15, 50)]
    assert dense == [1, 3, 10]


def letters_of(pipe, **arguments):
    """Runs a real pipeline, and spells its denoiser's forward passes on this thread."""
    letters, thread = [], threading.get_ident()

    def note(*_):
        if threading.get_ident() == thread:
            letters.append("e" if scope.claim_call()[0].request.keep_exact else "q")

    pipe.set_progress_bar_config(disable=True)
    [denoiser] = denoisers(pipe).values()
    with denoiser.register_forward_pre_hook(note):
        pipe(**arguments, output_type="latent")
    return "".join(letters)


def flux_pipeline():
    model, _ = tiny("Flux", num_layers=1, num_single_layers=1, guidance_embeds=False)
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *5 * [None], model)
    prompt = {"prompt_embeds": torch.randn(1, 8, 16), "pooled_prompt_embeds": torch.randn(1, 16)}
    pipe.set_progress_bar_config(disable=True)
    return pipe, prompt | {"height": 64, "width": 64}


def wan_parts():
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    parts = {"tokenizer": None, "text_encoder": None, "vae": vae.eval()}
    return parts, {"prompt_embeds": torch.randn(1, 8, 16), "height": 16, "width": 16}


@pytest.mark.parametrize("patched", ["pipeline", "model"])
def test_a_servers_requests_each_have_their_own_scheduler_and_thread(patched):
    base, prompt = flux_pipeline()
    together = threading.Barrier(2, timeout=60)

    def request(steps):
        pipe = type(base).from_pipe(
            base, scheduler=base.scheduler.from_config(base.scheduler.config)
        )

        def in_step(pipe, index, timestep, tensors):
            if index < 4:
                together.wait()
            return tensors

        return letters_of(pipe, **prompt, num_inference_steps=steps, callback_on_step_end=in_step)

    target = base if patched == "pipeline" else base.transformer
    with patch_diffusers(target, always=True, exact_first_steps=2, exact_last_steps=1) as patch:
        for _ in range(2):  # before the patched pipeline has run, and after
            with ThreadPoolExecutor(2) as pool:
                assert list(pool.map(request, (4, 6))) == ["eeqe", "eeqqqe"]
            assert letters_of(base, **prompt, num_inference_steps=5) == "eeqqe"
    assert patch.stats.exact == {EARLY: 2 * 2 * 6, LATE: 2 * 6}


@pytest.mark.filterwarnings("ignore:__array")
@pytest.mark.parametrize(
    "scheduler", ["UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"]
)
def test_wans_video_to_video_counts_from_its_own_first_step(scheduler):
    parts, prompt = wan_parts()
    pipe = diffusers.WanVideoToVideoPipeline(
        **parts, transformer=tiny("Wan 14B")[0], scheduler=getattr(diffusers, scheduler)()
    )
    prompt |= {"video": torch.rand(1, 5, 3, 16, 16), "num_inference_steps": 10}
    guided = {"guidance_scale": 2.0, "negative_prompt_embeds": torch.randn(1, 8, 16)}
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1):
        assert letters_of(pipe, **prompt, strength=0.5, guidance_scale=1.0) == "eeqqe"
        assert letters_of(pipe, **prompt, strength=0.4, **guided) == "eeeeqqee"


@pytest.mark.filterwarnings("ignore:__array")
def test_skyreels_steps_copies_of_its_scheduler():
    parts, prompt = wan_parts()
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 16, "ffn_dim": 32}
    pipe = diffusers.SkyReelsV2DiffusionForcingPipeline(
        **parts,
        transformer=diffusers.SkyReelsV2Transformer3DModel(**sizes, num_layers=1).eval(),
        scheduler=diffusers.UniPCMultistepScheduler(flow_shift=8.0, use_flow_sigmas=True),
    )
    prompt |= {"prompt": None, "num_frames": 5, "num_inference_steps": 6, "guidance_scale": 1.0}
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1):
        assert [letters_of(pipe, **prompt) for _ in range(2)] == 2 * ["eeqqqe"]


@pytest.mark.parametrize(
    ("given", "copied"),
    [(lambda t: t / 1000, True), (lambda t: t.bfloat16(), True), (lambda t: 1 - t / 1000, False)],
)
@pytest.mark.parametrize("skipped", [0, 2])
def test_an_own_loop_that_rescales_its_timesteps(given, copied, skipped):
    def generate():
        pipe.scheduler.set_timesteps(5 + skipped)
        stepped, letters = [copy.deepcopy(pipe.scheduler) if copied else pipe.scheduler], ""
        for t in pipe.scheduler.timesteps[skipped:]:
            letters += "q" if torch.equal(pipe.unet(X, given(t)), QUANTIZED) else "e"
            stepped[0].step(X, t, X)
        return letters

    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1):
        assert [generate(), generate()] == 2 * ["eeqqe"]


@pytest.mark.parametrize("divisor", [1, 1000])
def test_a_timestep_of_1_may_be_the_first_or_the_last(divisor):
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    pipe.scheduler.set_timesteps(4)
    assert pipe.scheduler.timesteps[[0, -1]].tolist() == pytest.approx([1000, 1])
    with patch_diffusers(pipe, always=True, exact_last_steps=1):
        outs = [pipe.unet(X, timestep / divisor) for timestep in pipe.scheduler.timesteps]
    assert [torch.equal(out, QUANTIZED) for out in outs] == [True, True, True, False]


@pytest.mark.skipif(find_spec("cache_dit") is None, reason="needs cache-dit")
def test_cache_dit():
    """In a process of its own, since importing it changes diffusers."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(generate_under_cache_dit).result()


def generate_under_cache_dit():
    import cache_dit

    torch.manual_seed(0)
    model, _ = tiny("Flux", num_layers=2, num_single_layers=2, guidance_embeds=False)
    pipe, prompt = flux_pipeline()
    pipe.transformer = model
    config = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, max_warmup_steps=3, residual_diff_threshold=0.99
    )
    with patch_diffusers(pipe, always=True, exact_first_steps=2, exact_last_steps=1) as patch:
        cache_dit.enable_cache(pipe, cache_config=config)
        assert letters_of(pipe, **prompt, num_inference_steps=6) == "eeqqqe"
    assert patch.stats.exact[EARLY] == 2 * 4 and 4 < patch.stats.quantized < 3 * 4


@pytest.mark.parametrize("options", [{"exact_last_steps": 1}, {"density": 0.2}])
def test_a_finished_or_missing_generation_is_an_unknown_step_with_one_warning(options, caplog):
    pipe = Pipeline(unet=Denoiser(), scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    with patch_diffusers(pipe, always=True, **options) as patch, ThreadPoolExecutor(1) as pool:
        pipe(5)
        patch.stats.reset()
        assert not caplog.records
        pipe.unet(X, 500)
        pool.submit(pipe.unet, X, 500).result()
    [(_, calls, outcome)] = patch.stats.rows()
    assert calls == 2 and "dens" not in outcome.detail
    assert (outcome.detail == UNKNOWN_STEP) == ("density" not in options)
    assert [(r.levelname, "patch.step" in r.message) for r in caplog.records] == [("WARNING", True)]


@pytest.mark.parametrize("how", ["eager", "compiled", "compiled inside a function", "forward"])
def test_a_bare_module_is_told_its_step(how):
    torch.compiler.reset()
    model, letters = torch.nn.Sequential(Denoiser()), ""
    run = {"forward": model.forward, "compiled inside a function": lambda x: model(x)}.get(
        how, model
    )
    if "compiled" in how:
        run = torch.compile(run, backend="eager", fullgraph=True)
    with patch_diffusers(model, always=True, exact_first_steps=1, exact_last_steps=2) as patch:
        for index in range(5):
            with patch.step(index, 5):
                letters += "q" if torch.equal(run(X), QUANTIZED) else "e"
        assert letters == "eqqee"
        with patch.step(2, 5), ThreadPoolExecutor(1) as pool:
            assert not torch.equal(pool.submit(model, X).result(), QUANTIZED)
        assert not torch.equal(model(X), QUANTIZED)
    assert patch.stats.exact[UNKNOWN_STEP] == 2


@pytest.mark.parametrize("step", [(5, 5), (-1, 5), (0.5, 5), (0, None)])
def test_a_step_that_cannot_be_is_refused(step):
    with (
        patch_diffusers(Denoiser()) as patch,
        pytest.raises(ValueError, match=f"got {step[0]}, {step[1]}"),
        patch.step(*step),
    ):
        pass


@pytest.mark.parametrize("whole", [False, True])
def test_exact_steps_at_four_resolutions_stay_within_torchs_limit_of_graphs(whole):
    torch.compiler.reset()
    pipe, prompt = flux_pipeline()
    options = {"backend": "eager", "fullgraph": True}
    with patch_diffusers(pipe, always=True, exact_first_steps=1, exact_last_steps=1) as patch:
        (pipe.transformer.compile if whole else pipe.transformer.compile_repeated_blocks)(**options)
        for size in (64, 96, 128, 160):
            size = {"height": size, "width": size}
            pipe(**prompt | size, num_inference_steps=3, output_type="latent")
    assert (patch.stats.quantized, list(patch.stats.exact)) == (4 * 2, [scope.EARLY_OR_LATE])
