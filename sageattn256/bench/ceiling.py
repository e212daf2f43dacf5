"""The most 8-bit arithmetic that this device does in a second."""

import torch

from ..utils.torch_private import fp8_matmul, int8_matmul
from .timing import surviving


def eight_bit_tops(device: torch.device) -> float | None:
    """The faster of torch's INT8 and FP8 matrix products, or None where neither runs.

    The data is random: zeros draw less power, and so run at a clock that real data never sees.
    """
    size = 8192 if device.type == "cuda" else 256
    values = torch.randn(2, size, size, device=device)
    int8 = (values * 32).clamp(-127, 127).to(torch.int8)
    fp8 = values.to(torch.float8_e4m3fn)
    one = torch.ones((), device=device)
    products = {
        "int8": lambda: int8_matmul(int8[0], int8[1].mT),
        "fp8": lambda: fp8_matmul(fp8[0], fp8[1].mT, one),
    }
    times, _ = surviving(products, device)
    return 2e-9 * size**3 / min(times.values()) if times else None
