"""A profile from diffusers, applied in a host whose modules have other names."""

from ...profile import Profile, ProfileError
from ...recipe import Precision


class CallOrder:
    """Finds a call's layer by its place in the forward pass, and checks it by its shape."""

    def __init__(self, profile: Profile, denoiser: str | None) -> None:
        names = [name for name, part in profile.denoisers.items() if part.calls]
        if not names:
            raise ProfileError("the profile lists no calls under 'denoisers'; make it with tune")
        if denoiser is None and len(names) == 1:
            denoiser = names[0]
        if denoiser is None or denoiser not in names:
            raise ProfileError(
                f"set denoiser to one of the profile's models, {names}; got {denoiser!r}"
            )
        self._layers = profile.layers
        self._tuned = profile.denoisers[denoiser]
        self._confirmed = False

    def lookup(self, position: int, heads: int, head_dim: int) -> tuple[str, Precision | None]:
        calls = self._tuned.calls
        if position >= len(calls):
            raise self._wrong_count("more")
        call = calls[position]
        if (heads, head_dim) != (call.heads, call.head_dim):
            raise self._mismatch(
                f"whose {call.layer} has {call.heads} heads of {call.head_dim};"
                f" this model's call {position + 1} has {heads} heads of {head_dim}"
            )
        return call.layer, self._layers[call.layer]

    def end_forward(self, calls: int) -> None:
        # A step cache cuts later passes short, but has nothing to reuse in the first.
        if not self._confirmed and calls < len(self._tuned.calls):
            raise self._wrong_count(str(calls))
        self._confirmed = True

    def _wrong_count(self, calls: str) -> ProfileError:
        return self._mismatch(
            f"with {len(self._tuned.calls)} attention calls in a forward pass; this one makes"
            f" {calls}. A node that adds, skips or replaces attention has the same effect"
        )

    def _mismatch(self, detail: str) -> ProfileError:
        return ProfileError(
            f"the profile was tuned for another model: a {self._tuned.class_name} {detail}"
        )
