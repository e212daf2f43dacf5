"""The node that measures a model's attention layers, and saves a profile of them."""

import importlib.util
import itertools
import logging
import re
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import folder_paths

from sageattn256.integrations.comfyui import tune_comfyui
from sageattn256.tuning import DEFAULT_MAX_ERROR, TunedProfile

from .host import CATEGORY, FOLDER, SEARCH_ALIASES, in_the_nodes_words
from .reports import Section, recorder

logger = logging.getLogger("sageattn256")


class SageAttn256Tune:
    DESCRIPTION = (
        "Samples with exact attention, and measures what 8 bits would do to every layer. Afterwards"
        " it shows the errors, and saves a profile for the Quantized Attention node."
    )
    CATEGORY = CATEGORY
    SEARCH_ALIASES = SEARCH_ALIASES
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("A copy of the model that is measured whenever it samples.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The model, with the LoRAs that you will use."}),
                "name": (
                    "STRING",
                    {
                        "default": "tuned",
                        "tooltip": f"Of the profile, in models/{FOLDER}. A number is added if"
                        " that name is taken.",
                    },
                ),
                "max_error_percent": (
                    "FLOAT",
                    {
                        "default": 100 * DEFAULT_MAX_ERROR,
                        "min": 0.1,
                        "max": 50.0,
                        "step": 0.1,
                        "tooltip": "The budget for each layer's error against float64.",
                    },
                ),
                "always": (
                    "BOOLEAN",
                    {
                        "default": False,
                        "tooltip": "Choose a precision within the budget even where exact"
                        " attention is faster, as on a CPU.",
                    },
                ),
            },
            "optional": {
                "sparse": (
                    "BOOLEAN",
                    {
                        "default": False,
                        "tooltip": "Also choose a density for each layer, as for video. That"
                        " usually needs a larger budget.",
                    },
                ),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @in_the_nodes_words()
    def patch(
        self,
        model: Any,
        name: str,
        max_error_percent: float,
        always: bool,
        node_id: str,
        sparse: bool = False,
    ) -> tuple[Any]:
        folder, stem = Path(folder_paths.get_folder_paths(FOLDER)[0]), _stem(name)
        _check_can_save(folder)
        record: Callable[[Section], None] = recorder(node_id, list)  # a section for each sampling

        def warn(text: str) -> None:
            logger.warning("[sageattn256] %s", text)
            record({"text": text})

        def save(profile: TunedProfile) -> None:
            logger.info("[sageattn256] %s", profile)
            try:
                path = _unused(folder, stem)
                profile.save(path)
                logger.info("[sageattn256] Saved the profile as %s", path)
                profile.save_picture(picture := path.with_suffix(".png"))
                text = f"Saved as {path.name}\n{profile.summary()}"
                record({"text": text, "picture": _viewable(picture)})
            except OSError as error:  # raising would cost the user the sampled latent too
                warn(f"Cannot save in {folder}: {error}")

        return (
            tune_comfyui(model, save, warn, max_error_percent / 100, always=always, sparse=sparse),
        )


def _viewable(picture: Path) -> str:
    """The name of a copy in ComfyUI's temp folder. The browser may not read its models."""
    copy = Path(folder_paths.get_temp_directory(), f"sageattn256_{uuid.uuid4().hex}.png")
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(picture, copy)
    return copy.name


def _stem(name: str) -> str:
    stem = name.strip().removesuffix(".json")
    if not re.fullmatch(r"\w[\w .,()+-]{0,99}", stem):
        raise ValueError(f"name must be a short file name without a folder, got {name!r}")
    return stem


def _check_can_save(folder: Path) -> None:
    """Before the sampling, which may take many minutes."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError(
            f'the picture needs matplotlib: "{sys.executable}" -m pip install matplotlib'
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (probe := folder / f".{uuid.uuid4().hex}").touch()
        probe.unlink()
    except OSError as error:
        raise OSError(f"cannot save a profile in {folder}: {error}") from None


def _unused(folder: Path, stem: str) -> Path:
    """An earlier profile may hold the user's edits."""
    stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    paths = (folder / f"{stem}.json" for stem in stems)
    return next(p for p in paths if not p.exists() and not p.with_suffix(".png").exists())
