"""Makes a clone in ComfyUI's custom_nodes a node pack, with no need to install the package."""

import importlib
import sys
from pathlib import Path

if __name__ == "sageattn256":  # Python runs beside the clone, and took this folder for the package
    del sys.modules[__name__]

sys.path.insert(0, str(Path(__file__).parent))  # the clone's own package, before any installed one
importlib.import_module("sageattn256")
sys.path.remove(str(Path(__file__).parent))

if __name__ != "sageattn256":
    from .examples.comfyui_node import *  # noqa: F403
