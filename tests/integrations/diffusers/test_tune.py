"""`tune` on small models."""

import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tiny_models import CALLS, step, tiny

from sageattn256 import backends, capture, patch_diffusers, sageattn, tune
from sageattn256.core.accuracy import exact_attention, relative_error
from sageattn256.core.recipe import LINEAR, PRECISIONS, Precision
from sageattn256.errors import SelfCheckError
from sageattn256.profile import LayerCall, Profile
from sageattn256.tuning import measure
from sageattn256.tuning.layer import BUDGET_SHARE

INT8 = Precision()


class Attention(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


class Net(torch.nn.ModuleDict):
    """Takes pairs of a layer's name and its Q, K and V."""

    def __init__(self, *names):
        super().__init__({name: Attention() for name in names or "ab"})

    def forward(self, *calls):
        return [self[name](*qkv) for name, qkv in calls]


def normal(queries=16, keys=24, head_dim=32):
    return [torch.randn(1, 2, tokens, head_dim) for tokens in (queries, keys, keys)]


def cancelling():
    """Pairs of equal keys have huge values of opposite sign. Rounding loses what they leave."""
    q, k, v = normal()
    k[:, :, 1::2], huge = k[:, :, ::2], 1e4 * torch.randn_like(v[:, :, ::2])
    v[:, :, ::2] += huge
    v[:, :, 1::2] -= huge
    return q, k, v


def quick(model, run, *args, **options):
    return tune(model, run, *args, **{"always": True, "progress": False} | options)


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    """Most of a small tuning's time goes into timing. Here exact attention is the fastest."""

    def interleaved(calls, device):
        calls["exact"]()
        return dict.fromkeys(calls, 2.0) | {"exact": 1.0}

    monkeypatch.setattr(measure, "interleaved", interleaved)


def test_each_layer_gets_its_own_choice_and_the_patch_follows_it(tmp_path):
    model, calls = Net(), (("b", cancelling()), ("a", normal()))
    profile = quick(model, lambda: model(*calls))
    assert list(profile.layers.items()) == [("model.b", None), ("model.a", INT8)]
    assert list(profile.errors["model.a"]) == list(map(str, PRECISIONS))
    rows = [line for line in str(profile).splitlines() if line.startswith("| model")]
    assert "over the budget" in rows[0] and "int8/int8/fp32" in rows[1]

    profile.save(tmp_path / "profile.json")
    for given in (profile, tmp_path / "profile.json"):
        with patch_diffusers(model, profile=given, always=True):
            b, a = model(*calls)
        assert torch.equal(b, F.scaled_dot_product_attention(*calls[0][1]))
        assert torch.equal(a, sageattn(*calls[1][1]))


def test_the_linear_softmax_is_chosen_where_it_is_fastest_and_within_the_budget(monkeypatch):
    times = {str(LINEAR): 0.85, str(INT8): 1.0}
    monkeypatch.setattr(measure, "interleaved", lambda calls, _: dict.fromkeys(calls, 2.0) | times)
    monkeypatch.setattr("sageattn256.tuning.layer.MeasuredLayer.times_count", True)
    model, qkv = Attention(), normal(64, 400)
    profile = quick(model, lambda: model(*qkv), 0.06)
    assert profile.layers == {"model": LINEAR}
    with patch_diffusers(model, profile=profile, always=True):
        assert torch.equal(model(*qkv), sageattn(*qkv, softmax="linear"))
    errors = profile.errors["model"]
    assert errors[str(INT8)] < errors[str(LINEAR)]
    between = (errors[str(INT8)] + errors[str(LINEAR)]) / 2
    assert quick(model, lambda: model(*qkv), between / BUDGET_SHARE).layers == {"model": INT8}


def test_without_always_a_cpu_keeps_everything_exact_and_says_what_to_do():
    model = Net()
    profile = quick(model, lambda: model(("a", normal())), always=False)
    assert profile.layers == {"model.a": None}
    assert "exact is as fast" in str(profile) and "always=True" in str(profile)


@pytest.mark.parametrize("bad_step", [0, 10, 20])
def test_trouble_at_an_early_middle_or_late_step_is_found(bad_step):
    model = Net()
    steps = [cancelling() if step == bad_step else normal() for step in range(21)]
    profile = quick(model, lambda: [model(("a", qkv)) for qkv in steps], samples=3)
    assert profile.layers == {"model.a": None}


def test_each_kind_of_call_in_a_layer_is_measured():
    model, text, image = Net(), normal(keys=7), cancelling()
    profile = quick(model, lambda: model(("a", text), ("a", image), *4 * [("a", text)]), samples=3)
    assert profile.layers == {"model.a": None}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.4},
        {"attn_mask": torch.arange(40)[:, None] % 7 > torch.arange(24) % 5},
        {"attn_mask": torch.arange(4 * 24.0).sin().view(4, 1, 24) * 3},
    ],
    ids=["plain", "causal", "scale", "dense mask", "bias by head"],
)
def test_the_error_is_that_of_the_checked_rows_against_float64(options, monkeypatch):
    monkeypatch.setattr(measure, "CHECKED_ROWS", 25)
    model, q, (k, v) = Attention(), torch.randn(2, 4, 40, 32), torch.randn(2, 2, 2, 24, 32)
    profile = quick(model, lambda: model(q, k, v, enable_gqa=True, **options))
    ours = {name.replace("scale", "sm_scale"): value for name, value in options.items()}
    rows = measure._sample(40, 25, q.device)
    out, expected = sageattn(q, k, v, **ours), exact_attention(q, k, v, **ours)
    error = relative_error(out[:, :, rows], expected[:, :, rows])
    assert profile.errors["model"][str(INT8)] == pytest.approx(error)


def test_three_dimensions_autocast_and_gradients_are_measured():
    model, qkv = Attention(), [x[0].requires_grad_() for x in normal()]
    with torch.autocast("cpu"):
        profile = quick(model, lambda: model(*qkv), capture=True)
    assert profile.layers == {"model": INT8}
    assert profile.worst.q.shape == (1, 2, 16, 32) and profile.worst.q.dtype == torch.bfloat16


def test_layers_that_cannot_be_quantized_say_why(tmp_path):
    model, broken = Net(), [x * torch.nan for x in normal()]
    profile = quick(model, lambda: model(("a", normal(head_dim=512)), ("b", broken)))
    assert profile.layers == {"model.a": None, "model.b": None}
    assert "head_dim" in str(profile) and "inf" in str(profile)
    profile.save_picture(tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_a_kernel_that_fails_its_self_check_drops_out_unless_it_is_the_default(monkeypatch, caplog):
    model, quantized, broken = Attention(), measure.Measurer._quantized, [PRECISIONS[-1]]

    def checked(self, call, precision):
        if precision in broken and call.key.size(2) == 7:  # a check is for one kind of call
            raise SelfCheckError(f"{precision} failed in tuning")
        return quantized(self, call, precision)

    monkeypatch.setattr(measure.Measurer, "_quantized", checked)
    profile = quick(model, lambda: (model(*normal()), model(*normal(keys=7))))
    assert list(profile.errors["model"]) == list(map(str, PRECISIONS[:-1]))
    assert profile.layers == {"model": INT8} and f"{broken[0]} failed in tuning" in caplog.text
    broken.append(INT8)
    with pytest.raises(SelfCheckError, match=f"{INT8} failed"):
        quick(model, lambda: model(*normal(keys=7)))


def test_nested_tensors_stay_exact():
    rows = [torch.randn(tokens, 2, 16) for tokens in (5, 7)]
    model, x = Attention(), torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    assert "nested" in str(quick(model, lambda: model(x, x, x)))


def test_a_layer_that_the_second_run_skips_stays_exact():
    model, runs = Net(), iter(["ab", "a"])
    profile = quick(model, lambda: model(*((name, normal()) for name in next(runs))))
    assert profile.layers == {"model.a": INT8, "model.b": None}


def test_the_generation_is_exact_even_when_patched_or_compiled():
    model, qkv, outputs = Net(), normal(), []
    compiled = torch.compile(model, backend="eager")
    with patch_diffusers(model, always=True) as patch:
        profile = quick(compiled, lambda: outputs.extend(compiled(("a", qkv))))
        assert patch.stats.quantized == 0
        model(("a", qkv))
        assert patch.stats.quantized == 1
    assert profile.layers == {"model.a": INT8}
    assert [torch.equal(x, F.scaled_dot_product_attention(*qkv)) for x in outputs] == [True, True]


def test_each_precision_computes_a_measured_call_once(monkeypatch):
    model, ran, quantized = Attention(), [], measure.Measurer._quantized
    monkeypatch.setattr(
        measure.Measurer, "_quantized", lambda *args: ran.append(args[2]) or quantized(*args)
    )
    quick(model, lambda: model(*normal()))
    assert ran == list(PRECISIONS)


def test_the_global_random_state_is_left_alone():
    model, qkv, state = Attention(), normal(), torch.get_rng_state()
    quick(model, lambda: model(*qkv))
    assert torch.equal(torch.get_rng_state(), state)


def test_no_activation_outlives_its_call_and_float64_sees_one_head(monkeypatch):
    model, shapes, alive = Attention(), set(), []

    def spy(q, k, v, **options):
        shapes.add((q.shape[1:3], k.size(1)))
        return exact_attention(q, k, v, **options)

    def run():
        for _ in range(2):
            qkv = normal(queries=measure.CHECKED_ROWS + 9)
            references = [weakref.ref(x) for x in qkv]
            model(*qkv)
            del qkv
            alive.extend(reference() is not None for reference in references)

    monkeypatch.setattr(measure, "exact_attention", spy)
    quick(model, run, capture=True)
    assert alive == 12 * [False]
    assert shapes == {((1, measure.CHECKED_ROWS), 1)}


def test_pixels_in_the_batch_are_sampled_like_rows(monkeypatch):
    monkeypatch.setattr(measure, "ROWS_IN_BATCH", 40)
    model, compared = Attention(), set()
    q, k, v = torch.randn(3, 50, 2, 8, 32)
    mask = torch.randn(50, 1, 1, 8)

    def spy(out, expected):
        compared.add(out.shape)
        return relative_error(out, expected)

    monkeypatch.setattr(measure, "relative_error", spy)
    profile = quick(model, lambda: model(q, k, v, mask))
    assert compared == {(5, 2, 8, 32)}
    entries = measure._sample(50, 5, q.device)
    out, expected = (f(q, k, v, attn_mask=mask)[entries] for f in (sageattn, exact_attention))
    assert profile.errors["model"][str(INT8)] == pytest.approx(relative_error(out, expected))


def test_the_capture_replays_the_worst_call(tmp_path):
    model, calls = Net(*"abc"), (("a", normal()), ("b", cancelling()), ("c", normal()))
    assert quick(model, lambda: model(*calls[:1])).worst is None
    profile = quick(model, lambda: model(*calls), capture=True)
    profile.worst.save(tmp_path / "worst.safetensors")
    worst = capture.load(tmp_path / "worst.safetensors")
    qkv = worst.q, worst.k, worst.v
    assert worst.layer == "model.b"
    error = relative_error(sageattn(*qkv), exact_attention(*qkv))
    assert error == pytest.approx(profile.errors["model.b"][str(INT8)])


def test_each_denoisers_longest_forward_is_recorded():
    pipe = SimpleNamespace(transformer=Net(), transformer_2=Net(), controlnet=Net())
    a, b = ("a", normal()), ("b", normal(head_dim=64))

    def run():
        return pipe.transformer(a), pipe.transformer(b, a), pipe.transformer_2(a)

    assert {name: part.calls for name, part in quick(pipe, run).denoisers.items()} == {
        "transformer": (LayerCall("transformer.b", 2, 64), LayerCall("transformer.a", 2, 32)),
        "transformer_2": (LayerCall("transformer_2.a", 2, 32),),
    }


def test_names_stay_text_in_the_picture(tmp_path):
    name = r"$\nope{$<b>"
    model = Net(name)
    quick(model, lambda: model((name, normal()))).save_picture(tmp_path / "errors.svg")
    assert "<b>" not in (tmp_path / "errors.svg").read_text()


def test_progress_is_shown(capsys):
    model = Attention()
    quick(model, lambda: [model(*normal()) for _ in range(4)], samples=3, progress=True)
    shown = capsys.readouterr().err
    assert "counting: 4 calls" in shown and "3/3" in shown


@pytest.mark.parametrize("failing_run", [1, 2])
def test_an_interrupt_leaves_the_model_as_it_was(failing_run):
    model, runs = Net(), iter([1, 2])

    def run():
        if next(runs) == failing_run:
            raise KeyboardInterrupt
        model(("a", normal()))

    with pytest.raises(KeyboardInterrupt):
        quick(model, run)
    assert not any("forward" in vars(m) or m._forward_hooks for m in model.modules())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_error": 2}, ValueError, "0.02 for 2%; got 2"),
        ({"max_error": float("nan")}, ValueError, "got nan"),
        ({"max_error": "2%"}, ValueError, "got '2%'"),
        ({"samples": 2}, ValueError, "got 2"),
        ({"backend": "cuda"}, ValueError, "got 'cuda'"),
        ({"capture": "worst.safetensors"}, TypeError, "True or False"),
        ({"run": ["image"]}, TypeError, "lambda"),
        ({"run": lambda: None}, ValueError, "made no call"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        quick(Net(), **{"run": pytest.fail} | options)


def test_a_backend_that_the_device_lacks_fails_at_the_first_call():
    model = Attention()
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        quick(model, lambda: (model(*normal()), pytest.fail("went on")), backend="hopper")


@pytest.mark.parametrize("family", ["AuraFlow", "Ideogram 4", "Wan 14B", "SD 1.5"])
def test_a_diffusers_model_takes_its_saved_profile(family, tmp_path):
    model, inputs = tiny(family)
    quick(model, lambda: step(model, inputs), 0.05).save(tmp_path / "profile.json")
    profile = Profile.load(tmp_path / "profile.json")
    assert len(profile.denoisers["model"].calls) == CALLS[family]
    with patch_diffusers(model, profile=profile, always=True) as patch:
        step(model, inputs)
    assert (patch.stats.quantized, patch.stats.exact) == (CALLS[family], {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tiny_auraflow_with_real_timing(device, monkeypatch):
    monkeypatch.undo()
    model, inputs = tiny("AuraFlow", side=16 if device == "cuda" else 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = step(model, inputs)
        profile = quick(model, lambda: step(model, inputs), 0.05, capture=True)
        with patch_diffusers(model, profile=profile, always=True) as patch:
            out = step(model, inputs)
    print(profile)
    backend, _ = backends.select(expected.device)
    offered = set(map(str, backends.precisions(backend, expected.device)))
    for errors in profile.errors.values():
        assert set(errors) == offered
        assert min(errors.values()) > 0 and max(errors.values()) < 0.1
    assert patch.stats.quantized == CALLS["AuraFlow"]
    assert relative_error(out, expected) < 0.05
    assert profile.worst.q.device.type == "cpu"
