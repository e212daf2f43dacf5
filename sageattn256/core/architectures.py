"""The NVIDIA architectures: their NVRTC target, CUDA backends, shared memory and formats."""

from dataclasses import dataclass

from .recipe import PRECISIONS, Precision

Capability = tuple[int, int]
KIB = 1024


@dataclass(frozen=True)
class Architecture:
    target: str  # what NVRTC compiles for
    backends: tuple[str, ...]  # our CUDA kernels, best first
    shared_memory: int  # bytes per block


TURING = Architecture("sm_75", ("mma",), 64 * KIB)
ARCHITECTURES: dict[Capability, Architecture] = {
    (7, 5): TURING,
    (8, 0): Architecture("sm_80", ("mma",), 163 * KIB),
    (8, 6): Architecture("sm_86", ("mma",), 99 * KIB),
    (8, 7): Architecture("sm_87", ("mma",), 163 * KIB),  # a Jetson runs no desktop card's cubin
    (8, 9): Architecture("sm_89", ("mma",), 99 * KIB),
    (9, 0): Architecture("sm_90a", ("hopper", "mma"), 227 * KIB),
    (12, 0): Architecture("sm_120", ("mma",), 99 * KIB),
}
BY_TARGET = {architecture.target: architecture for architecture in ARCHITECTURES.values()}
ARCHITECTURES[12, 1] = BY_TARGET["sm_121"] = BY_TARGET["sm_120"]  # it runs the same cubins
TARGETS = tuple(BY_TARGET)
OLDEST: Capability = (7, 5)
FAMILIES = {(7, 5): "Turing", (8, 0): "Ampere", (9, 0): "Hopper"}  # by their first GPU


def has_fp8(capability: Capability) -> bool:
    return capability >= (8, 9)


def precisions(capability: Capability) -> list[Precision]:
    return [p for p in PRECISIONS if has_fp8(capability) or "fp8" not in (p.qk, p.pv)]
