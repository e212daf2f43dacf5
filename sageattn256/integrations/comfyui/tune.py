"""`tune_comfyui`: tuning during the user's own sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...core.recipe import check_options
from ...profile import Denoiser, LayerCall
from ...router.steps import Step
from ...tuning.call import Sdpa
from ...tuning.measure import Measurer, spread
from ...tuning.result import TunedProfile, conclude
from ...tuning.settings import DEFAULT_MAX_ERROR, DEFAULT_SAMPLES, check_settings
from ...utils.one_off import one_off
from .call import HOST, HostCall
from .forward import Forward
from .hooks import TAKEN, attach
from .layers import DENOISER
from .profiles import identify


def tune_comfyui(
    model: Any,
    on_tuned: Callable[[TunedProfile], object],
    on_failure: Callable[[str], object],
    max_error: float = DEFAULT_MAX_ERROR,
    *,
    always: bool = False,
    sparse: bool = False,
    backend: str | None = None,
    samples: int = DEFAULT_SAMPLES,
) -> Any:
    """A clone of `model`, a ComfyUI ModelPatcher, that samples exactly and measures every layer.

    After each sampling, `on_tuned` is given the profile, or `on_failure` why there is none.
    The other arguments are `tune`'s.
    """
    check_settings(max_error, samples, always=always, sparse=sparse)
    check_options(backend=backend)
    tuned = identify(model.get_model_object(DENOISER))

    def done(measurer: Measurer, calls: tuple[LayerCall, ...]) -> None:
        denoiser = Denoiser(tuned.class_name, tuned.config, calls)
        on_tuned(conclude(measurer, {DENOISER: denoiser}, max_error, always))

    new_measurer = partial(Measurer, backend, capture=False, sparse=sparse)
    return attach(model, _Tuner(new_measurer, samples, done, on_failure))


class _Tuner:
    def __init__(
        self,
        new_measurer: Callable[[], Measurer],
        samples: int,
        on_measured: Callable[[Measurer, tuple[LayerCall, ...]], object],
        on_failure: Callable[[str], object],
    ) -> None:
        self._new_measurer, self._samples = new_measurer, samples
        self._on_measured, self._on_failure = on_measured, on_failure
        self.start()

    def start(self) -> None:
        self._measurer = self._new_measurer()
        self._calls: dict[LayerCall, None] = {}  # in the order of their first arrival
        self._measured: set[object] = set()

    def attend(self, call: HostCall, forward: Forward | None) -> Tensor:
        if call.why_leave:
            return call.leave()
        if forward is not None and forward.position is not None:
            with one_off():
                self._observe(call, forward)
        return call.exact()

    def _observe(self, call: HostCall, forward: Forward) -> None:
        sdpa = Sdpa(call.q, call.k, call.v, call.mask, 0.0, False, call.scale, call.enable_gqa)
        self._calls[LayerCall(forward.layer, call.q.size(-3), call.q.size(-1))] = None
        # A step cache may skip a chosen step, so a layer's first call from then on is measured.
        step = forward.step or Step(0, 1)
        due = max(chosen for chosen in spread(step.total, self._samples) if chosen <= step.number)
        sample = forward.layer, sdpa.kind, due, tuple(forward.options.get("cond_or_uncond", ()))
        if sample in self._measured:
            self._measurer.count(forward.layer, sdpa, step)
        else:
            self._measured.add(sample)
            self._measurer.measure(forward.layer, sdpa, step, forward.text, call.rehearse_exact)

    def miss(self, layer: str, reason: str) -> None:
        pass

    def end_forward(self, forward: Forward) -> None:
        pass

    def finish(self, failure: str | None) -> None:
        if failure is None and self._calls:
            self._on_measured(self._measurer, tuple(self._calls))
        else:
            self._on_failure(
                failure or f"Nothing to measure: every call must be left to {HOST}, or was {TAKEN}."
            )
