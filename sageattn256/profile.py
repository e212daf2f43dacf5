"""A profile: the precision chosen for each attention layer of one model, as a JSON file."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from .core.recipe import LINEAR, PRECISIONS, Precision
from .utils.files import replacing
from .utils.torch_private import uncompiled, uncompiled_path

FORMAT = "sageattn256-profile"
VERSION = 3  # version 2 is the same without the linear softmax, and 1 also without densities
EXACT = "exact"
MAX_MIB = 4  # a thousand layers take a quarter of one

# Why a call stays exact under a profile.
CHOSEN_EXACT = "the profile's choice"
NOT_TUNED = "not in the profile"

_CHOICES: dict[str, Precision | None] = {EXACT: None} | {str(p): p for p in PRECISIONS}
# Settings that fix a model's attention layers. Fine-tunes differ in others, such as sample_size.
_STRUCTURAL = re.compile(r"head|layers|blocks|block_out_channels")


class ProfileError(ValueError):
    """A profile is damaged, or was tuned for another model."""


class LayerCall(NamedTuple):
    """One attention call of a forward pass."""

    layer: str
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Denoiser:
    """What identifies a model: by class and config in diffusers, by its calls in other hosts."""

    class_name: str
    config: dict[str, Any] = field(default_factory=dict)
    calls: tuple[LayerCall, ...] = ()

    @classmethod
    def of(cls, module: nn.Module, calls: tuple[LayerCall, ...] = ()) -> "Denoiser":
        module = uncompiled(module)
        config = getattr(module, "config", None)
        settings = config if isinstance(config, Mapping) else {}
        structural = {k: v for k, v in sorted(settings.items()) if _STRUCTURAL.search(k)}
        # Through JSON, so that a tuple equals the list that a saved profile has for it.
        return cls(type(module).__name__, json.loads(json.dumps(structural, default=str)), calls)


@dataclass
class Profile:
    """`layers` maps each layer's name to its precision, or to None for exact attention.

    `densities` has the density of those quantized layers that are also sparse.
    """

    layers: dict[str, Precision | None]
    denoisers: dict[str, Denoiser] = field(default_factory=dict)
    note: str = ""
    densities: dict[str, float] = field(default_factory=dict)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        with open(path, "rb") as file:
            content = file.read((MAX_MIB << 20) + 1)
        if len(content) > MAX_MIB << 20:
            raise ProfileError(f"{path} is not a profile: it is over the limit of {MAX_MIB} MiB")
        try:
            return _parse(json.loads(content, object_pairs_hook=_without_repeats))
        except UnicodeDecodeError as error:
            raise ProfileError(f"profile {path} is not text; save it as UTF-8: {error}") from None
        except json.JSONDecodeError as error:
            raise ProfileError(f"profile {path} is not valid JSON: {_explain(error)}") from None
        except RecursionError:
            raise ProfileError(f"{path} is not a profile: it is nested too deeply") from None
        except ValueError as error:  # ours, or Python's for a number of thousands of digits
            raise ProfileError(f"profile {path}: {error}") from None

    def choice(self, layer: str) -> tuple[Precision | None, str | None]:
        """A layer's precision, or None and why it stays exact."""
        if layer not in self.layers:
            return None, NOT_TUNED
        precision = self.layers[layer]
        return precision, CHOSEN_EXACT if precision is None else None

    def save(self, path: str | os.PathLike[str]) -> None:
        document = {
            "format": FORMAT,
            # A release that lacks the linear softmax still reads a profile that does not name it.
            "version": VERSION if LINEAR in self.layers.values() else 2,
            "note": self.note,
            "layers": {
                name: spell(precision, self.densities.get(name))
                for name, precision in self.layers.items()
            },
            "denoisers": {
                name: {
                    "class": denoiser.class_name,
                    "config": denoiser.config,
                    "calls": [call._asdict() for call in denoiser.calls],
                }
                for name, denoiser in self.denoisers.items()
            },
        }
        with replacing(path) as draft:
            draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    def check(self, denoisers: Mapping[str, nn.Module]) -> None:
        """Raise ProfileError unless these are the models that the profile was tuned for."""
        for name, tuned in self.denoisers.items():
            if name not in denoisers:
                raise _mismatch(
                    f"it has a {tuned.class_name} named {name!r}, and this has {list(denoisers)}"
                    " (a bare module is named 'model', and ComfyUI's 'diffusion_model': use a"
                    " profile with what it was tuned on)"
                )
            found = Denoiser.of(denoisers[name])
            if found.class_name != tuned.class_name:
                raise _mismatch(f"its {name} is a {tuned.class_name}, not a {found.class_name}")
            # A setting that only one side has comes from another version of diffusers.
            for key, value in tuned.config.items():
                if found.config.get(key, value) != value:
                    raise _mismatch(f"its {name} has {key}={value}, not {found.config[key]}")
        modules = {
            uncompiled_path(path)
            for name, denoiser in denoisers.items()
            for path, _ in denoiser.named_modules(prefix=name)
        }
        for layer in self.layers:
            if layer not in modules:
                raise _mismatch(f"this one has no layer {layer!r}")


def spell(precision: Precision | None, density: float | None = None) -> str:
    """A layer's choice as a profile has it."""
    return str(precision or EXACT) + ("" if density is None else f", density {density}")


def as_profile(profile: Profile | str | os.PathLike[str]) -> Profile:
    if isinstance(profile, Profile):
        for layer, choice in profile.layers.items():
            if choice not in _CHOICES.values():
                raise ProfileError(
                    f"layer {layer!r} has {choice!r}; in Python a choice is None for exact"
                    " attention, or one of sageattn256.core.recipe.PRECISIONS"
                )
        _check_densities(profile)
        return profile
    if isinstance(profile, str | os.PathLike):
        return Profile.load(profile)
    raise TypeError(f"profile must be a Profile or a path, got {type(profile).__name__}")


def _check_densities(profile: Profile) -> None:
    for layer, density in profile.densities.items():
        if type(density) not in (int, float) or not 0 < density <= 1:
            raise ProfileError(
                f"layer {layer!r} has the density {density!r:.60}; it must be above 0 and at most 1"
            )
        if profile.layers.get(layer) is None:
            raise ProfileError(f"layer {layer!r} has a density, so it needs a precision")


def _mismatch(detail: str) -> ProfileError:
    return ProfileError(f"the profile was tuned for another model: {detail}")


def _explain(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the file is empty"
    rest = error.doc[error.pos :]
    if not rest.strip():
        return f"it is cut off at line {error.lineno}"
    return f"{error}, at {rest[:30]!r}. JSON has no comments, and no comma after a last entry"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ProfileError(f"{key!r} appears twice")
        found[key] = value
    return found


def _fields(value: Any, where: str, /, **types: type) -> list[Any]:
    """The values of a JSON object that must have exactly these keys, with these types."""
    if not isinstance(value, dict):
        raise ProfileError(f"{where} must be an object, got {value!r:.60}")
    for key in value:
        if key not in types:
            raise ProfileError(f"{where} has an unknown key {key!r}; its keys are {list(types)}")
    for key, kind in types.items():
        if key not in value:
            raise ProfileError(f"{where} has no {key!r}")
        if type(value[key]) is not kind:
            expected = {dict: "an object", list: "a list", str: "text", int: "an integer"}[kind]
            raise ProfileError(f"{key!r} of {where} must be {expected}, got {value[key]!r:.60}")
    return [value[key] for key in types]


def _parse(document: Any) -> Profile:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ProfileError(f'not a profile: it lacks "format": "{FORMAT}"')
    # A later version may have other keys, so this comes before they are checked.
    if isinstance(version := document.get("version"), int) and not 1 <= version <= VERSION:
        raise ProfileError(
            f"its version is {version}, and this sageattn256 reads up to version {VERSION};"
            " upgrade, or tune again"
        )
    _, _, note, layers, denoisers = _fields(
        {"note": "", "denoisers": {}} | {k: v for k, v in document.items() if v is not None},
        "the file",
        format=str,
        version=int,
        note=str,
        layers=dict,
        denoisers=dict,
    )
    if not layers:
        raise ProfileError("'layers' is empty")
    choices = {name: _parse_choice(name, text) for name, text in layers.items()}
    profile = Profile(
        {name: precision for name, (precision, _) in choices.items()},
        {name: _parse_denoiser(name, entry) for name, entry in denoisers.items()},
        note,
        {name: density for name, (_, density) in choices.items() if density is not None},
    )
    _check_densities(profile)
    for denoiser in profile.denoisers.values():
        for call in denoiser.calls:
            if call.layer not in layers:
                raise ProfileError(
                    f"'layers' lacks {call.layer!r}, which the model calls;"
                    f' give it a precision or "{EXACT}"'
                )
    return profile


def _parse_choice(layer: str, text: Any) -> tuple[Precision | None, float | None]:
    word, sparse, density = "".join(str(text).split()).lower().partition(",density")
    if word not in _CHOICES:
        raise ProfileError(
            f"layer {layer!r} has the precision {json.dumps(text):.60};"
            f' choose from {", ".join(_CHOICES)}, and add ", density 0.2" to make one sparse'
        )
    try:
        return _CHOICES[word], float(density) if sparse else None
    except ValueError:
        raise ProfileError(
            f"layer {layer!r} has the density {density!r:.60}; write a number such as 0.2"
        ) from None


def _parse_denoiser(name: str, entry: Any) -> Denoiser:
    where = f"denoiser {name!r}"
    class_name, config, calls = _fields(entry, where, **{"class": str}, config=dict, calls=list)
    parsed = (
        LayerCall(*_fields(call, f"call {number} of {where}", layer=str, heads=int, head_dim=int))
        for number, call in enumerate(calls, 1)
    )
    return Denoiser(class_name, config, tuple(parsed))
