"""The compile-time variants of the CUDA kernels."""

import ctypes
import math
from dataclasses import dataclass, replace

import torch

from ... import architectures, recipe
from ...architectures import Tiles
from ...recipe import Precision
from ...runtime import nvrtc
from .params import Params

COUNTERS_BYTES = 136
MERGE_ROWS = 8  # a block

_RECIPE_CONSTANTS = (
    "SAMPLES",
    "OUTLIER_LOG2",
    "QK_SPREAD_FLOOR",
    "V_SPREAD_FLOOR",
    "SPREAD_NOISE_LOG2",
    "UNEVEN_OVER_MEAN",
    "UNEVEN_OVER_MIN",
    "QK_SCALE_FLOOR",
    "V_SCALE_FLOOR",
    "MASKED_BIAS",
)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Variant:
    """One cubin: the pre-pass, an attention kernel and the merge of split keys."""

    target: str
    backend: str
    head_dim: int  # padded
    precision: Precision
    tiles: Tiles
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,) * 3  # of Q, K and V
    mask_dtype: torch.dtype | None = None
    mask_contiguous: bool = True
    mask_of_keys: bool = False  # bool, and the same for all queries of a KV head
    aligned: bool = True

    def __str__(self) -> str:
        words = [self.target, self.backend, f"d{self.head_dim}", str(self.precision)]
        words.append(f"{self.tiles.cta_q}x{self.tiles.cta_k}")
        words.append("+".join(dict.fromkeys(map(_name, self.dtypes))))
        if self.mask_dtype is not None:
            kind = "key" if self.mask_of_keys else _name(self.mask_dtype)
            words.append(f"{'' if self.mask_contiguous else 'strided-'}{kind}-mask")
        return " ".join(words if self.aligned else [*words, "unaligned"])

    @property
    def default(self) -> bool:
        """Whether this is what a model's call gets with no option set."""
        usual = self.aligned and self.mask_contiguous and torch.float32 not in self.dtypes
        return usual and self.precision == Precision()

    @property
    def group_keys(self) -> int:
        """CTA_SIZE: the keys that a block of the pre-pass takes at once, and that share a scale."""
        return 32 if self.head_dim == 256 else self.tiles.cta_k

    @property
    def tile_bytes(self) -> int:
        return self.tiles.cta_k * self.head_dim * (3 if self.precision.pv == "fp16" else 2)

    @property
    def tile_scales_bytes(self) -> int:
        return 16 * (self.tiles.cta_k // self.group_keys) + 4 * self.tiles.cta_k

    @property
    def channels_bytes(self) -> int:
        return (7 * 4 + 2) * self.head_dim

    @property
    def partial_bytes(self) -> int:
        return 4 * self.head_dim + 16

    @property
    def q_in_registers(self) -> bool:
        """Whether the mma.sync kernel holds Q in registers rather than in shared memory."""
        if self.backend != "mma" or self.head_dim < 256:
            return self.backend == "mma" and self.head_dim == 64
        # 16-bit V leaves Q no shared memory. Otherwise it pays where registers allow.
        return self.precision.pv == "fp16" or (self.target == "sm_90a" and not self.mask_dtype)

    @property
    def shared_bytes(self) -> int:
        """Dynamic shared memory. Each kernel asserts that this is enough."""
        stage, q = self.tile_bytes + self.tile_scales_bytes, self.tiles.cta_q * self.head_dim
        if self.backend == "hopper":
            return 1024 * (1 + math.ceil((q + self.tiles.stages * stage) / 1024))
        return self.tiles.stages * stage + (max(0, q - stage) if self.q_in_registers else q)

    @property
    def threads(self) -> dict[str, int]:
        """A block's threads, for each kernel."""
        producer = 128 if self.backend == "hopper" else 0
        return {
            "classify": 512,
            "statistics": 2 * self.head_dim,
            "quantize": self.group_keys * self.head_dim // 32,
            "attention": 32 * self.tiles.cta_q // self.tiles.warp_q + producer,
            "merge": MERGE_ROWS * self.head_dim // 8,
        }

    @property
    def quantize_blocks(self) -> int:
        """Blocks of quantize_kv that a multiprocessor surely holds, at 80 registers a thread."""
        lean = self.backend == "hopper" and self.aligned and torch.float32 not in self.dtypes[1:]
        return 768 // self.threads["quantize"] if lean else 1

    def defines(self) -> dict[str, object]:
        """The macros that csrc/config.cuh reads."""
        precision = self.precision
        return {
            "HEAD_DIM": self.head_dim,
            "CTA_Q": self.tiles.cta_q,
            "CTA_K": self.tiles.cta_k,
            "WARP_Q": self.tiles.warp_q,
            "STAGES": self.tiles.stages,
            "CTA_SIZE": self.group_keys,
            **{f"{kernel.upper()}_THREADS": count for kernel, count in self.threads.items()},
            "QUANTIZE_BLOCKS": self.quantize_blocks,
            "Q_IN_REGISTERS": int(self.q_in_registers),
            **{f"{x}_TYPE": _name(dtype) for x, dtype in zip("QKV", self.dtypes, strict=True)},
            "MASK_TYPE": _name(self.mask_dtype or torch.bool),
            "HAS_MASK": int(self.mask_dtype is not None),
            "MASK_CONTIGUOUS": int(self.mask_contiguous),
            "MASK_OF_KEYS": int(self.mask_of_keys),
            "ALIGNED": int(self.aligned),
            "QK_FORMAT": precision.qk,
            "PV_FORMAT": precision.pv,
            "ACCUMULATION": precision.accum.replace("+", "_"),
            "QK_LIMIT": recipe.QK_LIMIT[precision.qk],
            "P_LIMIT": recipe.P_LIMIT[precision.pv],
            "P_LIMIT_LOG2": math.log2(recipe.P_LIMIT[precision.pv]),
            "V_CENTRING": recipe.V_CENTRING[precision.pv],
            "V_LIMIT": recipe.V_LIMIT[precision.pv],
            **{name: getattr(recipe, name) for name in _RECIPE_CONSTANTS},
            "PARAMS_BYTES": ctypes.sizeof(Params),
            "TILE_BYTES": self.tile_bytes,
            "TILE_SCALES_BYTES": self.tile_scales_bytes,
            "CHANNELS_BYTES": self.channels_bytes,
            "PARTIAL_BYTES": self.partial_bytes,
            "COUNTERS_BYTES": COUNTERS_BYTES,
            "SHARED_BYTES": self.shared_bytes,
        }

    def build(self) -> nvrtc.Binary:
        defines = [f"{name}={value}" for name, value in self.defines().items()]
        return nvrtc.build(f"qattn/{self.backend}.cu", self.target, defines)


def variants(target: str) -> list[Variant]:
    """Every kernel, width and precision of an architecture, and each kind of input once a width."""
    if target not in architectures.TARGETS:
        raise ValueError(f"arch must be one of {architectures.TARGETS}, got {target!r}")
    found = []
    for capability, architecture in architectures.ARCHITECTURES.items():
        if architecture.target != target:
            continue
        for backend in architecture.backends:
            for head_dim in recipe.HEAD_DIMS:
                for precision in architectures.precisions(capability):
                    for causal in (False, True):
                        tiles = architectures.tiles(
                            architecture, backend, head_dim, precision, causal
                        )
                        found.append(Variant(target, backend, head_dim, precision, tiles))
    inputs = [other for variant in found if variant.default for other in _other_inputs(variant)]
    return list(dict.fromkeys(found + inputs))


def _other_inputs(variant: Variant) -> list[Variant]:
    return [
        replace(variant, dtypes=(torch.float16,) * 3),
        replace(variant, mask_dtype=torch.bool),
        replace(variant, mask_dtype=torch.bool, mask_of_keys=True),
        replace(variant, mask_dtype=torch.bfloat16),
        replace(
            variant,
            dtypes=(torch.float32, torch.float16, torch.float32),
            mask_dtype=torch.float32,
            mask_contiguous=False,
            aligned=False,
        ),
    ]
