// Turns one tile's scores into P. Logits are in log2.
//
// V's scales move into P, which then fills its format in every row of every tile. A row's true
// weights times V's scales are P * exp2(top) * gain / kPLimit.
#pragma once
#include "ptx/convert.cuh"
#include "qattn/fragment.cuh"
#include "workspace.cuh"

struct Probabilities {
  u32 words[kPWords];  // P, as the first operand of P times V
  float top[2], gain[2];
  float sum[2];        // this thread's share of the unrounded weights, over exp2(top) / kPLimit
  u32 rounded_sum[2];  // this thread's share of integer P, to take V's offset out again
};

namespace softmax {

using Scores = u32[kScores];
constexpr int kGroupScores = kScores / kGroups;

DEVICE float score(u32 word) {
  return kQkFormat == Format::int8 ? __int2float_rn(word) : __uint_as_float(word);
}

DEVICE u32 larger_score(u32 a, u32 b) {
  if constexpr (kQkFormat == Format::int8) return max(int(a), int(b));
  else return __float_as_uint(fmaxf(__uint_as_float(a), __uint_as_float(b)));
}

template <Format kFormat = kPvFormat>
DEVICE void pack(const float (&p)[kScores], Probabilities& out) {
  out.rounded_sum[0] = out.rounded_sum[1] = 0;
  UNROLL for (int i = 0; i < kPWords; ++i) {
    if constexpr (kFormat == Format::fp16) {
      out.words[i] = ptx::pack_halves(p[2 * i], p[2 * i + 1]);
    } else {
      const int first = i / 2 * 8 + i % 2 * 2;
      out.words[i] = ptx::pack4<kFormat>(p[first], p[first + 1], p[first + 4], p[first + 5]);
      if (kIntegerPv) out.rounded_sum[i % 2] = __dp4a(out.words[i], 0x01010101u, out.rounded_sum[i % 2]);
    }
  }
}

// Whether the whole warp can take by_group.
DEVICE bool is_plain(const GroupScales (&groups)[kGroups], const float (&q_scale)[2]) {
  // Beyond this factor, a logit's rounding error in by_group could overflow P.
  constexpr float kLargestFactor = 1000 / (kQkLimit * kQkLimit);
  u32 uneven = 0;
  float k_scale = groups[0].k;
  UNROLL for (int g = 0; g < kGroups; ++g) {
    uneven |= groups[g].k_uneven | u32(groups[g].v_uneven) << 16;
    if (g) k_scale = fmaxf(k_scale, groups[g].k);
  }
  return !__any_sync(kWholeWarp, uneven || k_scale * fmaxf(q_scale[0], q_scale[1]) > kLargestFactor);
}

// The usual tile: nothing is masked and groups share their scales. The maximum is taken on raw
// scores, and all scales fold into one multiply-add before the exponential.
DEVICE void by_group(const Scores& scores, const GroupScales (&groups)[kGroups],
                     const float (&q_scale)[2], Probabilities& out) {
  float factor[kGroups][2];
  UNROLL for (int r = 0; r < 2; ++r) {
    float top;
    UNROLL for (int g = 0; g < kGroups; ++g) {
      const u32* own = scores + g * kGroupScores + 2 * r;
      u32 most = larger_score(own[0], own[1]);
      UNROLL for (int i = 4; i < kGroupScores; i += 4)
        most = larger_score(larger_score(most, own[i]), own[i + 1]);
      factor[g][r] = q_scale[r] * groups[g].k;
      const float group_top = score(most) * factor[g][r] + groups[g].v_log2;
      top = g ? fmaxf(top, group_top) : group_top;
    }
    out.top[r] = across_lanes<Max, 4>(top), out.gain[r] = 1;
  }

  float p[kScores];
  UNROLL for (int g = 0; g < kGroups; ++g) {
    float offset[2], sum[2];
    UNROLL for (int r = 0; r < 2; ++r) offset[r] = (groups[g].v_log2 + kPLimitLog2) - out.top[r];
    UNROLL for (int j = 0; j < kGroupScores; ++j) {
      const int i = g * kGroupScores + j, r = row_of(i);
      p[i] = ptx::exp2(score(scores[i]) * factor[g][r] + offset[r]);
      sum[r] = j == 2 * r ? p[i] : sum[r] + p[i];
    }
    UNROLL for (int r = 0; r < 2; ++r)
      out.sum[r] = g ? out.sum[r] + sum[r] * groups[g].v_inverse : sum[r] * groups[g].v_inverse;
  }
  pack(p, out);
}

// Any other tile: each key has its own scales, and `mask` may change any logit.
template <class Mask>
DEVICE void by_key(const Scores& scores, const KeyScales* keys, const float (&q_scale)[2], Mask mask,
                   Probabilities& out) {
  // Read twice, since there are no registers to keep them in.
  auto scales_of = [&](int i) {
    return reinterpret_cast<const u32*>(keys + first_column())[column_of(i)];
  };
  float p[kScores];
  UNROLL for (int i = 0; i < kScores; ++i) {
    // A value that is not finite spoils the rows that see its key.
    const u32 both = scales_of(i);
    const float k_scale = ptx::unpack<bfloat16>(both, 0) + 0 * ptx::unpack<bfloat16>(both, 1);
    p[i] = score(scores[i]) * k_scale * q_scale[row_of(i)];
  }
  mask(p);
  __syncwarp();

  float top[2] = {-kFloatMax, -kFloatMax};  // finite, so that -inf - top is -inf
  UNROLL for (int i = 0; i < kScores; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], p[i]);
  UNROLL for (int r = 0; r < 2; ++r) out.top[r] = across_lanes<Max, 4>(top[r]);

  float sum[2] = {}, gain[2] = {0x1p-60f, 0x1p-60f}, fill[2];
  UNROLL for (int i = 0; i < kScores; ++i) {
    const int r = row_of(i);
    p[i] = ptx::exp2(p[i] - out.top[r]);
    sum[r] += p[i];
    p[i] *= fmaxf(ptx::unpack<bfloat16>(scales_of(i), 1), 0);
    gain[r] = fmaxf(gain[r], p[i]);
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    out.sum[r] = sum[r] * kPLimit;
    out.gain[r] = across_lanes<Max, 4>(gain[r]);
    fill[r] = kPLimit * ptx::reciprocal(out.gain[r]);
  }
  UNROLL for (int i = 0; i < kScores; ++i) p[i] *= fill[row_of(i)];
  pack(p, out);
}

// `mask` is called on the logits if `masked`.
template <class Mask>
DEVICE void of_tile(const Scores& scores, const TileScales& scales, const float (&q_scale)[2], bool masked,
                    Mask mask, Probabilities& out) {
  GroupScales groups[kGroups];
  UNROLL for (int g = 0; g < kGroups; ++g) groups[g] = scales.group[g];
  if (is_plain(groups, q_scale) & !masked) {
    by_group(scores, groups, q_scale, out);
  } else {
    by_key(scores, scales.key, q_scale, [&](float (&logits)[kScores]) { if (masked) mask(logits); }, out);
  }
}

}  // namespace softmax
