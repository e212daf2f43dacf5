"""What a caller wants for a call. A request holds only constants, which a graph can keep."""

from collections.abc import Callable
from typing import NamedTuple

from ..core.recipe import Precision
from ..utils.tracing import replaced
from .stats import Stats

Span = tuple[int | None, int | None]  # a slice's ends; a slice itself cannot be hashed
NO_TOKENS: Span = (0, 0)


class Options(NamedTuple):
    """The arguments of `sageattn` that choose a kernel."""

    backend: str | None = None
    qk_dtype: str | None = None
    pv_dtype: str | None = None
    pv_accum_dtype: str | None = None
    softmax: str | None = None  # "linear" is a wish: a call that cannot have it gets the exact one


def options_for(precision: Precision, backend: str | None) -> Options:
    return Options(backend, **precision.options())


class Request(NamedTuple):
    options: Options = Options()
    keep_exact: str | None = None  # the caller's reason not to quantize
    always: bool = False  # quantize also where that is slower
    strict: bool = False  # raise where the call cannot be quantized
    tuned: bool = False  # a profile chose the options
    train: bool = False  # gradients may be asked for, so the backward pass counts too
    return_lse: bool = False
    density: float | None = None  # below 1
    dense_tokens: Span = NO_TOKENS
    max_error: float | None = None  # never beside a density
    unknown_layout: bool = False  # the tokens may hold a prompt's, and the host cannot say which
    split_whole: bool = False  # ranks share the joint sequence, and not text and image one by one

    def selects(self) -> bool:
        """Whether it asks for sparse attention, by a density or a budget."""
        return self.density is not None or self.max_error is not None


def as_dense(request: Request) -> Request:
    return replaced(request, density=None, max_error=None)


def count_dense(request: Request, keys: int) -> int:
    """How many of these keys are dense tokens. A `range` would not take symbolic sizes."""
    start, stop = request.dense_tokens
    return max(_position(keys if stop is None else stop, keys) - _position(start or 0, keys), 0)


def _position(end: int, tokens: int) -> int:
    return max(tokens + end, 0) if end < 0 else min(end, tokens)


def with_softmax(request: Request, softmax: str | None) -> Request:
    return replaced(request, options=replaced(request.options, softmax=softmax))


class Caller(NamedTuple):
    """Who makes a call, and what it asks for."""

    request: Request = Request()
    layer: str = ""
    stats: Stats | str | None = None  # what counts the call; in a graph, its token
    # Asked just before an eager call runs quantized: whether its result may be written over Q.
    gives_up_query: Callable[[], bool] | None = None
