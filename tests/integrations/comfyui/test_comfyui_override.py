"""The attention override's contract, against a stand-in for ComfyUI's side of it."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch

from sageattn256 import sageattn
from sageattn256.accuracy import exact_attention, relative_error
from sageattn256.integrations.comfyui import SLOT, patch_comfyui, summary
from sageattn256.profile import Call, Denoiser, Profile, ProfileError
from sageattn256.recipe import Precision

OWN = torch.zeros(())  # what ComfyUI's own attention function returns here


class Model:
    """What the adapter uses of a ModelPatcher, and the order in which ComfyUI calls back."""

    def __init__(self):
        self.model_options = {"transformer_options": {}}
        self.wrappers = {}
        self.own_calls = []

    def clone(self):
        clone = Model()
        clone.model_options = copy.deepcopy(self.model_options)
        clone.wrappers = {kind: dict(keyed) for kind, keyed in self.wrappers.items()}
        return clone

    def add_wrapper_with_key(self, kind, key, wrapper):
        keyed = self.wrappers.setdefault(kind, {})
        keyed[key] = [*keyed.get(key, []), wrapper]

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def get_wrappers(self, kind, key):
        return self.wrappers.get(kind, {}).get(key, [])

    def wrapped(self, kind, function, running=None):
        for wrappers in self.wrappers.get(kind, {}).values():
            for wrapper in wrappers:
                executor = functools.partial(function)
                executor.class_obj = SimpleNamespace(current_patcher=running or self)
                function = functools.partial(wrapper, executor)
        return function

    def own(self, *args, **kwargs):
        self.own_calls.append((args, kwargs))
        return OWN

    def attention(self, options):
        extras = {"transformer_options": options, "_inside_attn_wrapper": True}
        return functools.partial(options[SLOT], self.own, **extras)

    def forward(self, body, running=None, **options):
        """One forward pass, in which `body` is given the attention function."""
        apply = self.wrapped("apply_model", lambda *args: body(self.attention(args[5])), running)
        return apply(*5 * [None], self.model_options["transformer_options"] | options)

    def sample(self, *bodies):
        return self.wrapped("outer_sample", lambda: [self.forward(body) for body in bodies])()

    def guide(self, negative, body):
        """A step of DualModelGuider, which runs both models with the first one's options."""
        models = self, negative
        return self.wrapped("outer_sample", lambda: [self.forward(body, x) for x in models])()


def patched(model=None, **options):
    reports = []
    model = patch_comfyui(model or Model(), on_sampled=reports.append, **{"always": True} | options)
    model.reports = reports
    return model


def hnd(heads=2, kv_heads=None, head_dim=32):
    shapes = [(2, heads, 9, head_dim)] + 2 * [(2, kv_heads or heads, 13, head_dim)]
    return [torch.randn(shape) for shape in shapes]


def merged(x):
    return x.transpose(1, 2).flatten(2)


def calls(*qkvs, **options):
    return lambda attend: [attend(*x, x[0].size(1), skip_reshape=True, **options) for x in qkvs]


def with_earlier(override):
    model = Model()
    model.model_options["transformer_options"][SLOT] = override
    return model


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
    ],
)
def test_comfyuis_function_gets_the_call_as_it_came(always, head_dim, options, reason):
    model = patched(always=always)
    q, k, v = map(merged, hnd(head_dim=head_dim))
    (out,) = model.sample(lambda attend: attend(q, k, v, heads=2, new_flag=7, **options))
    assert out is OWN
    ((args, kwargs),) = model.own_calls
    assert all(a is b for a, b in zip(args, (q, k, v), strict=True))
    assert kwargs.pop("transformer_options")
    assert kwargs == {"heads": 2, "new_flag": 7, "_inside_attn_wrapper": True, **options}
    assert reason in summary(model.reports[0])


def test_only_the_clone_is_patched_and_its_clones_still_count():
    original = Model()
    model = patched(original)
    assert original.model_options == {"transformer_options": {}} and not original.wrappers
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


def test_a_sampling_without_calls_says_so(caplog):
    model = patched()
    model.sample()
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
    assert [step for step, out in enumerate(outputs) if out is OWN] == list(exact)


def test_an_unknown_step_stays_exact():
    model = patched(exact_last_steps=1)
    assert model.sample(calls(hnd())) == [[OWN]]
    assert "does not tell the step" in summary(model.reports[0])


def profile(*names):
    layers, denoisers = {}, {}
    for name in names or ["transformer"]:
        choices = {f"{name}.a": None, f"{name}.b": Precision(pv="fp8"), f"{name}.c": Precision()}
        layers |= choices
        denoisers[name] = Denoiser("Net", calls=tuple(Call(layer, 2, 32) for layer in choices))
    return Profile(layers, denoisers)


def assert_follows_profile(outputs, qkv):
    assert outputs[0] is OWN
    assert torch.equal(outputs[1], merged(sageattn(*qkv, pv_dtype="fp8")))
    assert torch.equal(outputs[2], merged(sageattn(*qkv)))


def test_a_profile_is_matched_by_call_order_in_every_forward():
    qkv = hnd()
    model = patched(profile=profile())
    for outputs in model.sample(*2 * [calls(qkv, qkv, qkv)]):
        assert_follows_profile(outputs, qkv)
    assert "transformer.b" in str(model.reports[0])


def test_forwards_on_two_threads_keep_their_own_order():
    qkv, model, together = hnd(), patched(profile=profile()), Barrier(2, timeout=60)

    def in_step(attend):
        return [(together.wait(), *calls(qkv)(attend))[1] for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        for outputs in pool.map(model.forward, [in_step, in_step]):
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
        (out,) = calls(hnd())(model.attention(model.model_options["transformer_options"]))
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
    with pytest.raises(ProfileError, match=f"another model: a Net .*{cause}"):
        patched(profile=profile()).forward(body)


def test_a_profile_of_two_models_needs_a_name():
    both = profile("transformer", "transformer_2")
    with pytest.raises(ProfileError, match=r"\['transformer', 'transformer_2'\]; got None"):
        patched(profile=both)
    model = patched(profile=both, denoiser="transformer_2")
    model.sample(calls(hnd(), hnd(), hnd()))
    assert "transformer_2.b" in str(model.reports[0])


def test_each_model_of_a_guider_follows_its_own_node():
    both, qkv = profile("transformer", "unconditional_transformer"), hnd()
    both.layers |= {f"transformer.{name}": None for name in "abc"}
    first, second = (patched(profile=both, denoiser=name) for name in both.denoisers)
    conditional, unconditional = first.guide(second.clone(), calls(qkv, qkv, qkv))
    assert all(out is OWN for out in conditional)
    assert_follows_profile(unconditional, qkv)
    assert first.reports[0].quantized == 2
    assert "unconditional_transformer.b" in str(first.reports[0])


@pytest.mark.parametrize("options", [{}, {"profile": profile()}])
def test_a_guiders_second_model_stays_exact_without_a_node(options):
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
    ],
)
def test_bad_settings_are_refused_at_the_node(options, message):
    with pytest.raises(ValueError, match=message):
        patched(**options)
