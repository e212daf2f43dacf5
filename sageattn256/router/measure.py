"""Times a new kind of call both ways, at a bounded cost."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import SelfCheckError, UnsupportedError
from ..utils.environment import is_on
from ..utils.timing import interleaved, mean_ms
from ..utils.torch_private import torch_attention
from ..utils.tracing import is_recorded
from . import sdpa, store
from .call import Call, Options, Request, Target, describe
from .decision import Timing, why_dense
from .run import Attend, forward_and_backward, quantized

logger = logging.getLogger("sageattn256")

SETTING = "SAGEATTN256_MEASURE"
# Our launches alone take the host about this long, so a quicker rival wins without a compile.
QUICKEST_MS = 0.035
RUN_MS = 3.0  # of calls back to back
BUDGET_MS = 30.0  # for the rival's runs
MOST_ROUNDS = 7
# A larger call is timed on some of its heads. They keep every multiprocessor busy for many waves,
# since a mostly idle last wave would favour whichever kernel splits its keys.
MOST_OPERATIONS = 2 * 10**12
QUERIES_A_PROCESSOR = 2048

_lock = threading.RLock()  # two timings at once would spoil each other


class Rival(NamedTuple):
    """What runs a call that is left: `attend(q, k, v, mask, is_causal)` on 4-D HND tensors.

    It is called here only to be timed. Its name must be the same in every process.
    """

    name: str
    attend: Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], Any]

    @classmethod
    def like_torch(cls, function: Callable[..., Tensor]) -> "Rival":
        """From a function with the signature of torch's."""

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
            grouped = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
            return function(q, k, v, attn_mask=mask, is_causal=causal, **grouped)

        named = function if hasattr(function, "__qualname__") else type(function)
        return cls(f"{named.__module__}.{named.__qualname__}", attend)


TORCH = Rival.like_torch(torch_attention)


def find_timing(
    call: Call,
    request: Request,
    target: Target,
    options: Options,
    rival: Rival,
    tensors: Callable[[], sdpa.Tensors] | None,
) -> Timing | None:
    """The stored timing of such a call, else a new one on these 4-D tensors if that can be had."""
    if why_dense(call, request, target):
        request = request._replace(density=None)
    key = store.key(call, request, target, rival.name)
    with _lock:
        timing = store.read(key, call)
        if timing is not None or tensors is None or not _may_time(call.device):
            return timing
        start = time.perf_counter()
        try:
            sample = _sample(call, tensors())
            timing = _time(sample, call.causal, request._replace(return_lse=False), options, rival)
        except SelfCheckError:
            raise
        except (RuntimeError, UnsupportedError) as error:
            # Such as a lack of memory. If the real call fails too, that call will say so.
            logger.info("sageattn256 could not time a call, and goes by its table: %s", str(error))
            return None
        logger.debug("timed %s in %.3f s: %s", call, time.perf_counter() - start, timing)
        if store.read(key, call) is None:  # another process, such as another rank, may be first
            store.write(key, describe(sample, call.causal, True, None), timing)
        return store.read(key, call)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def made_up(call: Call) -> sdpa.Tensors:
    """Gaussian tensors for a call that is being traced, as HND views of NHD memory."""
    generator = torch.Generator(call.device).manual_seed(0)  # the user's own is not disturbed
    batch, kv_heads = _sample_size(call)

    def normal(heads: int, tokens: int) -> Tensor:
        size = batch, tokens, heads, call.head_dim
        values = torch.randn(size, generator=generator, dtype=call.dtype, device=call.device)
        return values.transpose(1, 2)

    mask = None
    if call.mask is not None:
        mask = torch.ones(1, 1, 1, call.keys, dtype=call.mask.dtype, device=call.device)
    q = normal(kv_heads * call.heads // call.kv_heads, call.queries)
    return q, normal(kv_heads, call.keys), normal(kv_heads, call.keys), mask


def status() -> str:
    """How calls are routed in this process, in a few words."""
    how = "by measurement" if is_on(SETTING) else f"by stored timings and tables ({SETTING} is 0)"
    return f"{how}; {len(store.files())} timings stored"


def _may_time(device: torch.device) -> bool:
    # A FLOP counter or a tracer would record the timed calls too.
    return is_on(SETTING) and not is_recorded() and not is_capturing(device)


def _sample_size(call: Call) -> tuple[int, int]:
    """The batch entries and KV heads to time."""
    processors = 1
    if call.device.type == "cuda":
        processors = torch.cuda.get_device_properties(call.device).multi_processor_count
    share = max(
        MOST_OPERATIONS / call.operations(),
        QUERIES_A_PROCESSOR * processors / (call.batch * call.heads * call.queries),
    )
    planes = math.ceil(share * call.batch * call.kv_heads)
    return min(math.ceil(planes / call.kv_heads), call.batch), min(planes, call.kv_heads)


def _sample(call: Call, tensors: sdpa.Tensors) -> sdpa.Tensors:
    q, k, v, mask = tensors
    batch, kv_heads = _sample_size(call)
    heads = kv_heads * call.heads // call.kv_heads
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)][:batch, :heads]
    return q[:batch, :heads], k[:batch, :kv_heads], v[:batch, :kv_heads], mask


def _time(
    tensors: sdpa.Tensors, causal: bool, request: Request, options: Options, rival: Rival
) -> Timing:
    def ours(density: float | None) -> Attend:
        return lambda x: quantized(x, causal, None, request._replace(density=density), options)

    ways: dict[str, Attend] = {"rival": lambda x: rival.attend(*x, causal), "dense": ours(None)}
    if request.density is not None:
        ways["sparse"] = ours(request.density)
    if request.train:
        ways = {name: partial(forward_and_backward, way) for name, way in ways.items()}
    calls = {name: partial(way, tensors) for name, way in ways.items()}
    device = tensors[0].device

    calls["rival"]()
    rival_ms = mean_ms(calls["rival"], 1, device)
    if rival_ms < 1:  # one call says little, and what disturbs a run only ever slows it
        rival_ms = min(mean_ms(calls["rival"], 8, device) for _ in range(3))
    if rival_ms < QUICKEST_MS:
        return Timing(rival_ms, None)
    rounds = max(1, min(MOST_ROUNDS, int(BUDGET_MS / rival_ms)))
    times = interleaved(calls, device, rounds, RUN_MS)
    return Timing(times["rival"], times["dense"], times.get("sparse"))
