"""The one table of what each architecture has: formats, tiles, and where quantizing pays."""

from dataclasses import dataclass, replace

from .recipe import PRECISIONS, Precision

Capability = tuple[int, int]
KIB = 1024


@dataclass(frozen=True)
class Architecture:
    target: str  # what NVRTC compiles for
    backends: tuple[str, ...]  # our CUDA kernels, best first
    shared_memory: int  # bytes a block


ARCHITECTURES: dict[Capability, Architecture] = {
    (8, 0): Architecture("sm_80", ("mma",), 163 * KIB),
    (8, 6): Architecture("sm_86", ("mma",), 99 * KIB),
    (8, 9): Architecture("sm_89", ("mma",), 99 * KIB),
    (9, 0): Architecture("sm_90a", ("hopper", "mma"), 227 * KIB),
    (12, 0): Architecture("sm_120", ("mma",), 99 * KIB),
}
TARGETS = tuple(architecture.target for architecture in ARCHITECTURES.values())
OLDEST: Capability = (8, 0)


def has_fp8(capability: Capability) -> bool:
    return capability >= (8, 9)


def precisions(capability: Capability) -> list[Precision]:
    return [p for p in PRECISIONS if has_fp8(capability) or "fp8" not in (p.qk, p.pv)]


@dataclass(frozen=True)
class Tiles:
    """A block attends from `cta_q` queries, `warp_q` a warp, to `cta_k` keys at a time."""

    cta_q: int
    cta_k: int
    warp_q: int
    stages: int  # key tiles in shared memory


def tiles(
    architecture: Architecture, backend: str, head_dim: int, precision: Precision, causal: bool
) -> Tiles:
    """The tiles for a padded head_dim."""
    if backend == "hopper":
        if head_dim == 256:  # 16-bit V doubles P's registers and V's shared memory
            return Tiles(128, 64 if precision.pv == "fp16" else 128, 16, 3)
        return Tiles(192, 64 if precision.pv == "fp16" else 128, 16, 4)

    chosen = Tiles(128, 64, 16 if head_dim == 256 else 32, 2)
    if head_dim == 128 and precision.accum == "fp16+fp32":
        chosen = Tiles(128, 64, 16, 2) if causal else Tiles(128, 32, 32, 2)
    if head_dim == 256 and architecture.shared_memory > 99 * KIB:
        chosen = replace(chosen, stages=3)
    return chosen


def faster_than_torch(
    capability: Capability,
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    causal: bool,
    masked: bool,
) -> bool:
    """Whether a whole quantized call is expected to beat torch's attention."""
    return queries >= 2048 and keys >= 2048
