"""The node that quantizes a model's attention."""

import os
from typing import Any

import folder_paths

from sageattn256.integrations.comfyui import describe, patch_comfyui

from .host import CATEGORY, FOLDER, SEARCH_ALIASES, in_the_nodes_words
from .reports import Section, recorder

NONE, AUTO = "none", "auto"
FIRST_FIFTH = -1


def _steps(tooltip: str) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": 0, "min": 0, "max": 10000, "tooltip": tooltip}


def _render(samplings: list[Any]) -> list[Section]:
    return [{"text": describe(samplings)}]


class SageAttn256:
    DESCRIPTION = (
        "Runs this model's attention in 8 bits where that is faster. After sampling, the node"
        " shows how much faster attention ran, and why any call was not quantized."
    )
    CATEGORY = CATEGORY
    SEARCH_ALIASES = SEARCH_ALIASES
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("A copy of the model with quantized attention. The input is unchanged.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list(FOLDER)
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "The diffusion model, from its loader or a patch."}),
                "pv_dtype": (
                    [AUTO, "int8", "fp8", "fp16"],
                    {
                        "tooltip": "The format of the attention weights and values. auto is int8"
                        " unless the accumulator needs a float. fp16 is slower and more accurate."
                    },
                ),
                "pv_accum_dtype": (
                    [AUTO, "fp32", "fp16+fp32", "fp16"],
                    {
                        "tooltip": "How values are summed. auto is fp32, and the one to use on"
                        " GeForce cards too. The fp16 modes need fp8 or fp16 values, and"
                        " are no faster."
                    },
                ),
                "profile": (
                    [NONE, *(name for name in files if name.lower().endswith(".json"))],
                    {
                        "tooltip": "A precision for each layer, from the tuning node,"
                        f" in models/{FOLDER}. Leave the two settings above on auto."
                    },
                ),
                "exact_first_steps": _steps("Steps at the start that stay exact: composition."),
                "exact_last_steps": _steps("Steps at the end that stay exact: fine detail."),
                "always": (
                    "BOOLEAN",
                    {
                        "default": False,
                        "tooltip": "Quantize every call that can be, even where that is slower,"
                        " as with few tokens or on a CPU.",
                    },
                ),
            },
            "optional": {
                "denoiser": (
                    "STRING",
                    {
                        "default": "",
                        "tooltip": "Only for a diffusers profile of several models: which one this"
                        " is, such as transformer or unconditional_transformer.",
                    },
                ),
                "exact_blocks": (
                    "STRING",
                    {
                        "default": "",
                        "tooltip": "Blocks that stay exact, as in 0, 47-49. A number means that"
                        " block of every list in the model; single_blocks.3 means just one."
                        " Names from the console's table work too.",
                    },
                ),
                "density": (
                    "FLOAT",
                    {
                        "default": 1.0,
                        "min": 0.01,
                        "max": 1.0,
                        "step": 0.01,
                        "tooltip": "Sparse attention, for video: this share of it is computed in"
                        " full. 1 is off. Lower is faster and less accurate; try 0.3.",
                    },
                ),
                "dense_first_steps": (
                    "INT",
                    {
                        "default": FIRST_FIFTH,
                        "min": FIRST_FIFTH,
                        "max": 10000,
                        "tooltip": "Steps at the start that are not sparse. -1 is the first fifth.",
                    },
                ),
                "softmax": (
                    [AUTO, "exact", "linear"],
                    {
                        "tooltip": "linear is faster and a little less accurate. It needs int8"
                        " values; other layers keep the exact one. auto is exact, or what the"
                        " profile says."
                    },
                ),
                "max_error": (
                    "FLOAT",
                    {
                        "default": 0.0,
                        "min": 0.0,
                        "max": 0.5,
                        "step": 0.001,
                        "tooltip": "Sparse attention within an error budget, in place of density:"
                        " each head gets the density that it needs. 0 is off; try 0.03, for 3%.",
                    },
                ),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    @classmethod
    def IS_CHANGED(cls, profile: str = NONE, **inputs: Any) -> int:
        """Makes an edit to the profile take effect in the next run."""
        path = None if profile in (NONE, None) else folder_paths.get_full_path(FOLDER, profile)
        return 0 if path is None else os.stat(path).st_mtime_ns

    @in_the_nodes_words()
    def patch(
        self,
        model: Any,
        pv_dtype: str,
        pv_accum_dtype: str,
        profile: str,
        exact_first_steps: int,
        exact_last_steps: int,
        always: bool,
        node_id: str,
        denoiser: str = "",
        exact_blocks: str = "",
        density: float = 1.0,
        dense_first_steps: int = FIRST_FIFTH,
        softmax: str = AUTO,
        max_error: float = 0.0,
    ) -> tuple[Any]:
        path = None if profile == NONE else folder_paths.get_full_path_or_raise(FOLDER, profile)
        patched = patch_comfyui(
            model,
            always=always,
            exact_first_steps=exact_first_steps,
            exact_last_steps=exact_last_steps,
            exact_blocks=exact_blocks,
            density=density,
            max_error=max_error or None,
            dense_first_steps=None if dense_first_steps == FIRST_FIFTH else dense_first_steps,
            profile=path,
            denoiser=denoiser.strip() or None,
            on_finished=recorder(node_id, _render),
            pv_dtype=None if pv_dtype == AUTO else pv_dtype,
            pv_accum_dtype=None if pv_accum_dtype == AUTO else pv_accum_dtype,
            softmax=None if softmax == AUTO else softmax,
        )
        return (patched,)
