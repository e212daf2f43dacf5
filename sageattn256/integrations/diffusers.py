"""`patch_diffusers`: quantized attention in a pipeline's denoisers."""

import os
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..profile import Profile, as_profile
from ..router import Router
from ..stats import Stats, layer_family
from .diffusers_hooks import Interception, denoisers


class Patch(Interception):
    """What `patch_diffusers` returns: `stats`, `undo()`, and a context manager that undoes."""

    def __init__(self, pipe: Any, router: Router, profile: Profile | None) -> None:
        super().__init__(pipe, lambda name: _Layer(name, router, profile).attend)
        self.stats: Stats = router.stats

    def undo(self) -> None:
        super().undo()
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
    for name, choice in sageattn_options.items():
        if name != "backend" and choice is not None:
            raise ValueError(
                f"a profile sets every layer's precision, so {name}={choice!r} would do nothing;"
                " pass one or the other"
            )
    profile = as_profile(profile)
    profile.check(denoisers(pipe))
    return Patch(pipe, router, profile)


class _Layer:
    """One attention layer's way to the router."""

    def __init__(self, name: str, router: Router, profile: Profile | None) -> None:
        self.name = name
        self.family = layer_family(name)
        self.router = router
        self.precision = None if profile is None else profile.layers.get(name)
        self.keep_exact = None
        if profile is not None and self.precision is None:
            self.keep_exact = (
                "the profile's choice" if name in profile.layers else "not in the profile"
            )

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> Tensor | None:
        return self.router.attend(
            query,
            key,
            value,
            attn_mask,
            dropout_p,
            is_causal,
            scale,
            enable_gqa,
            # A graph that held the layer's own name could not serve the blocks that repeat it.
            layer=self.family if is_dynamo_compiling() else self.name,
            precision=self.precision,
            keep_exact=self.keep_exact,
        )
