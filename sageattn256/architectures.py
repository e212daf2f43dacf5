"""The one table of what each architecture has."""

from dataclasses import dataclass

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
BY_TARGET = {architecture.target: architecture for architecture in ARCHITECTURES.values()}
TARGETS = tuple(BY_TARGET)
OLDEST: Capability = (8, 0)


def has_fp8(capability: Capability) -> bool:
    return capability >= (8, 9)


def precisions(capability: Capability) -> list[Precision]:
    return [p for p in PRECISIONS if has_fp8(capability) or "fp8" not in (p.qk, p.pv)]


FEWEST_QUERIES, FEWEST_KEYS = 2048, 1024  # below either, every call is left to torch


def faster_than_torch(
    kernels: tuple[Capability, str],
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    head_dim: int,
    causal: bool,
    dense_bias: bool,
) -> bool:
    """Whether a whole call on this GPU and backend is expected to beat torch's attention.

    Quantizing K and V must be spread over enough queries, and the launches over enough work.
    docs/gpus.md says what the thresholds rest on for each architecture.
    """
    if queries < FEWEST_QUERIES or keys < FEWEST_KEYS:
        return False
    capability, backend = kernels
    if 9 <= capability[0] < 12 and backend != "hopper":  # there torch has cuDNN's wgmma or tcgen05
        return False
    pairs = batch * heads * queries * keys
    if causal:
        queries, pairs = queries // 2, pairs // 2
    if head_dim > 192:
        return queries >= FEWEST_QUERIES and pairs >= 100_000_000
    # An additive mask with a row for each query may have to be read for every score.
    return not dense_bias and queries >= 3072 and pairs >= 400_000_000
