"""`patch_diffusers`: quantized attention in a pipeline's denoisers."""

import os
from typing import Any

from ...profile import Profile, as_profile
from ...router import Router
from ...stats import Stats
from . import parallel
from .hooks import Interception, denoisers
from .layer import Layer


class Patch(Interception):
    """What `patch_diffusers` returns: `stats`, `undo()`, and a context manager that undoes."""

    def __init__(self, pipe: Any, router: Router, profile: Profile | None) -> None:
        super().__init__(pipe, lambda name: Layer(name, router, profile))
        self.stats: Stats = router.stats
        parallel.install(self)

    def undo(self) -> None:
        super().undo()
        parallel.uninstall(self)
        self.stats._release_token()


def patch_diffusers(
    pipe: Any,
    *,
    always: bool = False,
    strict: bool = False,
    profile: Profile | str | os.PathLike[str] | None = None,
    **sageattn_options: str | None,
) -> Patch:
    """Quantize attention in the denoisers of `pipe`, a diffusers pipeline or a bare module.

    A call runs quantized where that is supported and faster, and in torch's attention otherwise.

    Args:
        always: quantize also where torch is faster, as on a CPU or with few tokens.
        strict: raise UnsupportedError for a call that cannot be quantized.
        profile: each layer's precision from `tune`, or the path of a saved one.
        sageattn_options: `backend`, `qk_dtype`, `pv_dtype` and `pv_accum_dtype` of `sageattn`.
    """
    router = Router(always=always, strict=strict, stats=Stats(), **sageattn_options)
    if profile is None:
        return Patch(pipe, router, None)
    router.refuse_precision_options()
    profile = as_profile(profile)
    profile.check(denoisers(pipe))
    return Patch(pipe, router, profile)
