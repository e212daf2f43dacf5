"""The ComfyUI node for sageattn256. Copy or link this folder into ComfyUI's custom_nodes."""

import os
import sys
from contextlib import suppress
from typing import Any

import folder_paths
from server import PromptServer

try:
    from sageattn256.integrations.comfyui import patch_comfyui, summary
except ModuleNotFoundError as error:
    raise ImportError(
        f"{error}. Install it for ComfyUI's Python. In the sageattn256 checkout, run:"
        f' "{sys.executable}" -m pip install ".[cu13]" (cu12 for a CUDA 12 build of torch)'
    ) from error

FOLDER = "sageattn256"
NONE, AUTO = "none", "auto"

with suppress(OSError):  # a container's models are often read-only, and profiles are optional
    os.makedirs(os.path.join(folder_paths.models_dir, FOLDER), exist_ok=True)
folder_paths.add_model_folder_path(FOLDER, os.path.join(folder_paths.models_dir, FOLDER))


def _steps(tooltip: str) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": 0, "min": 0, "max": 10000, "tooltip": tooltip}


class SageAttn256:
    DESCRIPTION = (
        "Runs this model's attention in 8 bits where that is faster. After sampling, the node"
        " shows how many calls were quantized and why the others were not."
    )
    CATEGORY = "advanced/model"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("A copy of the model with quantized attention. The input is unchanged.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list(FOLDER)
        return {
            "required": {
                "model": ("MODEL", {"tooltip": "Connect it after any other attention node."}),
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
                        "tooltip": "How values are summed. auto is fp32. The fp16 modes need"
                        " fp8 or fp16 values, and are meant for GeForce cards."
                    },
                ),
                "profile": (
                    [NONE, *(name for name in files if name.lower().endswith(".json"))],
                    {
                        "tooltip": "A precision for each layer, from `python -m sageattn256 tune`,"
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
                        "tooltip": "Only for a profile of several models: which one this is,"
                        " such as transformer or unconditional_transformer.",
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
    ) -> tuple[Any]:
        server = PromptServer.instance
        path = None if profile == NONE else folder_paths.get_full_path_or_raise(FOLDER, profile)
        patched = patch_comfyui(
            model,
            always=always,
            exact_first_steps=exact_first_steps,
            exact_last_steps=exact_last_steps,
            profile=path,
            denoiser=denoiser.strip() or None,
            on_sampled=lambda stats: server.send_progress_text(summary(stats), node_id),
            pv_dtype=None if pv_dtype == AUTO else pv_dtype,
            pv_accum_dtype=None if pv_accum_dtype == AUTO else pv_accum_dtype,
        )
        return (patched,)


NODE_CLASS_MAPPINGS = {"SageAttn256": SageAttn256}
NODE_DISPLAY_NAME_MAPPINGS = {"SageAttn256": "Quantized Attention (sageattn256)"}
