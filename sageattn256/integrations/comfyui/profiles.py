"""Finds the layer of a profile that a ComfyUI model's attention call belongs to."""

from torch import nn

from ...profile import Denoiser, LayerCall, Profile, ProfileError
from ...router.blocks import block_lists
from .forward import Forward
from .layers import DENOISER, named_modules

# diffusers' classes whose calls were compared with ComfyUI's, on small models run in both.
VERIFIED_ORDER = {
    "AuraFlowTransformer2DModel",
    "ErnieImageTransformer2DModel",
    "FluxTransformer2DModel",
    "HunyuanVideoTransformer3DModel",
    "Ideogram4Transformer2DModel",
    "Krea2Transformer2DModel",
    "LTXVideoTransformer3DModel",
    "QwenImageTransformer2DModel",
    "UNet2DConditionModel",
    "WanTransformer3DModel",
    "ZImageTransformer2DModel",
}
# The part that ComfyUI runs first, where diffusers does not.
_FIRST_IN_COMFYUI = {"ZImageTransformer2DModel": "context_refiner"}


def identify(model: nn.Module, calls: tuple[LayerCall, ...] = ()) -> Denoiser:
    """ComfyUI's models have no config, so the numbers of their blocks stand for it."""
    return Denoiser(Denoiser.of(model).class_name, block_lists(model), calls)


def matcher(profile: Profile, denoiser: str | None, model: nn.Module) -> "ByName | ByOrder":
    names = [name for name, part in profile.denoisers.items() if part.calls]
    if not names:
        raise ProfileError("the profile lists no calls under 'denoisers'; make it with tune")
    if denoiser is None and len(names) == 1:
        denoiser = names[0]
    if denoiser is None or denoiser not in names:
        got = f"; got {denoiser!r}" if denoiser else ""
        raise ProfileError(f"set denoiser to one of the profile's models: {', '.join(names)}{got}")
    tuned = profile.denoisers[denoiser]
    return ByName(profile, tuned, model) if denoiser == DENOISER else ByOrder(profile, tuned)


class ByName:
    """For a profile that was made in ComfyUI. Other nodes may add, skip and repeat calls."""

    warning = None

    def __init__(self, profile: Profile, tuned: Denoiser, model: nn.Module) -> None:
        found = identify(model)
        if (found.class_name, found.config) != (tuned.class_name, tuned.config):
            raise _mismatch(
                tuned, f"with {_blocks(tuned)}, not a {found.class_name} with {_blocks(found)}"
            )
        if unknown := profile.layers.keys() - dict(named_modules(model)).keys():
            raise _mismatch(tuned, f"with a layer {min(unknown)!r}, which this one lacks")
        self.profile, self._calls = profile, set(tuned.calls)

    def layer(self, forward: Forward, heads: int, head_dim: int) -> str | None:
        return forward.layer if LayerCall(forward.layer, heads, head_dim) in self._calls else None

    def end_forward(self, forward: Forward) -> None:
        pass


class ByOrder:
    """For a profile from diffusers, whose modules have other names. Shapes check the match."""

    def __init__(self, profile: Profile, tuned: Denoiser) -> None:
        self.profile, self._tuned = profile, tuned
        first = _FIRST_IN_COMFYUI.get(tuned.class_name)
        self._calls = sorted(tuned.calls, key=lambda call: first not in call.layer.split("."))
        self._confirmed = False
        self.warning = None
        if tuned.class_name not in VERIFIED_ORDER:
            self.warning = (
                f"The profile may land on the wrong layers: the order of {tuned.class_name}'s calls"
                " in ComfyUI is not verified. Make one with the tuning node."
            )

    def layer(self, forward: Forward, heads: int, head_dim: int) -> str | None:
        if forward.position is None:
            return None
        if forward.position >= len(self._calls):
            raise self._wrong_count("more")
        call = self._calls[forward.position]
        if (heads, head_dim) != (call.heads, call.head_dim):
            raise _mismatch(
                self._tuned,
                f"whose {call.layer} has {call.heads} heads of {call.head_dim};"
                f" this model's call {forward.position + 1} has {heads} heads of {head_dim}",
            )
        return call.layer

    def end_forward(self, forward: Forward) -> None:
        # A step cache cuts later passes short, but has nothing to reuse in the first.
        if not self._confirmed and forward.calls < len(self._calls):
            raise self._wrong_count(str(forward.calls))
        self._confirmed = True

    def _wrong_count(self, calls: str) -> ProfileError:
        return _mismatch(
            self._tuned,
            f"with {len(self._calls)} attention calls in a forward pass; this one makes {calls}."
            " A node that adds, skips or replaces attention has the same effect, but not on a"
            " profile from the tuning node",
        )


def _blocks(denoiser: Denoiser) -> str:
    return " and ".join(f"{count} {name}" for name, count in denoiser.config.items()) or "no blocks"


def _mismatch(tuned: Denoiser, detail: str) -> ProfileError:
    return ProfileError(f"the profile was tuned for another model: a {tuned.class_name} {detail}")
