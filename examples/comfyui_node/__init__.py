"""The ComfyUI nodes of sageattn256. Copy or link this folder into ComfyUI's custom_nodes."""

import sys
from pathlib import Path

try:
    from sageattn256.integrations.comfyui import describe  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"{error}. Install or update sageattn256 for ComfyUI's Python. In its checkout, run:"
        f' "{sys.executable}" -m pip install ".[plot]"'
    ) from error

from .attention_node import SageAttn256
from .tuning_node import SageAttn256Tune

NODE_CLASS_MAPPINGS = {"SageAttn256": SageAttn256, "SageAttn256Tune": SageAttn256Tune}
NODE_DISPLAY_NAME_MAPPINGS = {
    "SageAttn256": "Quantized Attention (sageattn256)",
    "SageAttn256Tune": "Tune Attention (sageattn256)",
}
WEB_DIRECTORY = str(Path(__file__).resolve().with_name("web"))
