"""The attention override's contract, against a stand-in for ComfyUI's side of it."""

import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from comfyui_calls import calls, hnd, merged, patched, with_earlier
from comfyui_stand_in import (  # noqa: F401
    OWN,
    SLOT,
    TORCH,
    Block,
    Model,
    attention_module,
    dispatching,
    stand_in,
)

from sageattn256 import enable, sageattn
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.recipe import Precision
from sageattn256.integrations.comfyui import describe, summary
from sageattn256.profile import Denoiser, LayerCall, Profile, ProfileError
from sageattn256.router.stats import KEPT, LEFT, QUANTIZED, Outcome, Stats


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_layouts_grouped_heads_and_scale(skip_reshape, skip_output_reshape, kv_heads):
    qkv = hnd(4, kv_heads)
    inputs = qkv if skip_reshape else map(merged, qkv)
    layout = skip_reshape, skip_output_reshape
    out = patched().forward(
        lambda attend: attend(*inputs, 4, None, None, *layout, scale=0.1, enable_gqa=kv_heads < 4)
    )
    expected = exact_attention(*qkv, sm_scale=0.1)
    expected = expected if skip_output_reshape else merged(expected)
    assert out.shape == expected.shape
    assert 0 < relative_error(out, expected) < 0.018


@pytest.mark.parametrize("shape", [(9, 13), (2, 9, 13), (2, 1, 13), (2, 1, 9, 13)])
@pytest.mark.parametrize("additive", [False, True])
def test_a_masks_first_axis_is_the_batch(shape, additive):
    qkv = hnd()  # as many heads as samples, so that the wrong axis would broadcast too
    keep = (torch.rand(shape) < 0.6).index_fill(-1, torch.tensor(0), True)
    mask = ~keep * -torch.finfo(torch.float32).max if additive else keep
    (out,) = patched().forward(calls(qkv, mask=mask))
    expected = exact_attention(*qkv, attn_mask=keep[:, None] if len(shape) == 3 else keep)
    assert relative_error(out, merged(expected)) < 0.018


@pytest.mark.parametrize(
    "options", [{"pv_dtype": "fp8"}, {"pv_dtype": "fp16", "pv_accum_dtype": "fp16"}]
)
def test_the_formats_are_sageattns(options):
    qkv = hnd()
    (out,) = patched(**options).forward(calls(qkv, skip_output_reshape=True))
    assert torch.equal(out, sageattn(*qkv, **options))


@pytest.mark.parametrize(
    ("always", "head_dim", "options", "reason"),
    [
        (False, 32, {}, "not on an NVIDIA GPU"),
        (True, 512, {}, "head_dim"),
        (True, 32, {"low_precision_attention": False}, "full precision"),
        (True, 32, {"attn_precision": torch.float32}, "full precision"),
        (True, 32, {"is_causal": True}, "has is_causal, which the node does not know"),
        (True, 32, {"normalize": False}, "has normalize"),
        (True, 32, {"window": torch.ones(2)}, "has window"),
    ],
)
def test_comfyuis_function_gets_the_call_as_it_came(always, head_dim, options, reason):
    model = patched(always=always)
    q, k, v = map(merged, hnd(head_dim=head_dim))
    (out,) = model.sample(lambda attend: attend(q, k, v, heads=2, **options))
    assert out is OWN
    ((args, kwargs),) = attention_module.own_calls
    assert all(a is b for a, b in zip(args, (q, k, v), strict=True))
    assert SLOT not in kwargs.pop("transformer_options")
    assert kwargs == {"heads": 2, "_inside_attn_wrapper": True, **options}
    assert "1 left to ComfyUI: " in model.texts[0] and reason in model.texts[0]


def test_enable_gets_no_call_that_the_node_leaves():
    def by_torch(*args, **kwargs):
        return torch.nn.functional.scaled_dot_product_attention(*qkv)

    qkv, model = hnd(), patched(always=False)
    with enable(always=True) as enabled:
        out = model.forward(
            lambda attend: attend(*qkv, 2, skip_reshape=True, block=dispatching(by_torch))
        )
    assert not enabled.stats.rows()
    assert torch.equal(out, by_torch())


def test_only_the_clone_is_patched_and_its_clones_still_count():
    original = Model()
    model = patched(original)
    assert original.model_options == {"transformer_options": {}}
    assert not any(original.callbacks.values())
    for _ in range(2):
        model.clone().sample(calls(hnd(), hnd()))
    assert [stats.quantized for stats in model.reports] == [2, 2]


def test_an_earlier_override_changes_the_inputs_that_are_quantized():
    def halve(func, q, k, v, *args, **kwargs):
        return func(q, k, v / 2, *args, **kwargs)

    q, k, v = hnd()
    (out,) = patched(with_earlier(halve)).forward(calls((q, k, v), skip_output_reshape=True))
    assert torch.equal(out, sageattn(q, k, v / 2))


def test_an_earlier_override_that_keeps_the_call_is_reported():
    model = patched(with_earlier(lambda func, *args, **kwargs: "theirs"))
    assert model.sample(calls(hnd())) == [["theirs"]]
    assert model.reports[0].exact == {"taken by another attention node": 1}


def test_a_second_node_replaces_the_first():
    first = patched()
    second = patched(first, always=False)
    assert second.sample(calls(hnd())) == [[OWN]]
    assert not first.reports and second.reports[0].quantized == 0
    assert "took this one's place" in first.texts[0]


@pytest.mark.parametrize("chains", [False, True])
def test_a_later_override_goes_first_too(chains):
    model, (q, k, v) = patched(), hnd()
    ours = model.model_options["transformer_options"][SLOT]

    def halve(func, q, k, v, *args, **kwargs):
        return (ours if chains else lambda f, *a, **k: f(*a, **k))(
            func, q, k, v / 2, *args, **kwargs
        )

    model.model_options["transformer_options"][SLOT] = halve
    (out,) = model.forward(calls((q, k, v), skip_output_reshape=True))
    assert torch.equal(out, sageattn(q, k, v / 2)) and model.reports[0].quantized == 1


def test_a_model_that_passes_no_options_is_quantized():
    qkv = hnd()
    (out,) = patched().forward(calls(qkv, transformer_options=None))
    assert torch.equal(out, merged(sageattn(*qkv)))


def test_an_interrupt_leaves_comfyui_as_it_was():
    def interrupted(attend):
        calls(hnd())(attend)
        raise KeyboardInterrupt

    model = patched()
    before = dict(vars(attention_module)), dict(vars(model.model))
    with pytest.raises(KeyboardInterrupt):
        model.sample(interrupted)
    assert (vars(attention_module), vars(model.model)) == before
    assert not model.reports and "stopped before its end" in model.texts[0]


def test_a_graph_that_was_compiled_without_the_node_is_not_reused(monkeypatch):
    def without_options(guards):  # as TorchCompileModel has it
        return ["transformer_options" not in guard.name for guard in guards]

    model, qkv = Model(), hnd()
    block = model.model.diffusion_model.blocks[5]
    compiled = torch.compile(block, backend="eager", options={"guard_filter_fn": without_options})
    body = calls(qkv, block=compiled)
    quantized = patched(model)
    assert model.forward(body)[0] is OWN
    assert torch.equal(quantized.forward(body)[0], merged(sageattn(*qkv)))
    assert "diffusion_model.blocks.5 " in str(quantized.reports[0])
    assert model.forward(body)[0] is OWN


def test_the_router_times_comfyuis_function(monkeypatch):
    baselines, attend = [], "sageattn256.integrations.comfyui.patch.attend"
    monkeypatch.setattr(attend, lambda _, baseline, *args, **kwargs: baselines.append(baseline))
    patched().forward(calls(hnd()))
    (name, run, _), (q, k, v) = baselines[0], hnd(4, 2)
    assert name == "attention_own" and run(q, k, v, None, False) is OWN
    args, kwargs = attention_module.own_calls[-1]
    assert args[3] == 4 and kwargs["skip_reshape"] and kwargs["enable_gqa"]


@pytest.mark.parametrize(
    ("speedup", "report"),
    [
        (1.5, "Quantized calls 1.50x as fast"),
        (0.8, "No gain.*\n1 left to ComfyUI: ComfyUI is faster"),
    ],
)
def test_the_node_goes_by_the_timing_and_shows_it(fake_gpu, speedup, report):
    fake_gpu.speedup = speedup
    model = patched(always=False)
    (out,) = model.forward(calls(torch.randn(3, 1, 2, 64, 32)))
    assert (out is OWN) == (speedup < 1) and re.match(report, model.texts[0])


@pytest.mark.gpu
def test_on_a_gpu_it_beats_a_slow_function_of_comfyuis(monkeypatch, tmp_path):
    def attention_naive(q, k, v, heads, **options):
        return (q.float() @ k.float().mT / q.size(-1) ** 0.5).softmax(-1) @ v.float()

    monkeypatch.setenv("SAGEATTN256_CACHE", str(tmp_path))
    monkeypatch.setattr(attention_module, "optimized_attention", dispatching(attention_naive))
    model, qkv = patched(always=False), torch.randn(3, 1, 8, 4096, 128, device="cuda").half()
    (out,) = model.forward(calls(qkv, skip_output_reshape=True))
    assert torch.equal(out, sageattn(*qkv)) and model.texts[0].startswith("Quantized calls")


def test_the_report_leads_with_the_gain():
    stats = Stats("ComfyUI")
    for count, *outcome in (
        (3, LEFT, "ComfyUI is faster at this size"),
        (2, KEPT, "early step"),
        (40, QUANTIZED, "mma int8/int8/fp32", 1.6, 30.0),
    ):
        for _ in range(count):
            stats.add("<b>", Outcome((1, 2, 9, 32), 9, *outcome))
    assert summary(stats).splitlines() == [
        "Quantized calls 1.60x as fast: 1.2 s less attention time on the GPU",
        "40 quantized: mma int8/int8/fp32",
        "2 exact: early step",
        "3 left to ComfyUI: ComfyUI is faster at this size",
    ]
    stats.add("<b>", Outcome((1, 2, 99, 32), 99, QUANTIZED, "mma int8/int8/fp32, max_error 0.03"))
    assert summary(stats).startswith("40 of 41 quantized calls 1.60x as fast")


def test_one_report_sums_several_samplings():
    samplings = []
    model = patched(on_finished=samplings.append, exact_first_steps=1)
    model.sample(*3 * [calls(hnd())])
    model.sample(calls(hnd()))
    assert describe(samplings).splitlines() == [
        "2 of 4 calls quantized; gain not timed",
        "2 quantized: reference int8/int8/fp32",
        "2 exact: early step",
        "That is the sum of 2 samplings",
    ]


@pytest.mark.parametrize(
    ("text", "exact"),
    [
        ("0, 9-11", [0, 9, 10, 11]),
        (" 1 3 \N{EN DASH} 4;", [1, 3, 4]),
        ("refiner.0,diffusion_model.blocks.1-2", [1, 2]),
        ("diffusion_model.blocks.{1-2,10}, blocks.7", [1, 2, 7, 10]),
        ("diffusion_model.blocks.* (12 layers)", list(range(12))),
        ("", []),
    ],
)
def test_chosen_blocks_stay_exact(text, exact):
    outputs = patched(exact_blocks=text).forward(calls(*12 * [hnd()]))
    assert [block for block, out in enumerate(outputs) if out is TORCH] == exact


def test_a_sampling_without_calls_says_so(caplog):
    model = patched()
    model.sample(calls())
    assert "No attention call arrived" in summary(model.reports[0])
    assert "No attention call arrived" in caplog.text


@pytest.mark.parametrize(
    ("first", "last", "exact"), [(0, 0, []), (2, 0, [0, 1]), (1, 2, [0, 3, 4]), (9, 9, range(5))]
)
@pytest.mark.parametrize("schedule", [[14.6, 5, 2, 0.7, 0.03, 0], [0.03, 0.7, 2, 5, 10, 14.6]])
def test_chosen_steps_stay_exact(first, last, exact, schedule):
    model = patched(exact_first_steps=first, exact_last_steps=last)
    schedule = torch.tensor(schedule)
    outputs = [
        model.forward(calls(hnd()), sample_sigmas=schedule, sigmas=sigma.half().expand(2))[0]
        for sigma in schedule[:-1]
    ]
    assert [step for step, out in enumerate(outputs) if out is TORCH] == list(exact)


def test_an_unknown_step_stays_exact():
    model = patched(exact_last_steps=1)
    assert model.forward(calls(hnd())) == [TORCH]
    assert "the step is not known" in summary(model.reports[0])


@pytest.mark.parametrize("asked", [{"exact_first_steps": 1}, {"exact_blocks": "5"}])
def test_what_was_asked_stays_exact_under_a_sampler_that_makes_no_callbacks(asked):
    assert patched(**asked).apply(calls(hnd())) == [TORCH]


def profile(*names):
    layers, denoisers = {}, {}
    for name in names or ["transformer"]:
        choices = {f"{name}.a": None, f"{name}.b": Precision(pv="fp8"), f"{name}.c": Precision()}
        layers |= choices
        denoisers[name] = Denoiser("Net", calls=tuple(LayerCall(layer, 2, 32) for layer in choices))
    return Profile(layers, denoisers)


def assert_follows_profile(outputs, qkv):
    assert outputs[0] is TORCH
    assert torch.equal(outputs[1], merged(sageattn(*qkv, pv_dtype="fp8")))
    assert torch.equal(outputs[2], merged(sageattn(*qkv)))


def test_a_profile_is_matched_by_call_order_in_every_forward():
    qkv = hnd()
    model = patched(profile=profile())
    for outputs in model.sample(*2 * [calls(qkv, qkv, qkv)]):
        assert_follows_profile(outputs, qkv)
    assert "the order of Net's calls in ComfyUI is not verified" in model.texts[0]


def test_z_images_refiners_change_places():
    names = ["noise_refiner.0", "context_refiner.0", "layers.0"]
    layers = dict(zip(names, [Precision(pv="fp8"), None, Precision()], strict=True))
    tuned = Denoiser("ZImageTransformer2DModel", calls=tuple(LayerCall(x, 2, 32) for x in names))
    model, qkv = patched(profile=Profile(layers, {"transformer": tuned})), hnd()
    assert_follows_profile(model.forward(calls(qkv, qkv, qkv)), qkv)
    assert "not verified" not in model.texts[0]


def test_a_module_of_another_node_does_not_shift_the_order():
    def body(attend):
        assert calls(qkv, block=Block())(attend) == [OWN]
        return calls(qkv, qkv, qkv)(attend)

    qkv = hnd()
    assert_follows_profile(patched(profile=profile()).forward(body), qkv)


def test_forwards_on_two_threads_keep_their_own_order():
    qkv, model, together = hnd(), patched(profile=profile()), Barrier(2, timeout=60)

    def in_step(attend):
        return [(together.wait(), *calls(qkv)(attend))[1] for _ in range(3)]

    with model.running(), ThreadPoolExecutor(2) as pool:
        for outputs in pool.map(model.apply, [in_step, in_step]):
            assert_follows_profile(outputs, qkv)


def test_a_compiled_block_that_serves_every_layer_keeps_the_order():
    qkv = hnd()
    block = torch.compile(lambda attend, q, k, v: calls((q * 1, k, v))(attend)[0], backend="eager")
    outputs = patched(profile=profile()).forward(lambda f: [block(f, *qkv) for _ in range(3)])
    assert_follows_profile(outputs, qkv)


def test_a_step_cache_may_cut_later_forwards_short():
    model = patched(profile=profile())
    model.sample(calls(hnd(), hnd(), hnd()), calls(hnd(), hnd()), calls())
    assert model.reports[0].quantized == 3


def test_a_call_outside_a_forward_is_not_in_the_profile():
    for model, exact in ((patched(profile=profile()), True), (patched(), False)):
        (out,) = model.apply(calls(hnd()))
        assert (out is OWN) == exact


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (2 * [(2, 32)], "3 attention calls in a forward pass; this one makes 2"),
        (4 * [(2, 32)], "3 attention calls in a forward pass; this one makes more"),
        ([(2, 32), (4, 32)], "transformer.b has 2 heads of 32; this model's call 2 has 4 heads"),
        ([(2, 64)], "call 1 has 2 heads of 64"),
    ],
)
def test_a_profile_for_another_model_is_refused(shapes, cause):
    body = calls(*(hnd(heads, head_dim=head_dim) for heads, head_dim in shapes))
    model = patched(profile=profile())
    with pytest.raises(ProfileError, match=f"another model: a Net .*{cause}"):
        model.forward(body)
    assert cause in model.texts[0] and not model.reports


def test_a_profile_of_two_models_needs_a_name():
    both = profile("transformer", "transformer_2")
    with pytest.raises(ProfileError, match=r"models: transformer, transformer_2$"):
        patched(profile=both)
    both.layers |= {f"transformer.{name}": None for name in "abc"}
    model, qkv = patched(profile=both, denoiser="transformer_2"), hnd()
    assert_follows_profile(model.forward(calls(qkv, qkv, qkv)), qkv)


def test_each_model_of_a_guider_follows_its_own_node():
    both, qkv = profile("transformer", "unconditional_transformer"), hnd()
    both.layers |= {f"transformer.{name}": None for name in "abc"}
    first, second = (patched(profile=both, denoiser=name) for name in both.denoisers)
    conditional, unconditional = first.guide(second.clone(), calls(qkv, qkv, qkv))
    assert all(out is TORCH for out in conditional)
    assert_follows_profile(unconditional, qkv)
    assert (first.reports[0].quantized, second.reports[0].quantized) == (0, 2)


def test_a_node_on_the_second_model_alone_acts():
    negative, qkv = patched(), hnd()
    (first,), (second,) = Model().guide(negative, calls(qkv))
    assert first is OWN and torch.equal(second, merged(sageattn(*qkv)))
    assert negative.reports[0].quantized == 1


@pytest.mark.parametrize("options", [{}, {"profile": profile()}])
def test_a_guiders_second_model_is_left_to_comfyui_without_a_node(options):
    model = patched(**options)
    _, outputs = model.guide(Model(), calls(hnd(), hnd(), hnd()))
    assert all(out is OWN for out in outputs)
    assert model.reports[0].exact["a second model, without this node"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact_first_steps": -1}, "-1"),
        ({"pv_dtype": "int4"}, "int4"),
        ({"pv_dtype": "int8", "pv_accum_dtype": "fp16"}, "needs pv_dtype"),
        ({"profile": profile(), "pv_dtype": "fp16"}, "fp16"),
        ({"profile": profile(), "denoiser": "unet"}, "got 'unet'"),
        ({"profile": Profile({"model.a": None})}, "lists no calls"),
        ({"denoiser": "unet"}, "no profile"),
        ({"exact_blocks": "0, 10-12"}, "'10-12'.*blocks.0-11, refiner.0-0"),
        ({"exact_blocks": "refiner.1"}, "'refiner.1'"),
        ({"exact_blocks": "layers.0"}, "'layers.0'"),
        ({"exact_blocks": "5-3"}, "rising.*'5-3'"),
        ({"exact_blocks": "-1"}, "'-1'"),
        ({"exact_blocks": "blocks.{11-12}"}, "'blocks.12'"),
        ({"exact_blocks": "blocks.{3-1}"}, "rising"),
        ({"exact_blocks": "blocks.3.attn"}, "names of this model's layers; got 'blocks.3.attn'"),
    ],
)
def test_bad_settings_are_refused_at_the_node(options, message):
    with pytest.raises(ValueError, match=message):
        patched(**options)
