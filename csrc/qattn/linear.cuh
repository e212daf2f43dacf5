// The linear softmax: 2^x from one integer multiply-add, for tiles that would take by_group.
//
// An integer score times a slope, plus a start, is its logit in units of 2^-23. Read as a float,
// that is 2 to the logit at every whole logit, and linear in between. This needs neither exp2 nor
// scores that are floats, so the kernels leave out kScoreBias, and add it for the other paths
// alone. core/recipe.py explains the constants.
#pragma once
#include "qattn/softmax.cuh"

// What the tensor cores add to a score.
constexpr float kProductBias = kLinear ? 0 : kScoreBias;

// Makes the tensor cores' scores what the paths of Softmax take.
DEVICE void add_missing_bias(Scores& scores) {
  UNROLL
  for (int i = 0; kLinear && i < kScores; ++i) scores[i] += __float_as_uint(kScoreBias);
}

#if LINEAR_SOFTMAX
// The path of most tiles. It `applies` to the whole warp or not at all.
struct PlainSoftmax {
  // Logits plus this lie between 256 and 512, where a float's bits count units of 2^-15.
  static constexpr float kLift = 384;
  const Softmax& exact;
  bool applies;

  DEVICE PlainSoftmax(const Softmax& exact, float q_norm, const TilePlace& place) : exact(exact) {
    float k_norm = 0, v_most = -kFloatMax, v_least = kFloatMax;
    UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const float v_log2 = exact.scales.shared(g).v_log2;
      v_most = fmaxf(v_most, v_log2), v_least = fminf(v_least, v_log2);
      k_norm = fmaxf(k_norm, exact.scales.shared(g).largest_norm());
    }
    // The integer would wrap for a logit too far below the largest. Norms bound that distance.
    const float octaves =
        2 * kLinearNormMargin * q_norm * k_norm + (kGroups > 1 ? v_most - v_least : 0);
    applies = !__any_sync(kWholeWarp, exact.is_unusual(place) | !(octaves < kLinearOctaves));
  }

  DEVICE Probabilities operator()(const Scores& scores) const {
    Probabilities out;
    u32 slope[kGroups][2], start[kGroups][2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      // A slope has few bits, so a group's line goes through its largest score's exact logit.
      int largest[kGroups];
      float logit[kGroups], top = 0;
      UNROLL
      for (int g = 0; g < kGroups; ++g) {
        largest[g] = largest_score<kGroupKeys>(scores + g * kGroupScores + 2 * r);
        logit[g] = largest[g] * exact.factor[g][r] + (exact.scales.shared(g).v_log2 + kLift);
        top = g ? fmaxf(top, logit[g]) : logit[g];
        // The bits of a float below 2^-126 count units of 2^-149.
        slope[g][r] = __float_as_uint(exact.factor[g][r] * 0x1p-126f);
      }
      top = across_lanes<Max, 4>(top);
      out.tile_max[r] = top + (kLinearHeadroomLog2 - kLift);
      const u32 at_zero = __float_as_uint(kLinearTop) - (__float_as_uint(top) << 8);
      UNROLL
      for (int g = 0; g < kGroups; ++g)
        start[g][r] = (__float_as_uint(logit[g]) << 8) + (at_zero - largest[g] * slope[g][r]);
    }
    out.fill_by_group<kGroups>(exact.scales, [&](int i, int g, int r) {
      return __uint_as_float(scores[i] * slope[g][r] + start[g][r]);
    });
    return out;
  }
};
#else
struct PlainSoftmax {
  const Softmax& exact;
  const bool applies;

  DEVICE PlainSoftmax(const Softmax& exact, float, const TilePlace& place)
      : exact(exact), applies(!__any_sync(kWholeWarp, exact.is_unusual(place))) {}
  DEVICE Probabilities operator()(const Scores& scores) const { return exact.by_group(scores); }
};
#endif
