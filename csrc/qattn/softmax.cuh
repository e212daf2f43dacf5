// Turns one tile's scores into P: mask, tile max, exp2, tile sum, quantize. Logits are in log2.
//
// V's scales move into P, which then fills its format in every row of every tile. A row's true
// weights times V's scales are P * exp2(tile_max) * p_scale / kPLimit. There are three paths:
//  - by_group, where the keys of each group share their scales, as most do;
//  - by_value, where V has a scale for each key;
//  - by_key for all else: a scale for each key in K too, a bias, or coarse keys.
// With softmax="linear", qattn/linear.cuh takes the place of by_group in unmasked tiles.
#pragma once
#include "fragment.cuh"
#include "ptx/convert.cuh"
#include "qattn/coarse.cuh"
#include "qattn/mask.cuh"

using Scores = u32[kScores];  // the bits of floats

struct Probabilities {
  u32 words[kPWords];  // P, as the first operand of P times V
  float tile_max[2], p_scale[2] = {1, 1};
  // This thread's share of the unrounded weights, over exp2(tile_max) / kPLimit.
  float tile_sum[2], uncentred_sum[2] = {};  // of all keys, and of those whose V kept its mean

  // The sum of this thread's integer P in one row.
  DEVICE u32 rounded_sum(int r) const {
    u32 sum = 0;
    UNROLL
    for (int i = r; i < kPWords; i += 2) sum = __dp4a(words[i], 0x01010101u, sum);
    return sum;
  }

  // P is zero in the groups after the first kUsed.
  template <int kUsed = kGroups>
  DEVICE void quantize(const float (&p)[kScores]) {
    UNROLL
    for (int i = 0; i < kPWords; ++i) {
      if (i >= kPWords * kUsed / kGroups) {
        words[i] = 0;
      } else if constexpr (kPvFormat == Format::fp16) {
        words[i] = ptx::pack_halves(p[2 * i], p[2 * i + 1]);
      } else {
        const int first = i / 2 * 8 + i % 2 * 2;
        words[i] = ptx::pack4<kPvFormat>(p[first], p[first + 1], p[first + 4], p[first + 5]);
      }
    }
  }

  // P and its sums, for groups that share their scales. `weight(i, group, r)` gives score i's P.
  template <int kUsed, class Weight>
  DEVICE void fill_by_group(const TileScales& scales, Weight weight) {
    float p[kScores];
    UNROLL
    for (int g = 0; g < kUsed; ++g) {
      float sum[2];
      UNROLL
      for (int j = 0; j < kGroupScores; ++j) {
        const int i = g * kGroupScores + j, r = row_of(i);
        p[i] = weight(i, g, r);
        sum[r] = j == 2 * r ? p[i] : sum[r] + p[i];
      }
      const float v_inverse = scales.groups[g].shared.v_inverse;
      UNROLL
      for (int r = 0; r < 2; ++r)
        tile_sum[r] = g ? tile_sum[r] + sum[r] * v_inverse : sum[r] * v_inverse;
    }
    quantize<kUsed>(p);
  }
};

// Integer products are added to the bits of this float. It lies so far inside a range of floats one
// apart that the sum is the float of kScoreBias plus the score, and needs no conversion.
constexpr float kBiasRoot = 888;  // wgmma_fill makes the bias from this
constexpr float kScoreBias = kQkFormat == Format::int8 ? 16 * kBiasRoot * kBiasRoot : 0;
static_assert(kScoreBias == 0 || (kScoreBias - 127 * 127 * kDim >= 1 << 23 &&
                                  kScoreBias + 127 * 127 * kDim < 1 << 24),
              "a score could leave the range");

// Biased scores are positive or -inf, so they order like their bits, and Hopper takes the largest
// of three integers in one instruction.
DEVICE u32 larger_score(u32 a, u32 b) {
  if constexpr (kScoreBias != 0) return max(int(a), int(b));
  else return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
}

// The largest of a row's scores in N neighbouring columns, as a shallow tree.
template <int N>
DEVICE u32 largest_score(const u32* own) {
  if constexpr (N > 32) {
    return larger_score(largest_score<N / 2>(own), largest_score<N / 2>(own + N / 4));
  } else {
    u32 most = larger_score(own[0], own[1]);
    UNROLL
    for (int i = 4; i < N / 2; i += 4) most = larger_score(larger_score(most, own[i]), own[i + 1]);
    return most;
  }
}

// The largest logit in each of a thread's rows. `logit(score, group, r)` must rise with the score.
template <int kUsed, class Logit>
DEVICE void find_tile_max(const Scores& scores, Logit logit, float (&tile_max)[2]) {
  UNROLL
  for (int r = 0; r < 2; ++r) {
    float most = -kFloatMax;  // finite, so that -inf less the max is -inf
    UNROLL
    for (int g = 0; g < kUsed; ++g) {
      const u32 score = largest_score<kGroupKeys>(scores + g * kGroupScores + 2 * r);
      most = fmaxf(most, logit(__uint_as_float(score), g, r));
    }
    tile_max[r] = across_lanes<Max, 4>(most);
  }
}

// The softmax of one tile. It can be set up while the scores are being multiplied.
struct Softmax {
  const TileScales& scales;
  const float (&q_scale)[2];
  float factor[kGroups][2], base[kGroups][2];  // from a biased score to its logit plus V's scale

  DEVICE Softmax(const TileScales& scales, const float (&q_scale)[2])
      : scales(scales), q_scale(q_scale) {
    UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const GroupScales group = scales.shared(g);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        factor[g][r] = q_scale[r] * group.k + kQkScaleFloor;  // never zero, for a score of -inf
        base[g][r] = kScoreBias ? group.v_log2 - kScoreBias * factor[g][r] : group.v_log2;
        ptx::pin(factor[g][r]), ptx::pin(base[g][r]);
      }
    }
  }

  // Whether this thread needs more than by_group without a mask.
  DEVICE bool is_unusual(const TilePlace& place) const {
    return (flags() != 0) | has_coarse_group() | place.masked();
  }

  // The flags of all groups, for K in the low byte and V in the next.
  DEVICE u32 flags() const {
    u32 all = 0;
    UNROLL
    for (int g = 0; g < kGroups; ++g) all |= scales.shared(g).flags();
    return all;
  }

  // Whether a group that shares a scale is coarse for this thread's rows.
  DEVICE bool has_coarse_group() const {
    float largest = scales.shared(0).k;
    UNROLL
    for (int g = 1; g < kGroups; ++g) largest = fmaxf(largest, scales.shared(g).k);
    return largest * fmaxf(q_scale[0], q_scale[1]) > kCoarseScale;
  }

  // What keeps the whole warp off by_group, as flags of GroupScales.
  DEVICE u32 flags_of_warp(const TilePlace& place) const {
    const u32 both = flags(), needs_by_key = has_coarse_group() || place.adds_bias();
    return ptx::warp_or((both | both >> 8) & 0xff | needs_by_key * GroupScales::kByKey);
  }

  // Any tile. It works out the factors again, as holding them would take by_key's registers.
  // Coarse keys borrow those of the output accumulator `o`, and leave it as it was.
  template <class Sums>
  DEVICE Probabilities general(Scores& scores, const TileMask& mask, u32 warp_flags,
                               Sums& o) const {
    if (warp_flags & GroupScales::kByKey) return by_key(scores, mask, o);
    const Softmax again(scales, q_scale);
    mask.apply(scores);
    if (warp_flags) return again.by_value<true>(scores);
    // The last tile may end in its first group, as AuraFlow's eight register tokens make it.
    if (kGroups > 2 && !kPooled && mask.place.one_group) return again.by_group<1>(scores);
    return again.by_group(scores);
  }

  // The max is taken on raw scores, and all scales fold into one multiply-add before exp2. It takes
  // the first kUsed groups.
  template <int kUsed = kGroups>
  DEVICE Probabilities by_group(const Scores& scores) const {
    Probabilities out;
    auto logit = [&](float score, int g, int r) { return score * factor[g][r] + base[g][r]; };
    find_tile_max<kUsed>(scores, logit, out.tile_max);
    out.fill_by_group<kUsed>(scales, [&](int i, int g, int r) {
      const float offset = base[g][r] + (kPLimitLog2 - out.tile_max[r]);
      return ptx::exp2(__uint_as_float(scores[i]) * factor[g][r] + offset);
    });
    return out;
  }

  // Each key's V scale is added to its logit before the max, and divided out of the sum.
  template <bool kUncentred>
  DEVICE Probabilities by_value(Scores& scores) const {
    UNROLL
    for (int i = 0; i < kScores; ++i) {
      const float v_log2 = scales.lifted_v_log2(i);
      const float score = __uint_as_float(scores[i]);
      scores[i] = __float_as_uint(fmaf(score, factor[i / kGroupScores][row_of(i)], v_log2));
    }
    Probabilities out;
    auto logit = [&](float x, int g, int r) { return x - (kScoreBias * factor[g][r] + kLog2Lift); };
    find_tile_max<kGroups>(scores, logit, out.tile_max);

    float p[kScores], sum[2] = {}, signed_sum[2] = {};
    UNROLL
    for (int i = 0; i < kScores; ++i) {
      const int r = row_of(i);
      const float offset = logit(kPLimitLog2 - out.tile_max[r], i / kGroupScores, r);
      p[i] = ptx::exp2(__uint_as_float(scores[i]) + offset);
      sum[r] += p[i] * fabsf(scales.v_inverse(i));
      signed_sum[r] += p[i] * scales.v_inverse(i);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      out.tile_sum[r] = sum[r];
      if (kUncentred) out.uncentred_sum[r] = (sum[r] - signed_sum[r]) / 2;
    }
    out.quantize(p);
    return out;
  }

  template <class Sums>
  DEVICE Probabilities by_key(const Scores& scores, const TileMask& mask, Sums& o) const {
    auto scale_scores = [&](float (&logits)[kScores]) {
      UNROLL
      for (int i = 0; i < kScores; ++i) {
        // Not fused with taking off the max, which would leave huge logits their rounding error.
        float x =
            __fmul_rn((__uint_as_float(scores[i]) - kScoreBias) * scales.k(i), q_scale[row_of(i)]);
        if (kMaskOfKeys && __float_as_int(scales.k(i)) < 0) mask_out(x);
        ptx::pin(x), logits[i] = x;
        if (i % 16 == 15) ptx::schedule_fence();
      }
    };
    float p[kScores];
    if (const CoarseKeys coarse(scales, q_scale); __builtin_expect(coarse.any(), false))
      coarse.fill(p, scale_scores, mask, o);
    else scale_scores(p);
    UNROLL
    for (int i = 0; kPooled && i < kScores; ++i) {
      p[i] += scales.pooled_bias(i);
      ptx::pin(p[i]);
      if (i % 16 == 15) ptx::schedule_fence();
    }
    mask.apply(p);
    ptx::schedule_fence();

    // A value that is not finite spoils the rows that see its key.
    float sum[2] = {};
    if (flags() >> 8 & GroupScales::kByKey) {
      UNROLL
      for (int i = 0; i < kScores; ++i)
        if (p[i] != -infinity()) sum[row_of(i)] += 0 * scales.v_inverse(i);
    }

    Probabilities out;
    float most[2] = {-kFloatMax, -kFloatMax};
    UNROLL
    for (int i = 0; i < kScores; ++i) most[row_of(i)] = fmaxf(most[row_of(i)], p[i]);
    UNROLL
    for (int r = 0; r < 2; ++r) out.tile_max[r] = across_lanes<Max, 4>(most[r]);

    float uncentred[2] = {}, largest[2] = {0x1p-60f, 0x1p-60f}, fill[2];
    UNROLL
    for (int i = 0; i < kScores; ++i) {
      const int r = row_of(i);
      p[i] = ptx::exp2(p[i] - out.tile_max[r]);
      sum[r] += p[i];
      if (scales.v_inverse(i) < 0) uncentred[r] += p[i];
      p[i] *= fmaxf(ptx::flushed_reciprocal(fabsf(scales.v_inverse(i))), 0);
      largest[r] = fmaxf(largest[r], p[i]);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      out.tile_sum[r] = sum[r] * kPLimit, out.uncentred_sum[r] = uncentred[r] * kPLimit;
      out.p_scale[r] = across_lanes<Max, 4>(largest[r]);
      fill[r] = kPLimit * ptx::reciprocal(out.p_scale[r]);
    }
    UNROLL
    for (int i = 0; i < kScores; ++i) p[i] *= fill[row_of(i)];
    out.quantize(p);
    return out;
  }
};
