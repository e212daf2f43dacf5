"""The compile-time variants of the CUDA kernels."""

import ctypes
import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from ...core import architectures, recipe
from ...core.architectures import ARCHITECTURES, Architecture
from ...core.problem import Problem
from ...core.recipe import LINEAR, Precision
from ...core.sparsity import POOL
from ...runtime import nvrtc
from ..features import features_of
from .configuration import Configuration, KernelSpec, choose
from .structs import Params

MERGE_ROWS = 8  # queries that a block of merge_splits takes
# What bounds the tiles under a density or a budget. Blocks of 192 queries err a tenth more.
POOLED_BLOCKS = (128, 128)
_BFLOAT16 = (torch.bfloat16,) * 3

_RECIPE_CONSTANTS = (
    "SAMPLES",
    "SAMPLE_JITTER",
    "OUTLIER_LOG2",
    "PEAK_LOG2",
    "QK_SPREAD_FLOOR",
    "V_SPREAD_FLOOR",
    "SPREAD_NOISE_LOG2",
    "UNEVEN_OVER_MEAN",
    "UNEVEN_OVER_MIN",
    "QK_SCALE_FLOOR",
    "V_SCALE_FLOOR",
    "MASKED_BIAS",
    "SKIPPED_BIAS",
    "UNCENTRED_GROWTH",
    "LINEAR_TOP",
    "LINEAR_OCTAVES",
    "LINEAR_NORM_MARGIN",
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def size_assertions(sizes: dict[str, int]) -> str:
    return "".join(f"static_assert(sizeof({kind})=={size});" for kind, size in sizes.items())


@dataclass(frozen=True)
class Variant:
    """One cubin: the pre-pass, an attention kernel and the merge of KV splits."""

    target: str
    backend: str
    head_dim: int  # padded
    precision: Precision
    config: Configuration
    dtypes: tuple[torch.dtype, ...] = _BFLOAT16  # of Q, K and V
    mask_dtype: torch.dtype | None = None
    mask_contiguous: bool = True
    mask_of_keys: bool = False  # bool, and the same for all queries of a KV head
    aligned: bool = True
    sparsity: str | None = None  # "blocks" for a block mask; "pools" under a density or a budget

    def __str__(self) -> str:
        words = [self.target, self.backend, f"d{self.head_dim}", str(self.precision)]
        words.append(str(self.config))
        words.append("+".join(dict.fromkeys(map(dtype_name, self.dtypes))))
        if self.mask_dtype is not None:
            kind = "key" if self.mask_of_keys else dtype_name(self.mask_dtype)
            words.append(f"{'' if self.mask_contiguous else 'strided-'}{kind}-mask")
        if self.sparsity:
            words.append(self.sparsity)
        return " ".join(words if self.aligned else [*words, "unaligned"])

    @property
    def default(self) -> bool:
        """Whether a model's call gets this with no precision set, or it is a plain linear call."""
        if self.precision == LINEAR:
            unmasked = not self.mask_dtype and self.sparsity != "blocks"
            return self.aligned and self.dtypes == _BFLOAT16 and unmasked
        usual = self.aligned and self.mask_contiguous and torch.float32 not in self.dtypes
        return usual and self.precision == Precision()

    @property
    def warp_specialized(self) -> bool:
        return features_of(self.backend).warp_specialized

    @property
    def pooled(self) -> bool:
        return self.sparsity == "pools"

    @property
    def group_keys(self) -> int:
        return POOL if self.pooled else recipe.group_keys(self.head_dim, self.config.cta_k)

    @property
    def wide_scales(self) -> bool:
        """Whether V's scales by key are floats. Wider heads lack the shared memory or registers."""
        return self.head_dim == 64

    @property
    def element_bytes(self) -> dict[str, int]:
        """The size of each type in the workspace. csrc/params.cuh asserts them all."""
        keys, head_dim = self.config.cta_k, self.head_dim
        return {
            "Tile": keys * head_dim * (3 if self.precision.pv == "fp16" else 2),
            "TileScales": 16 * keys // self.group_keys + (10 if self.wide_scales else 6) * keys,
            "Channels": (7 * 4 + 2) * head_dim,
            "Coverage": 1,
            "KeyBits": keys // 8,
            "Partial": 4 * head_dim + 16,
            "Counters": 136,
            "u32": 4,
            "int": 4,
        }

    @property
    def shared_bytes(self) -> int:
        """Dynamic shared memory. Each kernel asserts that this is enough."""
        tile, scales = self.element_bytes["Tile"], self.element_bytes["TileScales"]
        stages, q = self.config.stages, self.config.cta_q * self.head_dim
        if self.warp_specialized:  # barriers and scales, then the aligned tiles
            return 1024 * math.ceil((512 + stages * scales) / 1024) + q + stages * tile
        stage = tile + scales
        return stages * stage + (max(0, q - stage) if self.config.q_in_registers else q)

    @property
    def attention_blocks(self) -> int:
        """Blocks of the attention kernel that an SM surely holds."""
        return 2 if self.warp_specialized and self.config.cta_q == 64 else 1

    @property
    def threads(self) -> dict[str, int]:
        """A block's threads, for each kernel."""
        producer = 128 if self.warp_specialized else 0
        return {
            "classify": 512,
            "statistics": 2 * self.head_dim,
            "quantize": self.group_keys * self.head_dim // 32,
            "attention": 32 * self.config.cta_q // self.config.warp_q + producer,
            "merge": MERGE_ROWS * self.head_dim // 8,
        }

    @property
    def kernels(self) -> dict[str, int]:
        """The kernels to load from the cubin, each with its dynamic shared memory."""
        own = {"quantize_kv": 0, f"{self.backend}_attention": self.shared_bytes, "merge_splits": 0}
        return self._common_kernels | own

    @property
    def _common_kernels(self) -> dict[str, int]:
        """The kernels that the backward pass runs too."""
        masked = self.mask_dtype or self.sparsity == "blocks"
        return {"statistics": 0} | ({"classify_mask": 0} if masked else {})

    @property
    def has_lean_prepass(self) -> bool:
        """Whether the pre-pass is Hopper's, and reads K and V as 16-bit vectors."""
        return self.warp_specialized and self.aligned and torch.float32 not in self.dtypes[1:]

    @property
    def quantize_blocks(self) -> int:
        """Blocks of quantize_kv that an SM surely holds, at 80 registers a thread or at 128."""
        # An order of the keys needs more, as do the linear softmax's norms at head_dim 64.
        needs_more = self.pooled or (self.precision.softmax == "linear" and self.head_dim == 64)
        threads = 512 if needs_more else 768
        return threads // self.threads["quantize"] if self.has_lean_prepass else 1

    def defines(self) -> dict[str, object]:
        """The macros that csrc/config.cuh reads."""
        precision = self.precision
        return {
            "HEAD_DIM": self.head_dim,
            "CTA_Q": self.config.cta_q,
            "CTA_K": self.config.cta_k,
            "WARP_Q": self.config.warp_q,
            "STAGES": self.config.stages,
            "CTA_SIZE": self.group_keys,
            **{f"{kernel.upper()}_THREADS": count for kernel, count in self.threads.items()},
            "ATTENTION_BLOCKS": self.attention_blocks,
            "PING_PONG": int(self.config.ping_pong),
            "QUANTIZE_BLOCKS": self.quantize_blocks,
            "WIDE_SCALES": int(self.wide_scales),
            "Q_IN_REGISTERS": int(self.config.q_in_registers),
            **{f"{x}_TYPE": dtype_name(dtype) for x, dtype in zip("QKV", self.dtypes, strict=True)},
            "MASK_TYPE": dtype_name(self.mask_dtype or torch.bool),
            "HAS_ATTN_MASK": int(self.mask_dtype is not None),
            "HAS_BLOCK_MASK": int(self.sparsity == "blocks"),
            "POOLED": int(self.pooled),
            "MASK_CONTIGUOUS": int(self.mask_contiguous),
            "MASK_OF_KEYS": int(self.mask_of_keys),
            "ALIGNED": int(self.aligned),
            "QK_FORMAT": precision.qk,
            "PV_FORMAT": precision.pv,
            "ACCUMULATION": precision.accum.replace("+", "_"),
            "LINEAR_SOFTMAX": int(precision.softmax == "linear"),
            "LINEAR_HEADROOM_LOG2": math.log2(recipe.P_LIMIT["int8"] / recipe.LINEAR_TOP),
            "AS_TURING": int(self.config.turing),
            "MAGIC_ROUNDING": int(self.config.magic_rounding),
            "QK_LIMIT": recipe.QK_LIMIT[precision.qk],
            "COARSE_SCALE": recipe.coarse_scale(self.head_dim, precision.qk),
            "P_LIMIT": recipe.P_LIMIT[precision.pv],
            "P_LIMIT_LOG2": math.log2(recipe.P_LIMIT[precision.pv]),
            "V_CENTRING": recipe.V_CENTRING[precision.pv],
            "V_LIMIT": recipe.V_LIMIT[precision.pv],
            **{name: getattr(recipe, name) for name in _RECIPE_CONSTANTS},
            "PARAMS_BYTES": ctypes.sizeof(Params),
            "ASSERT_ELEMENT_SIZES": size_assertions(self.element_bytes),
            "SHARED_BYTES": self.shared_bytes,
        }

    def build(self) -> nvrtc.Binary:
        nvrtc.require(oldest_nvrtc(self.backend, self.precision), f"{self.precision} on mma.sync")
        defines = [f"{name}={value}" for name, value in self.defines().items()]
        return nvrtc.build(f"qattn/{self.backend}.cu", self.target, defines)


def oldest_nvrtc(backend: str, precision: Precision) -> tuple[int, int]:
    fp16_sums_of_fp8 = precision.pv == "fp8" and precision.accum != "fp32"
    on_mma_sync = not features_of(backend).warp_specialized
    return nvrtc.FP16_SUMS_OF_FP8 if on_mma_sync and fp16_sums_of_fp8 else nvrtc.OLDEST


def variant_for(
    problem: Problem,
    backend: str,
    precision: Precision,
    gpu: Architecture,
    card: Architecture | None = None,
) -> Variant:
    """What `gpu` compiles for a call, in its own configuration or in that of `card`."""
    head_dim = recipe.padded_head_dim(problem.head_dim)
    mask = None if problem.selects else problem.mask_kind  # selection reads the mask
    masked = bool(mask or problem.block_mask or problem.selects)
    blocks = POOLED_BLOCKS if problem.selects else problem.block_size
    kernel = KernelSpec(backend, head_dim, precision, problem.causal, masked, blocks)
    inputs = (problem.q, problem.k, problem.v)
    return Variant(
        gpu.target,
        backend,
        head_dim,
        precision,
        choose(card or gpu, kernel),
        dtypes=tuple(x.dtype for x in inputs),
        mask_dtype=None if mask is None else mask.dtype,
        mask_contiguous=mask is None or mask.contiguous,
        mask_of_keys=mask is not None and mask.of_keys,
        aligned=problem.aligned,
        sparsity="pools" if problem.selects else "blocks" if problem.block_mask else None,
    )


# Each kind of input besides the usual one.
_OTHER_INPUTS: tuple[dict[str, Any], ...] = (
    {"dtypes": (torch.float16,) * 3},
    {"mask_dtype": torch.bool},
    {"mask_dtype": torch.bool, "mask_of_keys": True},
    {"mask_dtype": torch.bfloat16},
    {"sparsity": "blocks"},
    {"sparsity": "pools"},
    {
        "dtypes": (torch.float32, torch.float16, torch.float32),
        "mask_dtype": torch.float32,
        "mask_contiguous": False,
        "aligned": False,
    },
)
# Those that change what the linear softmax is given: keys left out, a bias, and pooled keys.
_LINEAR_INPUTS: tuple[dict[str, Any], ...] = (
    {"mask_dtype": torch.bool, "mask_of_keys": True},
    {"mask_dtype": torch.bfloat16},
    {"sparsity": "pools"},
)


def variants(target: str) -> list[Variant]:
    """Every kernel, width and precision of an architecture, and each kind of input once a width."""
    if target not in architectures.TARGETS:
        raise ValueError(f"arch must be one of {architectures.TARGETS}, got {target!r}")
    gpu = architectures.BY_TARGET[target]
    capability = next(key for key, row in ARCHITECTURES.items() if row == gpu)
    kinds: list[tuple[Precision, dict[str, Any]]] = [
        *((precision, {}) for precision in architectures.precisions(capability)),
        *((Precision(), inputs) for inputs in _OTHER_INPUTS),
        *((LINEAR, inputs) for inputs in _LINEAR_INPUTS),
    ]
    found = []
    for backend, head_dim, (precision, inputs), causal in product(
        gpu.backends, recipe.HEAD_DIMS, kinds, (False, True)
    ):
        masked = "mask_dtype" in inputs or "sparsity" in inputs
        blocks = POOLED_BLOCKS if "sparsity" in inputs else (0, 0)
        kernel = KernelSpec(backend, head_dim, precision, causal, masked, blocks)
        config = choose(gpu, kernel)
        found.append(Variant(gpu.target, backend, head_dim, precision, config, **inputs))
    return list(dict.fromkeys(found))
