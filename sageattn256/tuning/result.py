"""A profile together with the measurements behind it."""

import os
from dataclasses import dataclass, field

import torch

from ..capture import Capture
from ..profile import EXACT, Denoiser, Profile
from ..utils.table import render
from .layer import BUDGET_SHARE, Choice, MeasuredLayer, Sparse
from .measure import Measurer


@dataclass(kw_only=True)
class TunedProfile(Profile):
    """What `tune` returns. `print` it for a table; `save` writes the profile alone."""

    max_error: float
    worst: Capture | None = field(repr=False)
    _measured: dict[str, MeasuredLayer] = field(repr=False)
    _reasons: dict[str, str] = field(repr=False)

    @property
    def errors(self) -> dict[str, dict[str, float]]:
        """The largest error that was seen, by layer and by the choice as a profile spells it."""
        return {
            name: {str(choice): error for choice, error in layer.candidates.items()}
            for name, layer in self._measured.items()
        }

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Draw the error by layer and precision. The suffix picks the format; needs matplotlib."""
        from .picture import draw

        choices = {name: (self._choice(name), self._reasons[name]) for name in self._measured}
        draw(self._measured, choices, self.max_error, path)

    def __str__(self) -> str:
        headers = ["layer", "choice", "error", "ms", "exact ms", "why exact"]
        table = render(headers, map(self._row, self.layers))
        return f"{self.note}\n\n{table}\n\n{self.summary()}"

    def _choice(self, name: str) -> Choice | None:
        precision, density = self.layers[name], self.densities.get(name)
        return precision if precision is None or density is None else Sparse(precision, density)

    def _row(self, name: str) -> list[object]:
        choice, layer, reason = self._choice(name), self._measured[name], self._reasons[name]
        if not layer.errors:
            return [name, EXACT, None, None, None, reason]
        times = [f"{layer.ms(choice):.3f}", f"{layer.ms(None):.3f}"]
        if choice is None:
            least = min(layer.errors.values())
            return [name, EXACT, None, *times, f"{reason} (least error {least:.2%})"]
        return [name, choice, f"{layer.errors[choice]:.2%}", *times, None]

    def summary(self) -> str:
        """The lines under the table."""
        quantized = sum(choice is not None for choice in self.layers.values())
        sparse = f", {len(self.densities)} of them sparse" if self.densities else ""
        lines = [
            f"{quantized} of {len(self.layers)} layers are quantized{sparse}."
            " A choice may measure up to"
            f" {BUDGET_SHARE * self.max_error:.2%}, which leaves room for other inputs."
        ]
        timed = [(x, self._choice(name)) for name, x in self._measured.items() if x.errors]
        errors = [layer.errors[choice] for layer, choice in timed if choice in layer.errors]
        if errors:
            lines.append(f"The largest error among the choices is {max(errors):.2%}.")
        if not all(layer.times_count for layer, _ in timed):
            lines.append(
                "The reference backend's times say nothing of a GPU's. With always=True"
                " (--always), choices are made by error alone."
            )
        elif timed:
            tuned = sum(layer.ms(choice) * layer.calls for layer, choice in timed)
            exact = sum(layer.ms(None) * layer.calls for layer, _ in timed)
            lines.append(f"Attention in this generation: {tuned:.1f} ms, {exact:.1f} ms if exact.")
        return "\n".join(lines)


def conclude(
    measurer: Measurer, models: dict[str, Denoiser], max_error: float, always: bool
) -> TunedProfile:
    """The profile that these measurements call for, in whichever host they were taken."""
    choices = {name: layer.choose(max_error, always) for name, layer in measurer.layers.items()}
    devices = " and ".join(sorted(set(map(_device_name, measurer.devices))))
    chosen = {name: choice for name, (choice, _) in choices.items()}
    return TunedProfile(
        {name: c.precision if isinstance(c, Sparse) else c for name, c in chosen.items()},
        models,
        f"Tuned on {devices} for an error of at most {100 * max_error:g}% a layer.",
        {name: c.density for name, c in chosen.items() if isinstance(c, Sparse)},
        max_error=max_error,
        worst=measurer.worst,
        _measured=dict(measurer.layers),
        _reasons={name: reason for name, (_, reason) in choices.items()},
    )


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
