"""The number formats of a call, and the constants that every backend quantizes by."""

from dataclasses import dataclass

BACKENDS = ("hopper", "mma", "triton", "reference")
QK_DTYPES = ("int8", "fp8")
PV_DTYPES = ("int8", "fp8", "fp16")
ACCUMULATORS = ("fp32", "fp16+fp32", "fp16")
SOFTMAXES = ("exact", "linear")
_ACCUMULATOR_ALIASES = {"fp32+fp32": "fp32", "fp32+fp16": "fp16+fp32"}

HEAD_DIMS = (64, 128, 256)  # other widths are padded with zeros to the next of these

# The largest magnitude that each format is scaled to. With float P and V, a tile of 128 keys
# sums to at most 128 * 64 * 7 = 57344, which an fp16 accumulator holds.
QK_LIMIT = {"int8": 127.0, "fp8": 448.0}
P_LIMIT = {"int8": 255.0, "fp8": 64.0, "fp16": 64.0}
V_LIMIT = {"int8": 127.0, "fp8": 7.0, "fp16": 7.0}

SAMPLES = 64  # tokens a head that the channel statistics are taken from
SAMPLE_JITTER = 157  # odd; keeps the sample off the same few columns of an image
OUTLIER_LOG2 = 2.0  # a sampled token this many doublings above the typical one is left out
# A channel's spread also covers its largest sampled value. For that, a token counts as at most this
# many doublings above the typical one, or the largest token's noise would set every spread.
PEAK_LOG2 = 0.5
# A channel of V loses its mean only if that is this share of its mean magnitude: a smaller one may
# be the sample's noise. Floats are finest near zero, so for FP8 it must all but never cross zero.
V_CENTRING = {"int8": 0.5, "fp8": 0.99, "fp16": 0.5}
# A key stays uncentred if centring would make its value this many times larger, as it would a
# sink's. The mean is then added back by the other keys' share of the weight.
UNCENTRED_GROWTH = 2.0
# A channel that is small in the sample may be large elsewhere, so its spread is floored at this
# share of the mean spread.
QK_SPREAD_FLOOR = 1 / 128
V_SPREAD_FLOOR = 1 / 16
SPREAD_NOISE_LOG2 = 0.3  # spreads are drawn this far towards their mean, against sampling noise
# A group of keys shares a scale, unless its largest token exceeds its mean or its smallest one
# by these factors. Then each key gets its own.
UNEVEN_OVER_MEAN = 3.0
UNEVEN_OVER_MIN = 8.0
QK_SCALE_FLOOR = 2.0**-120
V_SCALE_FLOOR = 2.0**-40
# A logit to which rounding Q and K would add more noise than this is coarse, and is taken from the
# inputs instead. Gaussian data stay about five times below.
COARSE_NOISE = 0.08
# A key with at most this bias from every query counts as masked: it shapes no mean or shared scale.
# Models pad with anything from -100 to -inf. The bias itself is still added exactly.
MASKED_BIAS = -50.0
# A tile with at most this bias is skipped, if every row has a key above half of it.
SKIPPED_BIAS = -60000.0  # float16's lowest is -65504

# The linear softmax takes 2^x as linear between whole x, which errs by -4% to +2% about its mean. A
# tile's largest weight becomes this P, where that error is zero.
LINEAR_TOP = 224.0
# Its integer wraps for a logit more than 134.75 octaves below the tile's largest. It serves only
# where the norms of Q and K bound that distance by this.
LINEAR_OCTAVES = 133.0
LINEAR_NORM_MARGIN = 1.14  # rounding may lengthen a token by 6.3%, and their product by twice that

# A KV head's gradients are worked out again from the inputs if any of its logits may be coarse, or:
# - the error of its dQ is estimated above this, from what its rows of dS fail to sum to;
LARGEST_DQ_ERROR = 0.055
# - a row with a gradient has an LSE of more than this magnitude, whose rounding would show in P;
LARGEST_LSE = 2.0**17
# - dO's scales, or their products with the others', are below this. A long row's weights would
#   then reach QK_SCALE_FLOOR.
SMALLEST_GRADIENT_SCALE = 2.0**-95


@dataclass(frozen=True)
class Precision:
    """The format of Q and K, that of P and V, their product's accumulator, and the softmax."""

    qk: str = "int8"
    pv: str = "int8"
    accum: str = "fp32"
    softmax: str = "exact"  # or "linear", for INT8 Q, K and P

    def __str__(self) -> str:
        return f"{self.qk}/{self.pv}/{self.accum}" + "/linear" * (self.softmax == "linear")

    def options(self) -> dict[str, str]:
        """The keywords that ask `sageattn` for this precision."""
        formats = {"qk_dtype": self.qk, "pv_dtype": self.pv, "pv_accum_dtype": self.accum}
        return formats | {"softmax": self.softmax}


LINEAR = Precision(softmax="linear")  # the only precision with that softmax
PRECISIONS = (
    *(
        Precision(qk, pv, accum)
        for qk in QK_DTYPES
        for pv in PV_DTYPES
        for accum in ACCUMULATORS
        if pv != "int8" or accum == "fp32"
    ),
    LINEAR,
)


def padded_head_dim(head_dim: int) -> int:
    return next(width for width in HEAD_DIMS if width >= head_dim)


def group_keys(head_dim: int, tile_keys: int) -> int:
    """The keys that may share a scale."""
    return 32 if head_dim > 128 else tile_keys


def coarse_scale(head_dim: int, qk_dtype: str) -> float:
    """A logit is coarse where its query's scale times its key's times `scale` exceeds this."""
    # Each channel of either side errs by 1 / sqrt(12) of a step, and meets about 40 of the other.
    for_int8 = COARSE_NOISE / (40 * (padded_head_dim(head_dim) / 6) ** 0.5)
    # FP8 errs more on tokens of the same size, so their limit is half as large.
    return for_int8 if qk_dtype == "int8" else for_int8 * (127 / QK_LIMIT[qk_dtype]) ** 2 / 2


def check_options(
    *,
    backend: str | None = None,
    qk_dtype: str | None = None,
    pv_dtype: str | None = None,
    pv_accum_dtype: str | None = None,
    softmax: str | None = None,
) -> None:
    """Raise ValueError for options that no device could take."""
    if isinstance(backend, str) and backend.startswith("mma:"):  # another card's configuration
        backend = "mma"
    for name, value, choices in (
        ("backend", backend, BACKENDS),
        ("qk_dtype", qk_dtype, QK_DTYPES),
        ("pv_dtype", pv_dtype, PV_DTYPES),
        ("pv_accum_dtype", pv_accum_dtype, (*ACCUMULATORS, *_ACCUMULATOR_ALIASES)),
        ("softmax", softmax, SOFTMAXES),
    ):
        if value is not None and value not in choices:
            raise ValueError(f"{name} must be None or one of {choices}, got {value!r}")
    if pv_dtype == "int8" and _accumulator(pv_accum_dtype) != "fp32":
        raise ValueError(
            f"pv_accum_dtype={pv_accum_dtype!r} needs pv_dtype 'fp8' or 'fp16', got 'int8', "
            "which sums exactly in int32 and merges in fp32"
        )


def resolve(
    qk_dtype: str | None,
    pv_dtype: str | None,
    pv_accum_dtype: str | None,
    softmax: str | None,
    has_fp8: bool,
) -> Precision:
    """Fill in the defaults of checked options."""
    accum = _accumulator(pv_accum_dtype)
    if pv_dtype is None:
        pv_dtype = "int8" if accum == "fp32" else "fp8" if has_fp8 else "fp16"
    return Precision(qk_dtype or "int8", pv_dtype, accum, softmax or "exact")


def _accumulator(name: str | None) -> str:
    return "fp32" if name is None else _ACCUMULATOR_ALIASES.get(name, name)
