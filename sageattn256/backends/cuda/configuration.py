"""The tiles and pipeline of the forward attention kernels, by card, head_dim and precision.

backward_variants.py chooses those of the backward pass, and calibration.py may override these.
"""

from dataclasses import dataclass, replace

from ...core.architectures import TURING, Architecture
from ...core.recipe import Precision, group_keys
from ..features import features_of


@dataclass(frozen=True)
class Configuration:
    """A block attends from `cta_q` queries, `warp_q` a warp, to `cta_k` keys at a time."""

    cta_q: int
    cta_k: int
    warp_q: int
    stages: int  # key tiles in shared memory
    q_in_registers: bool = False  # mma.sync only; else Q is read from shared memory for each tile
    ping_pong: bool = False  # mma.sync only: half the warps run half a tile behind the others
    magic_rounding: bool = False  # P is rounded by float arithmetic, and not converted
    turing: bool = False  # only the instructions that Turing has

    def __str__(self) -> str:
        flags = "r" * self.q_in_registers + "p" * self.ping_pong
        flags += "m" * self.magic_rounding + "t" * self.turing
        return f"{self.cta_q}x{self.cta_k}w{self.warp_q}s{self.stages}{flags}"


@dataclass(frozen=True)
class KernelSpec:
    """The attention kernel that a configuration is chosen for."""

    backend: str
    head_dim: int  # padded
    precision: Precision
    causal: bool = False
    masked: bool = False  # by any kind of mask, or by selection
    block_size: tuple[int, int] = (0, 0)  # of a block mask


def choose(card: Architecture, kernel: KernelSpec) -> Configuration:
    return _within_blocks(_for_dense_call(card, kernel), kernel)


def _within_blocks(chosen: Configuration, kernel: KernelSpec) -> Configuration:
    """Tiles that divide a block mask's blocks, so that each is skipped or computed as a whole."""
    rows, keys = kernel.block_size
    # The backward pass's tiles are square, and must hold the keys that share a scale here.
    if keys % chosen.cta_k or rows % group_keys(kernel.head_dim, chosen.cta_k):
        chosen = replace(chosen, cta_k=64)
    if rows % chosen.cta_q == 0:
        return chosen
    if rows % 128 == 0:
        return replace(chosen, cta_q=128)
    if not features_of(kernel.backend).warp_specialized:
        return replace(chosen, cta_q=64, warp_q=16, ping_pong=False)
    # Two such blocks share an SM and its shared memory.
    if kernel.head_dim == 256:
        return Configuration(64, 64, 16, 2)
    return replace(chosen, cta_q=64, stages=3)


def _for_dense_call(card: Architecture, kernel: KernelSpec) -> Configuration:
    if features_of(kernel.backend).warp_specialized:
        return _hopper(kernel)
    chosen = _turing(kernel) if card == TURING else _mma(card, kernel)
    # These cards convert a float to an integer on the unit that also takes the exponentials.
    slow_conversion = card.target in ("sm_75", "sm_80")
    return replace(chosen, magic_rounding=slow_conversion and kernel.precision.pv == "int8")


def _hopper(kernel: KernelSpec) -> Configuration:
    # 16-bit V doubles P's registers and V's shared memory.
    cta_k = 64 if kernel.precision.pv == "fp16" else 128
    if kernel.head_dim == 256:
        return Configuration(128, cta_k, 16, 3)
    return Configuration(192, cta_k, 16, 4)


def _mma(card: Architecture, kernel: KernelSpec) -> Configuration:
    # A mask needs registers, and so do 16-bit P and V.
    has_spare_registers = kernel.precision.pv == "int8" and not kernel.masked
    if kernel.head_dim == 64:
        if has_spare_registers:
            return Configuration(128, 128, 32, 2)
        return Configuration(128, 64, 32, 2, q_in_registers=True)
    if kernel.head_dim == 128:
        if kernel.precision.accum == "fp16+fp32":
            return Configuration(128, 64, 16, 2) if kernel.causal else Configuration(128, 32, 32, 2)
        return Configuration(128, 64, 32, 2)
    # 16-bit V leaves Q no shared memory. Otherwise sm120's code is a few registers short for it.
    has_spare_registers &= card.target != "sm_120"
    q_in_registers = has_spare_registers or kernel.precision.pv == "fp16"
    if card.target == "sm_90a":  # two such blocks fit an SM
        return Configuration(64, 64, 16, 2, q_in_registers)
    return Configuration(128, 64, 16, 2, q_in_registers, ping_pong=True)  # one fills an SM


def _turing(kernel: KernelSpec) -> Configuration:
    """Turing's copies are synchronous, so a second block an SM must hide them, or ping-pong."""
    if kernel.head_dim == 256:
        return Configuration(128, 32, 16, 2, q_in_registers=True, ping_pong=True, turing=True)
    cta_k = 64 if kernel.head_dim == 64 else 32
    return Configuration(128, cta_k, 32, 2, q_in_registers=True, turing=True)


# The configurations that `calibrate` tries. They trade warps per SM against K and V loads per MMA.
_CANDIDATES = {
    64: (
        Configuration(128, 32, 32, 2, q_in_registers=True),
        Configuration(128, 64, 32, 2, q_in_registers=True),
        Configuration(64, 128, 16, 2, q_in_registers=True),
        Configuration(64, 64, 16, 2, q_in_registers=True),
        Configuration(128, 128, 16, 2, q_in_registers=True, ping_pong=True),
    ),
    128: (
        Configuration(128, 32, 32, 2, q_in_registers=True),
        Configuration(256, 32, 32, 2, ping_pong=True),
        Configuration(256, 64, 32, 2, ping_pong=True),
        Configuration(64, 64, 16, 2, q_in_registers=True),
        Configuration(128, 64, 16, 2, q_in_registers=True, ping_pong=True),
        Configuration(128, 128, 16, 2, q_in_registers=True, ping_pong=True),
    ),
    256: (
        Configuration(128, 64, 16, 2),
        Configuration(128, 64, 16, 2, ping_pong=True),
        Configuration(128, 64, 16, 2, q_in_registers=True, ping_pong=True),
        Configuration(64, 64, 16, 2, q_in_registers=True),
        Configuration(64, 32, 16, 2, q_in_registers=True),
        Configuration(128, 32, 16, 3, q_in_registers=True),
    ),
}


def candidates(card: Architecture, head_dim: int, softmax: str = "exact") -> list[Configuration]:
    """Configurations of the INT8 mma.sync kernel, the card's own first. Some may not fit it."""
    own = choose(card, KernelSpec("mma", head_dim, Precision(softmax=softmax)))
    others = (
        replace(other, magic_rounding=own.magic_rounding, turing=own.turing)
        for other in _CANDIDATES[head_dim]
    )
    return list(dict.fromkeys([own, replace(own, magic_rounding=not own.magic_rounding), *others]))
