"""One attention layer's way to the router."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...profile import Profile
from ...router import Router
from ...stats import Repeat, layer_family
from .scope import Attend

CHOSEN_EXACT = "the profile's choice"
NOT_TUNED = "not in the profile"


class Layer(Attend):
    """Routes calls under the layer's name, at the precision that a profile gives it."""

    def __init__(self, name: str, router: Router, profile: Profile | None) -> None:
        super().__init__()
        self.name = name
        self.family = layer_family(name)
        self.router = router
        self.precision = None if profile is None else profile.layers.get(name)
        self.keep_exact = None
        if profile is not None and self.precision is None:
            self.keep_exact = CHOSEN_EXACT if name in profile.layers else NOT_TUNED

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
            always=always,
            return_lse=return_lse,
            on_slower=self._remember,
        )

    def _remember(self, repeat: Repeat) -> None:
        self.repeat = repeat
