"""What both nodes share: their place in the menu, the folder of profiles, and their messages."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import folder_paths

CATEGORY = "model/patch"
SEARCH_ALIASES = ["SageAttention", "sage attention", "int8 attention", "sparse attention"]
FOLDER = "sageattn256"

with suppress(OSError):  # a container's models are often read-only, and profiles are optional
    os.makedirs(os.path.join(folder_paths.models_dir, FOLDER), exist_ok=True)
folder_paths.add_model_folder_path(FOLDER, os.path.join(folder_paths.models_dir, FOLDER))


@contextmanager
def in_the_nodes_words() -> Iterator[None]:
    """The package words its errors for a Python call, and a node has inputs that one sets."""
    try:
        yield
    except ValueError as error:
        text = re.sub(r"\b([a-z_]+)=(?=['\d])", r"\1 ", str(error))
        text = re.sub(r"(?<!\w)'([^']*)'(?!\w)", r'"\1"', text)
        raise ValueError(text.replace("pass one or the other", "set only one of them")) from None
