"""The compile-time variants of the kernels in csrc/sparse."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ...core import recipe, sparsity
from ...core.sparsity import BINS, DIRECTION_SAMPLES, DIRECTIONS, MOST_PART_SAMPLES
from ...runtime import nvrtc
from .structs import fields
from .variants import Variant, dtype_name, size_assertions

# A block's threads. Those of the first kernels are macros; the others' follow from constants.
_CHOSEN_THREADS = {"sample": 512} | dict.fromkeys(
    ("project", "pool", "estimate", "probe", "choose"), 128
)
THREADS = (
    _CHOSEN_THREADS
    | dict.fromkeys(("find_directions", "take_probes"), DIRECTION_SAMPLES)
    | dict.fromkeys(("sum_errors", "threshold"), BINS)
)
MOST_THREADS = MOST_PART_SAMPLES // 2  # of `arrange` and `halve`, which partition tokens
_CONSTANTS = (
    "POOL",
    "DIRECTIONS",
    "DIRECTION_SAMPLES",
    "DIRECTION_ROUNDS",
    "FEATURE_RMS",
    "HALVING_ROUNDS",
    "TILT",
    "LIFT_SHARE",
    "LIFT_LIMIT",
    "VARIANCE_POWER",
    "VARIANCE_FLOOR",
    "VARIANCE_LIMIT",
    "BINS",
    "BINS_AN_OCTAVE",
    "LOWEST_PRIORITY_LOG2",
    "PROBES",
    "DENSE_ABOVE",
    "ROUNDING_FLOOR",
)


class SelectionParams(ctypes.Structure):
    """The selection kernels' one argument. csrc/sparse/params.cuh explains its fields."""

    __slots__ = ()
    _fields_ = fields("sparse/params.cuh", "SelectionArguments")


def partition_bytes(threads: int) -> int:
    """The dynamic shared memory of `arrange` and `halve`."""
    return 4 * BINS * (1 + threads // 32)


def element_bytes(head_dim: int) -> dict[str, int]:
    """The size of each struct in the scratch arrays. csrc/sparse/params.cuh asserts them all."""
    return {
        "Sample": (2 * DIRECTION_SAMPLES + 8) * head_dim + 16,
        "Directions": 2 * (DIRECTIONS + 1) * head_dim + 16,
        "Part": 8,
        "PoolTerms": 16,
        "Threshold": 16,
        "Sketch": 2 * DIRECTIONS * head_dim + 16,
        "PooledSketch": 2 * DIRECTIONS,
        "ProbeRecord": 16 + 2 * DIRECTIONS,
        "ProbeErrors": 4 * (BINS + 1),
    }


@dataclass(frozen=True)
class SelectionVariant:
    """One cubin. It serves every precision of the attention kernels with these blocks."""

    target: str
    head_dim: int  # padded
    cta_q: int
    dtypes: tuple[torch.dtype, ...]  # of Q, K and V
    aligned: bool

    @classmethod
    def serving(cls, variant: Variant) -> "SelectionVariant":
        cta_q = variant.config.cta_q
        return cls(variant.target, variant.head_dim, cta_q, variant.dtypes, variant.aligned)

    def __str__(self) -> str:
        dtypes = "+".join(dict.fromkeys(map(dtype_name, self.dtypes)))
        name = f"{self.target} select d{self.head_dim} {self.cta_q} {dtypes}"
        return name if self.aligned else f"{name} unaligned"

    @property
    def default(self) -> bool:
        return self.aligned and torch.float32 not in self.dtypes

    @property
    def kernels(self) -> dict[str, int]:
        """The kernels to load from the cubin, each with its largest dynamic shared memory."""
        partitioning = dict.fromkeys(("arrange", "halve"), partition_bytes(MOST_THREADS))
        return dict.fromkeys(THREADS, 0) | partitioning

    def build(self) -> nvrtc.Binary:
        defines = {
            "HEAD_DIM": self.head_dim,
            "CTA_Q": self.cta_q,
            **{f"{x}_TYPE": dtype_name(t) for x, t in zip("QKV", self.dtypes, strict=True)},
            "ALIGNED": int(self.aligned),
            **{name: getattr(sparsity, name) for name in _CONSTANTS},
            "SAMPLE_JITTER": recipe.SAMPLE_JITTER,
            "OUTLIER_LOG2": recipe.OUTLIER_LOG2,
            **{f"{kernel.upper()}_THREADS": count for kernel, count in _CHOSEN_THREADS.items()},
            "MOST_THREADS": MOST_THREADS,
            "PARAMS_BYTES": ctypes.sizeof(SelectionParams),
            "ASSERT_ELEMENT_SIZES": size_assertions(element_bytes(self.head_dim)),
        }
        options = [f"{name}={value}" for name, value in defines.items()]
        return nvrtc.build("sparse/select.cu", self.target, options)


def selection_variants(attention: Iterable[Variant]) -> list[SelectionVariant]:
    """The selection variants for these attention kernels' tiles, and each of their input types."""
    attention = list(attention)
    blocks = {(x.head_dim, x.config.cta_q) for x in attention if x.pooled}
    inputs = dict.fromkeys((x.target, x.dtypes, x.aligned) for x in attention)
    return [
        SelectionVariant(target, head_dim, cta_q, dtypes, aligned)
        for head_dim, cta_q in sorted(blocks)
        for target, dtypes, aligned in inputs
    ]
