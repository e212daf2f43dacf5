"""Each precision's error and time, measured while a generation runs."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..capture import Capture
from ..core.accuracy import exact_attention, relative_error
from ..core.recipe import Precision
from ..errors import KernelError, SelfCheckError, UnsupportedError
from ..profile import EXACT
from ..router import TORCH, Caller, Request, attend, sdpa
from ..router.decision import why_dense
from ..router.request import NO_TOKENS, options_for
from ..router.run import report_failure
from ..router.steps import Step, Steps
from ..router.workload import Target, workload_of
from ..utils.timing import interleaved
from .call import CallShape, Sdpa
from .layer import DENSITIES, Choice, MeasuredLayer, Sparse

# float64 is too slow for a video's whole score matrix, so this many query rows stand for it.
CHECKED_ROWS = 512
# Some video models put frames or pixels in the batch, so it is sampled too: this many rows a head.
ROWS_IN_BATCH = 2048
# Densities are judged as the hosts use them by default: not in the first steps.
_STEPS = Steps()


def spread(count: int, samples: int) -> set[int]:
    """Up to `samples` evenly spaced indices below `count`, with the first and the last."""
    return {round(i * (count - 1) / (samples - 1)) for i in range(samples)}


class Measurer:
    """Measures attention calls and keeps only numbers.

    The host computes every call exactly, so that no layer sees another layer's error.
    """

    def __init__(self, backend: str | None, capture: bool, sparse: bool) -> None:
        self.layers: defaultdict[str, MeasuredLayer] = defaultdict(MeasuredLayer)
        self.devices: set[torch.device] = set()
        self.worst: Capture | None = None
        self._backend = backend
        self._densities = DENSITIES if sparse else ()
        self._times: defaultdict[CallShape, dict[str, float]] = defaultdict(dict)
        self._worst_error = -1.0 if capture else math.inf

    def count(self, name: str, call: Sdpa, step: Step) -> None:
        """Notes the time of a call that is not measured, by an earlier one of its kind."""
        layer = self.layers[name]
        if layer.errors and self._times[call.kind]:
            layer.add(layer.backend, {}, self._times_at(call, step), calls=1)

    @torch.no_grad()
    def measure(
        self, name: str, call: Sdpa, step: Step, text: slice | None, exact: Callable[[], object]
    ) -> None:
        """Take one call's errors and times. The tokens in `text` stay dense under a density.

        `exact` runs the call as the host would in an exact layer, and is only timed.
        """
        layer, device = self.layers[name], call.query.device
        self.devices.add(device)
        backend, default = backends.select(device, self._backend)
        precisions = [default, *(p for p in backends.precisions(backend, device) if p != default)]
        runs: dict[Choice, Callable[[], Tensor]] = {}
        outputs: dict[Choice, Tensor] = {}

        def enter(choice: Choice, run: Callable[[], Tensor]) -> None:
            try:
                outputs[choice], runs[choice] = _checked_part(run()), run
            except (SelfCheckError, KernelError) as error:
                if choice == default:
                    raise
                report_failure(error)
                layer.broken.add(choice)

        try:
            for precision in precisions:
                enter(precision, functools.partial(self._quantized, call, precision))
        except UnsupportedError as error:
            layer.unsupported = error.reason
            return
        tokens = NO_TOKENS if text is None else (text.start, text.stop)
        for choice in self._sparse_choices(call):
            outputs[choice] = outputs[default]  # in a dense step, or a call that takes no density
            wish: dict[str, Any] = {"density": choice.density, "dense_tokens": tokens}
            if not _STEPS.is_dense(*step) and _takes(call, backend, Request(**wish)):
                with suppress(UnsupportedError):
                    enter(choice, functools.partial(self._quantized, call, default, **wish))
                    layer.can_be_sparse = True

        expected = _exact(_as_capture(call))
        errors = {choice: _error(out, expected) for choice, out in outputs.items()}
        self._time(call, {str(choice): run for choice, run in runs.items()} | {EXACT: exact})
        layer.add(backend, errors, self._times_at(call, step), calls=1)
        if errors[default] > self._worst_error:
            self._worst_error, self.worst = errors[default], None  # never two in memory
            self.worst = _as_capture(call, name).copy("cpu")

    def _time(self, call: Sdpa, runs: Mapping[str, Callable[[], object]]) -> None:
        """Layers of one kind share a timing, so that noise cannot give them different winners."""
        if runs.keys() - self._times[call.kind].keys():
            self._times[call.kind] = interleaved(runs, call.query.device)

    def _times_at(self, call: Sdpa, step: Step) -> dict[str, float]:
        """A sparse choice takes its precision's time wherever it runs dense."""
        times = dict(self._times[call.kind])
        for choice in self._sparse_choices(call):
            if _STEPS.is_dense(*step) or str(choice) not in times:
                times[str(choice)] = times[str(choice.precision)]
        return times

    def _sparse_choices(self, call: Sdpa) -> list[Sparse]:
        _, default = backends.select(call.query.device, self._backend)
        return [Sparse(default, density) for density in self._densities]

    def _quantized(self, call: Sdpa, precision: Precision, **wish: Any) -> Tensor:
        """By the patch's own path, so that what is measured is what will run."""
        options = options_for(precision, self._backend)
        return attend(Caller(Request(options, always=True, strict=True, **wish)), TORCH, *call)


def _takes(call: Sdpa, backend: str, request: Request) -> bool:
    """Whether the router would give this call the request's density, and not run it dense."""
    x = _as_capture(call)
    work = workload_of((x.q, x.k, x.v, x.attn_mask), x.is_causal)
    return why_dense(work, request, Target(backend)) is None


def _error(out: Tensor, expected: Tensor) -> float:
    error = relative_error(out, expected)
    return error if math.isfinite(error) else math.inf


def _sample(size: int, most: int, device: torch.device) -> Tensor:
    """Random indices, since evenly spaced ones could keep to one column of an image."""
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randperm(size, generator=generator, device="cpu")[:most].to(device)


def _checked(x: Tensor) -> tuple[Tensor, Tensor]:
    """The batch entries and the rows of a 4-D query or output on which the error is taken."""
    rows = _sample(x.size(2), CHECKED_ROWS, x.device)
    return _sample(x.size(0), ROWS_IN_BATCH // len(rows), x.device), rows


def _checked_part(out: Tensor) -> Tensor:
    out = out.reshape(sdpa.shape_4d(out.shape))
    entries, rows = _checked(out)
    return out[:, :, rows][entries]


def _as_capture(call: Sdpa, layer: str = "") -> Capture:
    q, k, v, mask = sdpa.as_4d(*sdpa.autocast(call.query, call.key, call.value, call.attn_mask))
    scale = None if call.scale is None else float(call.scale)
    return Capture(q, k, v, mask, bool(call.is_causal), scale, layer)


def _exact(call: Capture) -> Tensor:
    """The float64 result, a head at a time: all of a video's K and V would take gigabytes."""
    entries, rows = _checked(call.q)
    _, kv_heads, keys, _ = call.k.shape
    groups = torch.arange(call.q.size(1), device=rows.device).chunk(kv_heads)
    outputs = []
    for kv_head, heads in enumerate(groups):
        chosen = entries[:, None, None], heads[:, None], rows
        if (mask := call.attn_mask) is not None:
            mask = mask.expand(*call.q.shape[:3], keys)[chosen]
        k, v = (x[:, kv_head, None][entries] for x in (call.k, call.v))
        out = exact_attention(
            call.q[chosen],
            k,
            v,
            is_causal=call.is_causal,
            sm_scale=call.sm_scale,
            attn_mask=mask,
            positions=rows,
        )
        outputs.append(out)
    return torch.cat(outputs, 1)
