"""Refuses a torch that is too old.

pyproject.toml does not, since pip would mend that by replacing torch, on Windows with a build that
has no CUDA.
"""

import torch

from . import hints

OLDEST = "2.8.0.dev0"  # so that pre-releases pass, as in NVIDIA's containers

if torch.__version__ < OLDEST:  # torch's version string compares as a version
    hint = hints.install_torch("a later one")
    raise ImportError(f"sageattn256 needs torch 2.8 or later, got {torch.__version__}; {hint}")
