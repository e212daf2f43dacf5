"""The table of the attention kernel's tiles."""

from dataclasses import dataclass

from ...architectures import Capability
from ...recipe import Precision


@dataclass(frozen=True)
class Tiles:
    queries: int  # of one program
    keys: int  # at a time, and to one shared scale; at most 128, or fp16 sums could overflow
    channels: int  # of V in one product, whose result needs registers beside the output's
    warps: int
    stages: int  # key tiles in shared memory
    descriptors: bool = False  # load through the tensor memory accelerator


# (family, padded head_dim): tiles for 8-bit V, then for 16-bit V.
TILES = {
    ("mma", 64): (Tiles(128, 64, 64, 4, 3), Tiles(128, 64, 64, 4, 3)),
    ("mma", 128): (Tiles(64, 64, 128, 4, 3), Tiles(64, 64, 128, 4, 2)),
    ("mma", 256): (Tiles(64, 32, 64, 4, 3), Tiles(64, 32, 64, 4, 3)),
    ("wgmma", 64): (Tiles(64, 128, 64, 4, 3, True), Tiles(64, 128, 64, 4, 3, True)),
    ("wgmma", 128): (Tiles(64, 128, 128, 4, 3, True), Tiles(64, 128, 128, 4, 2, True)),
    ("wgmma", 256): (Tiles(128, 128, 128, 8, 3, True), Tiles(128, 64, 128, 8, 3, True)),
    ("tcgen05", 64): (Tiles(128, 64, 64, 4, 2, True), Tiles(128, 64, 64, 4, 2, True)),
    ("tcgen05", 128): (Tiles(128, 64, 128, 8, 2, True), Tiles(128, 64, 128, 8, 2, True)),
    ("tcgen05", 256): (Tiles(128, 64, 128, 8, 2, True), Tiles(128, 64, 128, 8, 2, True)),
}
# By major compute capability. The others take "mma", which fits 99 KiB of shared memory.
_FAMILIES = {9: "wgmma", 10: "tcgen05"}


def choose_tiles(capability: Capability, width: int, precision: Precision) -> Tiles:
    narrow, wide = TILES[_FAMILIES.get(capability[0], "mma"), width]
    return wide if precision.pv == "fp16" else narrow
