"""The compile-time variants of the backward kernels in csrc/backward/, and their configuration."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from ...core import recipe
from ...core.architectures import BY_TARGET, KIB, Architecture
from ...core.recipe import Precision
from ...runtime import nvrtc
from .configuration import Configuration, KernelSpec, choose
from .structs import Params, fields
from .variants import Variant

QUERY_RECORD_BYTES = 16


class BackwardParams(ctypes.Structure):
    """The one argument of the backward kernels. csrc/backward/params.cuh explains its fields."""

    __slots__ = ()
    _fields_ = (("ov", Params), ("qk", Params), *fields("backward/params.cuh", "GradientArguments"))


@dataclass(frozen=True)
class BackwardVariant(Variant):
    """One cubin with all backward kernels. Tiles are square, and a stage is one operand."""

    row_tiles: int = 1  # tiles of rows that a block keeps
    shared_keys: int = 32  # the forward pass's `group_keys`, so that K is rounded as it was there

    def __str__(self) -> str:
        return f"{super().__str__()} backward r{self.row_tiles}g{self.shared_keys}"

    @property
    def group_keys(self) -> int:
        return self.shared_keys

    @property
    def passes(self) -> dict[str, int]:
        """The passes' kernels in launch order, each with its blocks for `row_tiles` of rows."""
        if self.warp_specialized:
            return {"dq_pass": 1, "dkv_pass": 2}
        return {"dq_pass": 1, "dv_pass": 1, "dk_pass": 1}

    @property
    def kernels(self) -> dict[str, int]:
        prepass = {"prepare_keys": 0, "prepare_queries": 0}
        passes = dict.fromkeys(self.passes, self.shared_bytes)
        fallback = {"judge_heads": 0, "fallback_sums": 0, "fallback_passes": 0}
        return self._common_kernels | prepass | passes | fallback

    @property
    def terms_bytes(self) -> int:
        return 12 * self.config.cta_k

    @property
    def shared_bytes(self) -> int:
        operand, slots = self.config.cta_k * self.head_dim, self.config.stages
        if self.warp_specialized:  # dq has more rows, and the other kernel two buffers of P
            rows_and_p = max(2 * operand, operand + 32 * KIB)
            return 11 * KIB + rows_and_p + slots * operand  # the first term has barriers and terms
        slot, rows = operand + self.terms_bytes, self.row_tiles * operand
        most = max(2 * rows + slots * slot, rows + (slots + 1) * slot)  # for dq and dk, and for dv
        return most + 512  # for RowBlock and TileInfo

    @property
    def threads(self) -> dict[str, int]:
        forward = super().threads
        passes = self.row_tiles * forward["attention"]
        return forward | {"attention": passes, "judge": 512, "fallback": 128}

    def defines(self) -> dict[str, object]:
        return super().defines() | {
            "ROW_TILES": self.row_tiles,
            "HANDS_OVER_P": int(self.warp_specialized),
            "LARGEST_DQ_ERROR": recipe.LARGEST_DQ_ERROR,
            "LARGEST_LSE": recipe.LARGEST_LSE,
            "SMALLEST_GRADIENT_SCALE": recipe.SMALLEST_GRADIENT_SCALE,
            "QUERY_RECORD_BYTES": QUERY_RECORD_BYTES,
            "BACKWARD_PARAMS_BYTES": ctypes.sizeof(BackwardParams),
        }

    def build(self) -> nvrtc.Binary:
        defines = [f"{name}={value}" for name, value in self.defines().items()]
        return nvrtc.build(f"backward/{self.backend}.cu", self.target, defines)


def backward_of(
    forward: Variant, card: Architecture, block_size: tuple[int, int] = (0, 0)
) -> BackwardVariant:
    """The kernels that differentiate a forward variant, in the configuration of `card`."""

    def variant(backend: str, tile: int, slots: int, row_tiles: int = 1) -> BackwardVariant:
        magic, turing = forward.config.magic_rounding, forward.config.turing
        config = Configuration(tile, tile, 16, slots, magic_rounding=magic, turing=turing)
        own: dict[str, Any] = {"backend": backend, "precision": Precision(), "config": config}
        own |= {"row_tiles": row_tiles, "shared_keys": forward.group_keys}
        return BackwardVariant(**vars(forward) | own)

    def fits(chosen: BackwardVariant) -> bool:
        """Whether an SM has the shared memory for eight warps. Each block takes a KiB more."""
        blocks = 256 // chosen.threads["attention"]
        return blocks * (chosen.shared_bytes + KIB) <= card.shared_memory + KIB

    if not any(side % 128 for side in block_size):
        if forward.warp_specialized:
            return variant("hopper", 128, 4)
        if forward.group_keys == 128:  # a tile is whole groups of keys
            return variant("mma", 128, 2)
    preferred = variant("mma", 64, 4), variant("mma", 64, 2), variant("mma", 64, 2, row_tiles=2)
    return next(filter(fits, preferred), variant("mma", 32, 2, row_tiles=2))


# Backward variants are slow to compile, so a few stand for all: every width, and every mask once.
_KINDS: tuple[tuple[int, dict[str, Any]], ...] = (
    (256, {}),
    (128, {}),
    (64, {}),
    (256, {"mask_dtype": torch.bool}),
    (128, {"mask_dtype": torch.bfloat16}),
    (64, {"dtypes": (torch.float32,) * 3, "aligned": False, "sparsity": "blocks"}),
)


def backward_variants(target: str) -> list[BackwardVariant]:
    """The variants of an architecture's best backend. Any other compiles on first use."""
    card = BY_TARGET[target]
    backend, found = card.backends[0], []
    for head_dim, inputs in _KINDS:
        config = choose(card, KernelSpec(backend, head_dim, Precision()))
        forward = Variant(card.target, backend, head_dim, Precision(), config, **inputs)
        found.append(backward_of(forward, card))
    return found
