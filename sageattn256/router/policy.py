"""Turns a user's options, a layer and a step into a request, for every host."""

from collections.abc import Container
from typing import Any

from ..core.recipe import check_options
from ..ops.sparse import check_selection, shown_selection
from ..profile import Profile
from .request import NO_TOKENS, Options, Request, Span, as_dense, options_for
from .steps import DENSE, ORDINARY, Steps

CHOSEN_BLOCK = "in exact_blocks"


class Policy:
    """The arguments are those of `patch_diffusers`. One that another would void is refused."""

    def __init__(
        self,
        steps: Steps = Steps(),  # noqa: B008
        exact_blocks: Container[str] = (),
        profile: Profile | None = None,
        density: float | None = None,
        max_error: float | None = None,
        **options: Any,
    ) -> None:
        flags = {name: options.pop(name, False) for name in ("always", "strict", "train")}
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        for name, choice in options.items():
            if name not in Options._fields:
                known = ", ".join(Options._fields)
                raise TypeError(f"unknown option {name!r}; the options are {known}")
            if profile is not None and name not in ("backend", "softmax") and choice is not None:
                raise _beside_a_profile("precision", f"{name}={choice!r}")
        check_options(**options)
        densities = {} if profile is None else profile.densities
        if densities and (given := shown_selection(density, max_error)):
            raise _beside_a_profile("density", given)
        density, max_error = check_selection(density, max_error)
        self.steps, self.exact_blocks, self.profile = steps, exact_blocks, profile
        self._request = Request(Options(**options), density=density, max_error=max_error, **flags)
        self.sparse = bool(densities) or self._request.selects()
        counted = ", ".join(f"{name}={count}" for name, count in vars(steps).items() if count)
        if flags["train"] and (counted or self.sparse):
            given = counted or shown_selection(density, max_error) or "a profile with densities"
            raise ValueError(f"train=True has neither steps nor sparse gradients, got {given}")

    def request(
        self, layer: str, phase: str, dense_tokens: Span = NO_TOKENS, in_profile: str | None = None
    ) -> Request:
        """`phase` is one that `steps` gives. `in_profile` is the layer's name there, if another."""
        if phase not in (DENSE, ORDINARY):
            return Request(keep_exact=phase)
        if layer in self.exact_blocks:
            return Request(keep_exact=CHOSEN_BLOCK)
        request = self._request
        if self.profile is not None:
            name = layer if in_profile is None else in_profile
            precision, why_exact = self.profile.choice(name)
            if precision is None:
                return Request(keep_exact=why_exact)
            options = options_for(precision, request.options.backend)
            options = options._replace(softmax=request.options.softmax or precision.softmax)
            density, _ = check_selection(self.profile.densities.get(name, request.density))
            request = request._replace(options=options, tuned=True, density=density)
        if not request.selects():
            return request  # layers that share one object find their route sooner
        if phase == DENSE:
            return as_dense(request)
        return request._replace(dense_tokens=dense_tokens)


def _beside_a_profile(what: str, given: str) -> ValueError:
    return ValueError(
        f"the profile sets every layer's {what}, so {given} would do nothing; pass one or the other"
    )
