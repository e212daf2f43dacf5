// The variant being compiled. sageattn256/backends/cuda/variants.py defines the macros.
#pragma once
#include "types.cuh"

constexpr int kDim = HEAD_DIM;  // padded
constexpr int kCtaQ = CTA_Q, kCtaK = CTA_K, kWarpQ = WARP_Q, kStages = STAGES;

// The keys that may share a scale. A block of the pre-pass quantizes one such group at a time.
constexpr int kGroupKeys = CTA_SIZE;
constexpr int kGroups = kCtaK / kGroupKeys;
static_assert(kGroupKeys % 32 == 0 && kCtaK % kGroupKeys == 0, "a tile is whole groups of 32 keys");
static_assert(kCtaK <= 128, "a longer tile could overflow an fp16 accumulator");

using QType = Q_TYPE;  // also the output's
using KType = K_TYPE;
using VType = V_TYPE;
using MaskType = MASK_TYPE;
constexpr bool kBoolMask = kSame<MaskType, bool>;
constexpr bool kHasAttnMask = HAS_ATTN_MASK, kHasBlockMask = HAS_BLOCK_MASK;
constexpr bool kHasMask = kHasAttnMask || kHasBlockMask;
// With `density` or `max_error`, tokens are read in another order, and pooled keys follow the keys'
// own. A group is then a pool, and a block of queries gathers its tiles from a list of groups.
constexpr bool kPooled = POOLED;
static_assert(!kPooled || !kHasMask, "selection reads the mask, and says which keys it hides");
constexpr bool kHidesKeys = kHasMask || kPooled;   // Params::unmasked() tells which
constexpr bool kMaskContiguous = MASK_CONTIGUOUS;  // along the keys
// A bool mask that is the same for all queries of a KV head travels in the keys' scales, and the
// attention kernel never reads it.
constexpr bool kMaskOfKeys = MASK_OF_KEYS || kPooled;
constexpr bool kReadsMask = (kHasAttnMask && !kMaskOfKeys) || kPooled;

constexpr Format kQkFormat = Format::QK_FORMAT;
constexpr Accumulation kAccumulation = Accumulation::ACCUMULATION;
// 8-bit integer V is stored plus 128. P times V is then never negative and below 2^24, and such
// an integer's bits already are a float: itself times 2^-149. Merging it needs no conversion.
constexpr bool kIntegerPv = Format::PV_FORMAT == Format::int8;
constexpr Format kPvFormat = kIntegerPv ? Format::uint8 : Format::PV_FORMAT;
constexpr float kVOffset = kIntegerPv ? 128 : 0;
constexpr int kPvBytes = kPvFormat == Format::fp16 ? 2 : 1;
constexpr bool kHalfProduct = kAccumulation != Accumulation::fp32;
constexpr bool kLinear = LINEAR_SOFTMAX;  // see qattn/linear.cuh
static_assert(!kLinear || (kIntegerPv && kQkFormat == Format::int8), "the linear softmax is INT8");
static_assert(!(kIntegerPv && kHalfProduct), "integer PV accumulates in int32");

// sageattn256/core/recipe.py explains these.
constexpr float kQkLimit = QK_LIMIT, kPLimit = P_LIMIT, kVLimit = V_LIMIT;
constexpr float kPLimitLog2 = P_LIMIT_LOG2;
constexpr int kSamples = SAMPLES, kSampleJitter = SAMPLE_JITTER;
constexpr float kOutlierLog2 = OUTLIER_LOG2, kPeakLog2 = PEAK_LOG2, kVCentring = V_CENTRING;
constexpr float kQkSpreadFloor = QK_SPREAD_FLOOR, kVSpreadFloor = V_SPREAD_FLOOR;
constexpr float kSpreadNoiseLog2 = SPREAD_NOISE_LOG2;
constexpr float kUnevenOverMean = UNEVEN_OVER_MEAN, kUnevenOverMin = UNEVEN_OVER_MIN;
constexpr float kQkScaleFloor = QK_SCALE_FLOOR, kVScaleFloor = V_SCALE_FLOOR;
constexpr float kMaskedBias = MASKED_BIAS, kSkippedBias = SKIPPED_BIAS;
constexpr float kUncentredGrowth = UNCENTRED_GROWTH;
constexpr float kLinearTop = LINEAR_TOP, kLinearHeadroomLog2 = LINEAR_HEADROOM_LOG2;
constexpr float kLinearNormMargin = LINEAR_NORM_MARGIN, kLinearOctaves = LINEAR_OCTAVES;
constexpr float kCoarseScale = COARSE_SCALE * kLog2E;  // Q's scales take logits to log2
