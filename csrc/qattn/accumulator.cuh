// The running sum of P times V over tiles, for a thread's two rows.
//
// Each tile's product starts from zero and is merged here: integer products have a scale for each
// tile, and Hopper's FP8 accumulator drifts over long sums. A tile calls check_max(), begin_tile(),
// then accumulate() for each chunk of channels. After normalize(), mean(i) is the weighted mean of
// quantized V, and the sum of the weights is row_sum * exp2(row_max) / kPLimit.
#pragma once
#include "qattn/softmax.cuh"

template <bool kInHalves>
struct OutputAccumulator;

template <>
struct OutputAccumulator<false> {
  // Lifts integer products, which read as multiples of 2^-149, well into the normal range.
  static constexpr float kBoost = kIntegerPv ? 0x1p80f : 1, kUnboost = kIntegerPv ? 0x1p69f : 1;
  float o[kDim / 2] = {};
  float row_max[2] = {-kFloatMax, -kFloatMax}, row_sum[2] = {}, offsets[2] = {};
  float tile_weight[2], weight[2];
  bool needs_rescale;

  // The row_max only has to keep the sums in range, so it moves, and they are rescaled, rarely.
  DEVICE void check_max(const Probabilities& p) {
    UNROLL
    for (int r = 0; r < 2; ++r) tile_weight[r] = ptx::exp2(p.tile_max[r] - row_max[r]);
    needs_rescale = __any_sync(
        kWholeWarp, fmaxf(tile_weight[0] * p.p_scale[0], tile_weight[1] * p.p_scale[1]) > 0x1p16f);
  }

  DEVICE void begin_tile(const Probabilities& p) {
    if (needs_rescale) {
      const bool empty =
          __all_sync(kWholeWarp, row_sum[0] == 0 && row_sum[1] == 0);  // the first tile
      float rescale[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float new_max = fmaxf(row_max[r], p.tile_max[r] + ptx::log2(p.p_scale[r]));
        rescale[r] = ptx::exp2(row_max[r] - new_max);
        row_max[r] = new_max, tile_weight[r] = ptx::exp2(p.tile_max[r] - new_max);
        row_sum[r] *= rescale[r], offsets[r] *= rescale[r];
      }
      if (!empty) {
        UNROLL
        for (int i = 0; i < kDim / 2; ++i) o[i] *= rescale[row_of(i)];
      }
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      weight[r] = tile_weight[r] * p.p_scale[r] * kBoost;
      row_sum[r] += tile_weight[r] * p.tile_sum[r];
      if (kIntegerPv) offsets[r] += __uint_as_float(p.rounded_sum[r]) * weight[r];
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
      weight[r] = kUnboost * ptx::reciprocal(row_sum[r]);
      if (kIntegerPv) offsets[r] = across_lanes<Sum, 4>(offsets[r]) * kVOffset * weight[r];
    }
  }

  DEVICE float mean(int i) const { return o[i] * weight[row_of(i)] - offsets[row_of(i)]; }
};

// In float16. The tiles' weights add up to at most one `unit`, so the sum stays below the largest
// product of a single tile, which fits.
template <>
struct OutputAccumulator<true> {
  u32 o[kDim / 4] = {};
  float row_max[2] = {-kFloatMax, -kFloatMax}, row_sum[2] = {}, mass[2] = {}, unit[2] = {};
  float share[2];
  u32 weight[2];
  bool needs_rescale;

  DEVICE void check_max(const Probabilities& p) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float new_max = fmaxf(row_max[r], p.tile_max[r]);
      const float rescale = ptx::exp2(row_max[r] - new_max),
                  tile_weight = ptx::exp2(p.tile_max[r] - new_max);
      row_max[r] = new_max, share[r] = tile_weight * p.p_scale[r];
      row_sum[r] = row_sum[r] * rescale + tile_weight * p.tile_sum[r];
      mass[r] = mass[r] * rescale + share[r], unit[r] *= rescale;
    }
    needs_rescale = __any_sync(kWholeWarp, mass[0] > unit[0] || mass[1] > unit[1]);
  }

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
      unit[r] *= ptx::reciprocal(row_sum[r]);
    }
  }

  DEVICE float mean(int i) const { return ptx::unpack<float16>(o[i / 2], i % 2) * unit[row_of(i)]; }

  static DEVICE u32 both(float x) { return ptx::pack_halves(x, x); }
};

using Accumulator = OutputAccumulator<kAccumulation == Accumulation::fp16>;
