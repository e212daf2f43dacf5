"""Times a new kind of call both ways, at a bounded cost."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import cache as disk
from ..utils.environment import is_on
from ..utils.steady_timing import steady_ms
from ..utils.timing import mean_ms
from ..utils.torch_private import torch_attention
from ..utils.tracing import is_recorded
from . import run, samples, sdpa, store
from .decision import Timing
from .request import Request
from .workload import Target, Workload, workload_of

logger = logging.getLogger("sageattn256")

SETTING = "SAGEATTN256_MEASURE"
# Our launches alone take the host about this long, so a quicker baseline wins without a compile.
QUICKEST_MS = 0.035
RETRY_SECONDS = 10.0  # after a timing that failed; each further failure doubles the pause

_lock = threading.RLock()  # two timings at once would spoil each other
retries: dict[str, tuple[float, float]] = {}  # by the store's key: when, and after what pause


class Baseline(NamedTuple):
    """What runs a call that is left to the host: `attend(q, k, v, mask, is_causal)`, on 4-D HND
    tensors. It is called here only to be timed. Its name must be the same in every process."""

    name: str
    attend: Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], Any]
    host: str = "torch"

    @classmethod
    def like_torch(cls, function: Callable[..., Tensor]) -> "Baseline":
        """From a function with the signature of torch's."""

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
            grouped = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
            return function(q, k, v, attn_mask=mask, is_causal=causal, **grouped)

        named = function if hasattr(function, "__qualname__") else type(function)
        return cls(f"{named.__module__}.{named.__qualname__}", attend)


TORCH = Baseline.like_torch(torch_attention)


def find_timing(
    work: Workload,
    request: Request,
    target: Target,
    baseline: Baseline,
    tensors: sdpa.Tensors | None,
) -> Timing | None:
    """The stored timing of such a call, else a new one on tensors like these, if that can be had.

    Without a store to keep it in nothing is timed, since each run might then route differently.
    """
    key = store.key(work, request, target, baseline.name)
    with _lock:
        stored = store.read(key, work)
        due, pause = retries.get(key, (0.0, RETRY_SECONDS / 2))
        if stored or tensors is None or time.monotonic() < due or not _may_time(work.device):
            return stored
        try:
            sample = samples.gaussian_like(work, sdpa.as_4d(*tensors))
            attempt = partial(_time, sample, work.causal, request, baseline)
            if (timing := attempt() or attempt()) is not None:
                store.write_if_first(key, workload_of(sample, work.causal), timing)
        except run.KERNEL_FAILURES:
            raise
        except RuntimeError as error:  # such as a lack of memory, which the real call may not meet
            logger.info("sageattn256 could not time a call: %s", str(error))
        if (stored := store.read(key, work)) is None:
            retries[key] = time.monotonic() + 2 * pause, 2 * pause
            logger.info("sageattn256 has no steady timing yet, and goes by its table: %s", work)
        return stored


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def status() -> str:
    """How calls are routed in this process, in a few words."""
    reason = _why_never_timed()
    how = "by measurement" if reason is None else f"by stored timings and tables ({reason})"
    return f"{how}; {len(store.files())} timings stored"


def _why_never_timed() -> str | None:
    return disk.why_unwritable() if is_on(SETTING) else f"{SETTING} is 0"


def _may_time(device: torch.device) -> bool:
    # A FLOP counter or a tracer would record the timed calls too.
    return _why_never_timed() is None and not is_recorded() and not is_capturing(device)


def _time(
    tensors: sdpa.Tensors, causal: bool, request: Request, baseline: Baseline
) -> Timing | None:
    def ours(density: float | None) -> run.Attend:
        plain = request._replace(density=density, return_lse=False)
        return lambda x: run.quantized(x, causal, None, plain)

    ways: dict[str, run.Attend] = {"quantized_ms": ours(None)}
    ways["baseline_ms"] = lambda x: baseline.attend(*x, causal)
    if request.density is not None:
        ways["sparse_ms"] = ours(request.density)
    if request.train:
        ways = {name: partial(run.forward_and_backward, way) for name, way in ways.items()}
    calls = {name: partial(way, tensors) for name, way in ways.items()}
    theirs, device = calls["baseline_ms"], tensors[0].device

    theirs()
    if mean_ms(theirs, 1, device) < 1:
        # Whatever disturbs a run slows it, so a quick one can be believed even on a busy GPU.
        least_ms = min(mean_ms(theirs, 8, device) for _ in range(3))
        if least_ms < QUICKEST_MS:
            return Timing(least_ms)
    times = steady_ms(calls, device)
    return None if times is None else Timing(**times)
