"""`tune`: survey a generation, measure it, and choose a precision for each layer."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tqdm.auto import tqdm

from ...core.recipe import check_options
from ...profile import Denoiser
from ...router.steps import Step
from ...tuning.call import Sdpa
from ...tuning.layer import MeasuredLayer
from ...tuning.measure import Measurer, spread
from ...tuning.result import TunedProfile, conclude
from ...tuning.settings import DEFAULT_MAX_ERROR, DEFAULT_SAMPLES, check_settings
from .hooks import intercept
from .models import denoisers
from .survey import LayerAndShape, survey
from .text import text_finder


def tune(
    pipe: Any,
    run: Callable[[], object],
    max_error: float = DEFAULT_MAX_ERROR,
    *,
    always: bool = False,
    sparse: bool = False,
    backend: str | None = None,
    samples: int = DEFAULT_SAMPLES,
    capture: bool = False,
    progress: bool = True,
) -> TunedProfile:
    """Find the fastest precision within `max_error` for each attention layer of `pipe`.

    Args:
        pipe: a diffusers pipeline, or a bare module.
        run: generates something with `pipe`, and takes no arguments. It is called twice: to learn
            how long a generation is, and to measure it. Both runs use exact attention.
        max_error: the budget for a layer's relative L2 error; 0.03 is 3%.
        always: prefer a precision within the budget even where exact attention is faster.
        sparse: also try densities, in the steps after the first fifth.
        backend: as in `sageattn`.
        samples: how many of each layer's calls to measure, spread from its first to its last.
        capture: keep, as the result's `worst`, the call that the default precision serves worst.
        progress: show progress bars.
    """
    if not callable(run):
        raise TypeError(f"run must be a function, as in lambda: pipe(prompt); got {run!r:.60}")
    check_settings(
        max_error, samples, always=always, sparse=sparse, capture=capture, progress=progress
    )
    check_options(backend=backend)
    models = denoisers(pipe)

    # A compiled graph would swallow the calls that are to be measured.
    with torch.compiler.set_stance("force_eager"):
        with tqdm(desc="Run 1 of 2: counting", unit=" calls", disable=not progress) as bar:
            found = survey(pipe, run, backend, bar.update)
        if not found.counts:
            raise ValueError(
                f"run() made no call to torch's scaled_dot_product_attention in {list(models)}."
                " It must generate with the same pipe, on diffusers' native attention backend"
            )
        total = sum(min(count, samples) for count in found.counts.values())
        with tqdm(
            desc="Run 2 of 2: measuring", total=total, unit=" calls", disable=not progress
        ) as bar:
            measurer = Measurer(backend, capture, sparse)
            _measure(pipe, run, measurer, found.counts, samples, bar.update)
    tuned = {name: Denoiser.of(models[name], calls) for name, calls in found.forwards.items()}
    return conclude(measurer, tuned, max_error, always)


def _measure(
    pipe: Any,
    run: Callable[[], object],
    measurer: Measurer,
    counts: Counter[LayerAndShape],
    samples: int,
    on_measured: Callable[[], object],
) -> None:
    measurer.layers.update({name: MeasuredLayer() for name, _ in counts})
    due = {key: spread(count, samples) for key, count in counts.items()}
    seen: Counter[LayerAndShape] = Counter()

    def observe(name: str, *arguments: Any) -> None:
        call = Sdpa(*arguments)
        key = name, call.kind
        step = Step(seen[key], counts[key])  # in proportion, however many calls a step makes
        if seen[key] in due.get(key, ()):
            exact = partial(F.scaled_dot_product_attention, **call._asdict())
            measurer.measure(name, call, step, texts.get(name.partition(".")[0]), exact)
            on_measured()
        else:
            measurer.count(name, call, step)
        seen[key] += 1

    with intercept(pipe, observe), _following_text(pipe) as texts:
        run()


@contextmanager
def _following_text(pipe: Any) -> Iterator[dict[str, slice]]:
    """The text tokens of each joint denoiser's latest forward pass."""
    texts: dict[str, slice] = {}
    with ExitStack() as hooks:
        for name, denoiser in denoisers(pipe).items():
            if (find := text_finder(denoiser)) is not None:

                def note(
                    _: Any, args: Any, kwargs: Any, name: str = name, find: Any = find
                ) -> None:
                    texts[name] = slice(*find(args, kwargs))

                hooks.callback(denoiser.register_forward_pre_hook(note, with_kwargs=True).remove)
        yield texts
