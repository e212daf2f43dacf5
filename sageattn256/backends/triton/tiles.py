"""The table of the attention kernel's tiles."""

from dataclasses import dataclass, replace

from ...core.architectures import Capability
from ...core.recipe import Precision


@dataclass(frozen=True)
class Tiles:
    queries: int  # that one program attends from
    keys: int  # per iteration, and per shared scale; at most 128, or fp16 sums could overflow
    channels: int  # of V in one product, whose result needs registers beside the output's
    warps: int
    stages: int  # key tiles in shared memory
    descriptors: bool = False  # load through the tensor memory accelerator
    # Triton gives tcgen05 no integers. In float16, summed in float32, they are just as exact.
    widened: bool = False


# Tiles by (family, padded head_dim), then by PV format and accumulator where those need others.
TILES: dict[tuple[str | int, ...], Tiles] = {
    ("mma", 64): Tiles(128, 64, 64, 8, 3),
    ("mma", 128): Tiles(64, 64, 64, 4, 3),
    ("mma", 256): Tiles(64, 32, 64, 4, 3),
    ("wgmma", 64): Tiles(64, 128, 64, 4, 3, descriptors=True),
    ("wgmma", 128): Tiles(64, 128, 128, 4, 3, descriptors=True),
    ("wgmma", 128, "fp16"): Tiles(64, 64, 128, 4, 3, descriptors=True),
    ("wgmma", 256): Tiles(128, 128, 64, 8, 3, descriptors=True),
    ("wgmma", 256, "fp8"): Tiles(128, 128, 128, 8, 3, descriptors=True),
    ("wgmma", 256, "fp8", "fp32"): Tiles(128, 64, 128, 8, 3, descriptors=True),
    ("wgmma", 256, "fp16"): Tiles(128, 64, 128, 8, 3, descriptors=True),
    ("tcgen05", 64): Tiles(128, 64, 64, 4, 3, descriptors=True, widened=True),
    ("tcgen05", 128): Tiles(128, 64, 128, 8, 3, descriptors=True, widened=True),
    ("tcgen05", 256): Tiles(128, 64, 128, 8, 2, descriptors=True, widened=True),
}
# Families by major compute capability. The others take "mma", which fits 99 KiB of shared memory.
_FAMILIES = {9: "wgmma", 10: "tcgen05"}


def choose_tiles(
    capability: Capability, width: int, precision: Precision, masked: bool = False
) -> Tiles:
    family = _FAMILIES.get(capability[0], "mma")
    key = (family, width, precision.pv, precision.accum)
    tiles = TILES.get(key) or TILES.get(key[:3]) or TILES[key[:2]]
    # A tile of the mask takes registers and shared memory too.
    return replace(tiles, keys=min(tiles.keys, 64)) if masked else tiles
