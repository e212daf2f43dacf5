// O, the running sum of P times V over tiles, for a thread's two rows.
//
// Each tile's product starts from zero and is added here: integer products have a scale for each
// tile, and Hopper's FP8 accumulator drifts over long sums. A tile calls check_max(),
// add_general() if Softmax::general() made it, begin_tile(), then accumulate() for each chunk of
// channels. After normalize(), mean(i) is the weighted mean of quantized V, and the sum of the
// weights is row_sum * exp2(row_max) / kPLimit.
#pragma once
#include "qattn/softmax.cuh"

// A row that sees no key gives zeros, as in torch.
DEVICE float inverse_of_sum(float row_sum) { return row_sum == 0 ? 0 : ptx::reciprocal(row_sum); }

// The online softmax's state.
struct RowSums {
  float row_max[2] = {-kFloatMax, -kFloatMax};
  float row_sum[2] = {};  // one thread's share, until normalize()
  // The uncentred keys' part of the row sum. To save a register, a lane keeps one row's, in full.
  float uncentred_sum = 0;

  static DEVICE int own_row() { return ptx::opaque(threadIdx.x) % 2; }
  DEVICE float uncentred_sum_of(int r) const {
    return __shfl_sync(kWholeWarp, uncentred_sum, r, 2);
  }

  // Returns the factor that this puts on all sums.
  DEVICE float raise_max(int r, float candidate) {
    const float new_max = fmaxf(row_max[r], candidate), rescale = ptx::exp2(row_max[r] - new_max);
    row_max[r] = new_max, row_sum[r] *= rescale;
    if (r == own_row()) uncentred_sum *= rescale;
    return rescale;
  }
  DEVICE float weight_of(const Probabilities& p, int r) const {
    return ptx::exp2(p.tile_max[r] - row_max[r]);
  }
  // Once the row max covers this tile.
  DEVICE void add_uncentred_sum(const Probabilities& p) {
    if (!__any_sync(kWholeWarp, p.uncentred_sum[0] + p.uncentred_sum[1] > 0)) return;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float sum = across_lanes<Sum, 4>(p.uncentred_sum[r]) * weight_of(p, r);
      if (r == own_row()) uncentred_sum += sum;
    }
  }
};

template <bool kInHalves>
struct OutputAccumulator;

template <>
struct OutputAccumulator<false> : RowSums {
  // Lifts integer products, which read as multiples of 2^-149, well into the normal range.
  static constexpr float kBoost = kIntegerPv ? 0x1p80f : 1, kUnboost = kIntegerPv ? 0x1p69f : 1;
  float o[kDim / 2] = {}, offsets[2] = {};  // the sums of integer P, to take V's offset out again
  float tile_weight[2], weight[2];
  bool needs_rescale;

  // Lazy rescaling: the row max rises, and O is rescaled, only when a weight would exceed 2^16.
  DEVICE void check_max(const Probabilities& p) {
    UNROLL
    for (int r = 0; r < 2; ++r) tile_weight[r] = weight_of(p, r);
    needs_rescale = __any_sync(
        kWholeWarp, fmaxf(tile_weight[0] * p.p_scale[0], tile_weight[1] * p.p_scale[1]) > 0x1p16f);
  }

  DEVICE void rescale(const Probabilities& p) {
    const bool first_tile = __all_sync(kWholeWarp, row_sum[0] == 0 && row_sum[1] == 0);
    float factor[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      factor[r] = raise_max(r, p.tile_max[r] + ptx::log2(p.p_scale[r]));
      tile_weight[r] = weight_of(p, r), offsets[r] *= factor[r];
    }
    if (first_tile) return;
    UNROLL
    for (int i = 0; i < kDim / 2; ++i) o[i] *= factor[row_of(i)];
  }

  // Does begin_tile()'s work on the row sums early, which frees the tile's max and sum.
  DEVICE void add_sums(Probabilities& p) {
    if (needs_rescale) rescale(p);
    needs_rescale = false;
    UNROLL
    for (int r = 0; r < 2; ++r) row_sum[r] += tile_weight[r] * p.tile_sum[r], p.tile_sum[r] = 0;
  }

  // Leaves P as the fast paths do, with no scale of its own, which saves them its registers.
  DEVICE void add_general(Probabilities& p) {
    add_sums(p);
    add_uncentred_sum(p);
    UNROLL
    for (int r = 0; r < 2; ++r) tile_weight[r] *= p.p_scale[r], p.p_scale[r] = 1;
  }

  DEVICE void begin_tile(const Probabilities& p) {
    if (needs_rescale) rescale(p);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      weight[r] = tile_weight[r] * p.p_scale[r] * kBoost;
      row_sum[r] += tile_weight[r] * p.tile_sum[r];
      if (kIntegerPv) offsets[r] += __uint_as_float(p.rounded_sum(r)) * weight[r];
    }
  }

  template <int N>
  DEVICE void accumulate(int first_channel, const u32 (&product)[N]) {
    UNROLL
    for (int i = 0; i < (kHalfProduct ? 2 * N : N); ++i) {
      const float x = kHalfProduct ? ptx::unpack<float16>(product[i / 2], i % 2)
                                   : __uint_as_float(product[i % N]);
      o[first_channel / 2 + i] += x * weight[row_of(i)];
    }
  }

  DEVICE void normalize() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      row_sum[r] = across_lanes<Sum, 4>(row_sum[r]);
      weight[r] = kUnboost * inverse_of_sum(row_sum[r]);
      if (kIntegerPv) offsets[r] = across_lanes<Sum, 4>(offsets[r]) * kVOffset * weight[r];
    }
  }

  DEVICE float mean(int i) const { return o[i] * weight[row_of(i)] - offsets[row_of(i)]; }
};

// O in float16. The tiles' weights add up to at most one `unit`, so the sum stays below the largest
// product of a single tile, which fits.
template <>
struct OutputAccumulator<true> : RowSums {
  u32 o[kDim / 4] = {};
  float mass[2] = {}, unit[2] = {}, share[2];
  u32 weight[2];
  bool needs_rescale;

  DEVICE void check_max(const Probabilities& p) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float rescale = raise_max(r, p.tile_max[r]), tile_weight = weight_of(p, r);
      row_sum[r] += tile_weight * p.tile_sum[r];
      share[r] = tile_weight * p.p_scale[r];
      mass[r] = mass[r] * rescale + share[r], unit[r] *= rescale;
    }
    needs_rescale = __any_sync(kWholeWarp, mass[0] > unit[0] || mass[1] > unit[1]);
  }

  DEVICE void add_sums(const Probabilities&) {}  // check_max() has added them
  DEVICE void add_general(const Probabilities& p) { add_uncentred_sum(p); }

  DEVICE void begin_tile(const Probabilities&) {
    if (needs_rescale) {
      u32 rescale[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float larger = mass[r] > unit[r] ? 4 * mass[r] : unit[r];
        rescale[r] = both(unit[r] * ptx::reciprocal(larger)), unit[r] = larger;
      }
      UNROLL
      for (int i = 0; i < kDim / 4; ++i) o[i] = ptx::fma_halves(o[i], rescale[i % 2], 0);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) weight[r] = both(share[r] * ptx::reciprocal(unit[r]));
  }

  template <int N>
  DEVICE void accumulate(int first_channel, const u32 (&product)[N]) {
    u32* own = o + first_channel / 4;
    UNROLL
    for (int i = 0; i < N; ++i) own[i] = ptx::fma_halves(product[i], weight[i % 2], own[i]);
  }

  DEVICE void normalize() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      row_sum[r] = across_lanes<Sum, 4>(row_sum[r]);
      unit[r] *= inverse_of_sum(row_sum[r]);
    }
  }

  DEVICE float mean(int i) const { return ptx::unpack<float16>(o[i / 2], i % 2) * unit[row_of(i)]; }

  static DEVICE u32 both(float x) { return ptx::pack_halves(x, x); }
};

using Accumulator = OutputAccumulator<kAccumulation == Accumulation::fp16>;
