"""One attention layer's way to the router."""

from functools import partial
from typing import Any

from torch import Size, Tensor, device
from torch.compiler import is_dynamo_compiling

from ..profile import Profile
from ..router import Router
from ..stats import Tally, layer_family

CHOSEN_EXACT = "the profile's choice"
NOT_TUNED = "not in the profile"

_Call = tuple[Size, Size, device]  # of Q, of K, and where they are


class Layer:
    """Routes calls under the layer's name, at the precision that a profile gives it."""

    def __init__(self, name: str, router: Router, profile: Profile | None) -> None:
        self.name = name
        self.family = layer_family(name)
        self.router = router
        self.precision = None if profile is None else profile.layers.get(name)
        self.keep_exact = None
        if profile is not None and self.precision is None:
            self.keep_exact = CHOSEN_EXACT if name in profile.layers else NOT_TUNED
        # The last call at which torch was faster, and its tally. One value, for threads' sake.
        self.slower: tuple[_Call, Tally] | None = None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
        always: bool = False,
        return_lse: bool = False,
    ) -> Any:
        compiling, on_slower = is_dynamo_compiling(), None
        # A layer makes the same call at every step. With the caches cold from the layers between,
        # asking the router again would slow a UNet that is bound by the host by a few percent.
        if attn_mask is None and not (
            compiling or always or is_causal or query.is_nested or key.is_nested
        ):
            call, slower = (query.shape, key.shape, query.device), self.slower
            if slower is not None and slower[0] == call:
                next(slower[1])
                return None
            on_slower = partial(self._remember, call)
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
            layer=self.family if compiling else self.name,
            precision=self.precision,
            keep_exact=self.keep_exact,
            always=always,
            return_lse=return_lse,
            on_slower=on_slower,
        )

    def _remember(self, call: _Call, tally: Tally) -> None:
        self.slower = call, tally
