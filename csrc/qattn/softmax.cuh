// Turns one tile's scores into P. Logits are in log2.
//
// V's scales move into P, which then fills its format in every row of every tile. A row's true
// weights times V's scales are P * exp2(tile_max) * p_scale / kPLimit.
#pragma once
#include "fragment.cuh"
#include "ptx/convert.cuh"
#include "qattn/schedule.cuh"

struct Probabilities {
  u32 words[kPWords];  // P, as the first operand of P times V
  float tile_max[2], p_scale[2];
  float tile_sum[2];  // this thread's share of the unrounded weights, over exp2(tile_max) / kPLimit
  u32 rounded_sum[2];  // this thread's share of integer P, to take V's offset out again
};

namespace softmax {

using Scores = u32[kScores];  // the bits of floats
constexpr int kGroupScores = kScores / kGroups;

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

// P is zero in the groups after the first kUsed.
template <int kUsed = kGroups, Format kFormat = kPvFormat>
DEVICE void pack(const float (&p)[kScores], Probabilities& out) {
  out.rounded_sum[0] = out.rounded_sum[1] = 0;
  UNROLL
  for (int i = 0; i < kPWords; ++i) {
    if (i >= kPWords * kUsed / kGroups) {
      out.words[i] = 0;
    } else if constexpr (kFormat == Format::fp16) {
      out.words[i] = ptx::pack_halves(p[2 * i], p[2 * i + 1]);
    } else {
      const int first = i / 2 * 8 + i % 2 * 2;
      out.words[i] = ptx::pack4<kFormat>(p[first], p[first + 1], p[first + 4], p[first + 5]);
      if (kIntegerPv)
        out.rounded_sum[i % 2] = __dp4a(out.words[i], 0x01010101u, out.rounded_sum[i % 2]);
    }
  }
}

// What by_group needs. It can be worked out while the scores are being multiplied.
struct Factors {
  float factor[kGroups][2], base[kGroups][2];  // from a biased score to its logit plus V's scale
  bool plain;                                  // the whole warp can take by_group
  bool usual;                                  // and no mask applies

  DEVICE Factors(const TileScales& scales, const float (&q_scale)[2], const TilePlace& place) {
    // Beyond this factor, a logit's rounding error could overflow P.
    constexpr float kLargestFactor = 1000 / (kQkLimit * kQkLimit);
    u32 uneven = place.adds_bias();
    float largest = 0;
    UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const uint4 words = *reinterpret_cast<const uint4*>(&scales.group[g]);
      const GroupScales& group = reinterpret_cast<const GroupScales&>(words);
      uneven |= words.w;  // both flags
      largest = g ? fmaxf(largest, group.k) : group.k;
      UNROLL
      for (int r = 0; r < 2; ++r) {
        factor[g][r] = q_scale[r] * group.k + kQkScaleFloor;  // never zero, for a score of -inf
        base[g][r] = kScoreBias ? group.v_log2 - kScoreBias * factor[g][r] : group.v_log2;
        ptx::pin(factor[g][r]), ptx::pin(base[g][r]);
      }
    }
    const bool odd = (uneven != 0) | (largest * fmaxf(q_scale[0], q_scale[1]) > kLargestFactor);
    plain = !__any_sync(kWholeWarp, odd), usual = !__any_sync(kWholeWarp, odd | place.masked());
  }
};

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

template <int kUsed>
DEVICE void find_tile_max(const Scores& scores, const Factors& f, float (&tile_max)[2]) {
  UNROLL
  for (int r = 0; r < 2; ++r) {
    UNROLL
    for (int g = 0; g < kUsed; ++g) {
      const u32 most = largest_score<kGroupKeys>(scores + g * kGroupScores + 2 * r);
      const float group_max = __uint_as_float(most) * f.factor[g][r] + f.base[g][r];
      tile_max[r] = fmaxf(g ? tile_max[r] : -kFloatMax, group_max);
    }
    tile_max[r] = across_lanes<Max, 4>(tile_max[r]);
  }
}

// The usual tile: no bias is added and groups share their scales. The maximum is taken on raw
// scores, and all scales fold into one multiply-add before the exponential. It takes the first
// kUsed groups.
template <int kUsed = kGroups>
DEVICE void by_group(const Scores& scores, const TileScales& scales, const Factors& f,
                     Probabilities& out) {
  find_tile_max<kUsed>(scores, f, out.tile_max);
  float p[kScores];
  UNROLL
  for (int g = 0; g < kUsed; ++g) {
    float offset[2], sum[2];
    UNROLL
    for (int r = 0; r < 2; ++r) offset[r] = f.base[g][r] + (kPLimitLog2 - out.tile_max[r]);
    UNROLL
    for (int j = 0; j < kGroupScores; ++j) {
      const int i = g * kGroupScores + j, r = row_of(i);
      p[i] = ptx::exp2(__uint_as_float(scores[i]) * f.factor[g][r] + offset[r]);
      sum[r] = j == 2 * r ? p[i] : sum[r] + p[i];
    }
    const float v_inverse = scales.group[g].v_inverse;
    UNROLL
    for (int r = 0; r < 2; ++r)
      out.tile_sum[r] = g ? out.tile_sum[r] + sum[r] * v_inverse : sum[r] * v_inverse;
  }
  out.p_scale[0] = out.p_scale[1] = 1;
  pack<kUsed>(p, out);
}

// Any other tile: each key has its own scales, and `mask` may change any logit.
template <class Mask>
DEVICE void by_key(const Scores& scores, const KeyScales* keys, const float (&q_scale)[2],
                   Mask mask, Probabilities& out) {
  // Read twice, since there are no registers to keep them in.
  auto scales_of = [&](int i) {
    return reinterpret_cast<const u32*>(keys + first_column())[column_of(i)];
  };
  float p[kScores];
  UNROLL
  for (int i = 0; i < kScores; ++i) {
    // A value that is not finite spoils the rows that see its key.
    const u32 both = scales_of(i);
    const float k_scale = ptx::unpack<bfloat16>(both, 0) + 0 * ptx::unpack<bfloat16>(both, 1);
    // Not fused with taking off the tile_max, which would leave huge logits their rounding error.
    p[i] = __fmul_rn((__uint_as_float(scores[i]) - kScoreBias) * k_scale, q_scale[row_of(i)]);
    if (kMaskOfKeys && both & KeyScales::kMasked) p[i] = -infinity();
    ptx::pin(p[i]);
    if (i % 16 == 15) ptx::schedule_fence();
  }
  mask(p);
  ptx::schedule_fence();

  float tile_max[2] = {-kFloatMax, -kFloatMax};  // finite, so that -inf - tile_max is -inf
  UNROLL
  for (int i = 0; i < kScores; ++i) tile_max[row_of(i)] = fmaxf(tile_max[row_of(i)], p[i]);
  UNROLL
  for (int r = 0; r < 2; ++r) out.tile_max[r] = across_lanes<Max, 4>(tile_max[r]);

  float sum[2] = {}, p_scale[2] = {0x1p-60f, 0x1p-60f}, fill[2];
  UNROLL
  for (int i = 0; i < kScores; ++i) {
    const int r = row_of(i);
    p[i] = ptx::exp2(p[i] - out.tile_max[r]);
    sum[r] += p[i];
    p[i] *= fmaxf(ptx::unpack<bfloat16>(scales_of(i), 1), 0);
    p_scale[r] = fmaxf(p_scale[r], p[i]);
  }
  UNROLL
  for (int r = 0; r < 2; ++r) {
    out.tile_sum[r] = sum[r] * kPLimit;
    out.p_scale[r] = across_lanes<Max, 4>(p_scale[r]);
    fill[r] = kPLimit * ptx::reciprocal(out.p_scale[r]);
  }
  UNROLL
  for (int i = 0; i < kScores; ++i) p[i] *= fill[row_of(i)];
  pack(p, out);
}

// `wait` is called once before the scores are read, and as late as can be, to hide the choice of a
// path. `mask` is called on the scores of a plain tile, which it can only hide, or else on float
// logits. `then` is called at the end of either path, whose exponentials leave time to spare.
template <class Wait, class Mask, class Then>
DEVICE void of_tile(Scores& scores, const TileScales& scales, const float (&q_scale)[2],
                    const TilePlace& place, Wait wait, Mask mask, Probabilities& out, Then then) {
  const Factors factors(scales, q_scale, place);
  if (__builtin_expect(!factors.usual, false)) {
    wait();
    if (!factors.plain) {
      by_key(scores, scales.key, q_scale, mask, out);
      return then();
    }
    if (kGroups > 2 && place.one_group) {  // as AuraFlow's eight register tokens leave it
      mask(scores);
      by_group<1>(scores, scales, factors, out);
      return then();
    }
    mask(scores);
  } else {
    wait();
  }
  by_group(scores, scales, factors, out);
  then();
}

}  // namespace softmax
