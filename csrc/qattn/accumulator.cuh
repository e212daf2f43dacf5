// The running sum of P times V over tiles, for a thread's two rows.
//
// Each tile's product starts from zero and is merged here: integer products have a scale for each
// tile, and Hopper's FP8 accumulator drifts over long sums. A tile calls compare(), weigh(), then
// merge() for each chunk of channels. After finish(), mean(i) is the weighted mean of quantized V,
// and the sum of the weights is total * exp2(reference) / kPLimit.
#pragma once
#include "qattn/softmax.cuh"

template <bool kInHalves>
struct RunningSum;

template <>
struct RunningSum<false> {
  // Lifts integer products, which read as multiples of 2^-149, well into the normal range.
  static constexpr float kBoost = kIntegerPv ? 0x1p80f : 1, kUnboost = kIntegerPv ? 0x1p69f : 1;
  float sum[kDim / 2] = {};
  float reference[2] = {-kFloatMax, -kFloatMax}, total[2] = {}, offsets[2] = {};
  float lead[2], weight[2];
  bool outgrown;

  // The reference only has to keep the sums in range, so it moves, and they are rescaled, rarely.
  DEVICE void compare(const Probabilities& p) {
    UNROLL
    for (int r = 0; r < 2; ++r) lead[r] = ptx::exp2(p.top[r] - reference[r]);
    outgrown = __any_sync(kWholeWarp, fmaxf(lead[0] * p.gain[0], lead[1] * p.gain[1]) > 0x1p16f);
  }

  DEVICE void weigh(const Probabilities& p) {
    if (outgrown) {
      const bool empty = __all_sync(kWholeWarp, total[0] == 0 && total[1] == 0);  // the first tile
      float shrink[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float raised = fmaxf(reference[r], p.top[r] + ptx::log2(p.gain[r]));
        shrink[r] = ptx::exp2(reference[r] - raised);
        reference[r] = raised, lead[r] = ptx::exp2(p.top[r] - raised);
        total[r] *= shrink[r], offsets[r] *= shrink[r];
      }
      if (!empty) {
        UNROLL
        for (int i = 0; i < kDim / 2; ++i) sum[i] *= shrink[row_of(i)];
      }
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      weight[r] = lead[r] * p.gain[r] * kBoost;
      total[r] += lead[r] * p.sum[r];
      if (kIntegerPv) offsets[r] += __uint_as_float(p.rounded_sum[r]) * weight[r];
    }
  }

  template <int N>
  DEVICE void merge(int first_channel, const u32 (&product)[N]) {
    UNROLL
    for (int i = 0; i < (kHalfProduct ? 2 * N : N); ++i) {
      const float x = kHalfProduct ? ptx::unpack<float16>(product[i / 2], i % 2)
                                   : __uint_as_float(product[i % N]);
      sum[first_channel / 2 + i] += x * weight[row_of(i)];
    }
  }

  DEVICE void finish() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      total[r] = across_lanes<Sum, 4>(total[r]);
      weight[r] = kUnboost * ptx::reciprocal(total[r]);
      if (kIntegerPv) offsets[r] = across_lanes<Sum, 4>(offsets[r]) * kVOffset * weight[r];
    }
  }

  DEVICE float mean(int i) const { return sum[i] * weight[row_of(i)] - offsets[row_of(i)]; }
};

// In float16. The tiles' weights add up to at most one `unit`, so the sum stays below the largest
// product of a single tile, which fits.
template <>
struct RunningSum<true> {
  u32 sum[kDim / 4] = {};
  float reference[2] = {-kFloatMax, -kFloatMax}, total[2] = {}, mass[2] = {}, unit[2] = {};
  float share[2];
  u32 weight[2];
  bool outgrown;

  DEVICE void compare(const Probabilities& p) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float raised = fmaxf(reference[r], p.top[r]);
      const float shrink = ptx::exp2(reference[r] - raised), lead = ptx::exp2(p.top[r] - raised);
      reference[r] = raised, share[r] = lead * p.gain[r];
      total[r] = total[r] * shrink + lead * p.sum[r];
      mass[r] = mass[r] * shrink + share[r], unit[r] *= shrink;
    }
    outgrown = __any_sync(kWholeWarp, mass[0] > unit[0] || mass[1] > unit[1]);
  }

  DEVICE void weigh(const Probabilities&) {
    if (outgrown) {
      u32 shrink[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float larger = mass[r] > unit[r] ? 4 * mass[r] : unit[r];
        shrink[r] = both(unit[r] * ptx::reciprocal(larger)), unit[r] = larger;
      }
      UNROLL
      for (int i = 0; i < kDim / 4; ++i) sum[i] = ptx::fma_halves(sum[i], shrink[i % 2], 0);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) weight[r] = both(share[r] * ptx::reciprocal(unit[r]));
  }

  template <int N>
  DEVICE void merge(int first_channel, const u32 (&product)[N]) {
    u32* own = sum + first_channel / 4;
    UNROLL
    for (int i = 0; i < N; ++i) own[i] = ptx::fma_halves(product[i], weight[i % 2], own[i]);
  }

  DEVICE void finish() {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      total[r] = across_lanes<Sum, 4>(total[r]);
      unit[r] *= ptx::reciprocal(total[r]);
    }
  }

  DEVICE float mean(int i) const {
    return ptx::unpack<float16>(sum[i / 2], i % 2) * unit[row_of(i)];
  }

  static DEVICE u32 both(float x) { return ptx::pack_halves(x, x); }
};

using Accumulator = RunningSum<kAccumulation == Accumulation::fp16>;
