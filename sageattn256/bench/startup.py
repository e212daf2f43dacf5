"""How long a process's first call takes: with an empty kernel cache, and with a filled one."""

import os
import subprocess
import sys
import tempfile
import time

import torch

from .contenders import ours
from .shapes import Shape
from .timing import synchronize

TINY = Shape(1, 2, 128, 256)


def first_calls(device: torch.device, backend: str) -> list[float]:
    """The seconds of a first call in each of two new processes, which share a new cache."""
    command = [sys.executable, "-m", __name__, str(device), backend]
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        # The driver keeps its own cache of NVRTC's results, which would hide the compilation.
        caches = {"SAGEATTN256_CACHE": cache, "TRITON_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        for _ in range(2):
            child = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
            if child.returncode:
                raise RuntimeError(f"the first call in a new process failed:\n{child.stderr}")
            seconds.append(float(child.stdout.split()[-1]))
    return seconds


def _time_first_call(device: torch.device, backend: str) -> float:
    attend = ours(backend=backend)(TINY.inputs(device))
    synchronize(device)
    start = time.perf_counter()
    attend()
    synchronize(device)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_time_first_call(torch.device(sys.argv[1]), sys.argv[2]))
