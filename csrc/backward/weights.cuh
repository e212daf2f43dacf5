// Turns one tile's scores into the weights of the last product: P for dv, else dS.
//
// Each token has scales of its own, so there is one path whatever the data.
#pragma once
#include "backward/schedule.cuh"
#include "backward/transposed_mask.cuh"
#include "ptx/bfloat_pairs.cuh"
#include "qattn/softmax.cuh"

// The terms of log2 P for a thread's two rows.
struct RowTerms {
  Affine of[2];

  DEVICE RowTerms(const TileTerms& terms, int row) : of{terms.log_p[row], terms.log_p[row + 8]} {}
};

// The terms of dP for a thread's two rows, as pairs. Only queries have offsets.
struct DpTerms {
  u32 scales, offsets;

  DEVICE DpTerms(const TileTerms& terms, int row)
      : scales(terms.dp_scale.of_rows(row)), offsets(terms.dp_offset.of_rows(row)) {}
};

// Applies the masks to a tile whose place is masked. `row` is the fragment's first within the tile.
template <Pass kPass, class Logit>
DEVICE void mask_tile(const Params& p, const RowBlock<kPass>& block, const TileInfo& info,
                      int row_tile, int row, Logit (&logits)[kScores]) {
  TilePlace place = info.place;
  if (!kReadsMask) place.on_edge = true, place.reads_mask = false;
  const Rows queries(p, block.b, info.column.head, kPass == Pass::dq ? row_tile : info.column.tile,
                     block.sequence);
  if constexpr (kPass == Pass::dq) TileMask(p, queries, row, place).apply(logits);
  else TransposedMask(p, queries, row, place).apply(logits);
}

// The first product's result. A tile calls mask(), and then takes each score's P.
template <Pass kPass>
struct Logits {
  // A bias is added to logits. Any other mask can hide raw scores, and leave their arithmetic to be
  // interleaved with the exponentials.
  static constexpr bool kMasksLogits = kReadsMask && !kBoolMask;

  Scores x;
  const TileTerms& columns;
  const TileInfo& info;
  // Read before the scores are waited for.
  const bool masked = info.place.on_edge | (kReadsMask && info.place.reads_mask);
  const u32 own_column = ptx::opaque(threadIdx.x) % 4 * 2;  // first_column(), but not kept

  DEVICE Logits(const TileTerms& columns, const TileInfo& info) : columns(columns), info(info) {}

  DEVICE float log_p(const RowTerms& rows, int i) const {
    const float4 two =
        *reinterpret_cast<const float4*>(columns.log_p + own_column + column_of(i & ~1));
    const Affine row = rows.of[row_of(i)],
                 column = i % 2 ? Affine{two.z, two.w} : Affine{two.x, two.y};
    const float score = __uint_as_float(x[i]);
    return kPass == Pass::dq ? row(column(score)) : column(row(score));
  }

  // `row` is the fragment's first within the tile.
  DEVICE void mask(const Params& p, const RowBlock<kPass>& block, int row_tile, int row,
                   const RowTerms& rows) {
    UNROLL
    for (int i = 0; kMasksLogits && i < kScores; ++i)
      x[i] = __float_as_uint(log_p(rows, i)), ptx::pin(x[i]);
    if (kMasksLogits) ptx::arithmetic_fence();
    if (__builtin_expect(!masked, true)) return;
    if constexpr (kMasksLogits)
      mask_tile(p, block, info, row_tile, row, reinterpret_cast<float (&)[kScores]>(x));
    else mask_tile(p, block, info, row_tile, row, x);
  }

  DEVICE float p(const RowTerms& rows, int i) const {
    return ptx::exp2(kMasksLogits ? __uint_as_float(x[i]) : log_p(rows, i));
  }

  // P times dO's scales, filling the unsigned format in each row. A weight that is not finite makes
  // its row's `p_scale` so.
  DEVICE Probabilities quantize_p(const RowTerms& rows) {
    UNROLL
    for (int i = 0; i < kScores; ++i) x[i] = __float_as_uint(p(rows, i));
    Probabilities out;
    float fill[2], filled[kScores];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float most = across_lanes<MaxNan, 4>(__uint_as_float(largest_score<kCtaK>(x + 2 * r)));
      out.p_scale[r] = ptx::max_nan(most * (1 / kPLimit), kQkScaleFloor);
      out.tile_max[r] = 0, out.tile_sum[r] = 1;  // which only tells that a tile has been added
      fill[r] = ptx::flushed_reciprocal(out.p_scale[r]);
    }
    UNROLL
    for (int i = 0; i < kScores; ++i) filled[i] = __uint_as_float(x[i]) * fill[row_of(i)];
    out.quantize(filled);
    return out;
  }
};

// A tile's weights as pairs of bfloat16, whose rounding is a tenth of INT8's. These loops are bound
// by the number of their instructions.
struct WeightPairs {
  alignas(16) u32 pairs[kScores / 2];
  u32 largest[2];

  WeightPairs() = default;
  // The weights start as P.
  template <Pass kPass>
  DEVICE WeightPairs(const Logits<kPass>& logits, const RowTerms& rows) {
    UNROLL
    for (int i = 0; i < kScores; i += 2)
      pairs[i / 2] = ptx::pairs::pack(logits.p(rows, i), logits.p(rows, i + 1));
  }

  // Takes the place of Logits::quantize_p under kHandsOverP.
  DEVICE Probabilities quantize_p(const TileTerms& columns) {
    UNROLL
    for (int i = 0; i < kScores; i += 2)
      replace(i, ptx::pairs::multiply(pairs[i / 2], columns.dp_scale.pair(i)));
    Probabilities out = filling<Format::uint8>({1, 1});
    UNROLL
    for (int r = 0; r < 2; ++r) out.tile_max[r] = 0, out.tile_sum[r] = 1;
    return out;
  }

  // Gives score i and the next their last value. The scores come in order.
  DEVICE void replace(int i, u32 pair) {
    const int r = row_of(i);
    pairs[i / 2] = pair;
    largest[r] = i == 2 * r ? pair : ptx::pairs::larger_magnitude(largest[r], pair);
  }

  // Each row fills the format, times its sign. A weight that is not finite makes its row's
  // `p_scale` so.
  template <Format kFormat>
  DEVICE Probabilities filling(const float (&signs)[2]) const {
    using namespace ptx::pairs;
    constexpr float kLimit = kFormat == Format::int8 ? kQkLimit : kPLimit;
    u32 most = larger_magnitude(__byte_perm(largest[0], largest[1], 0x5410),
                                __byte_perm(largest[0], largest[1], 0x7632));
    UNROLL
    for (int lane = 1; lane < 4; lane *= 2)
      most = larger_magnitude(most, __shfl_xor_sync(kWholeWarp, most, lane));

    Probabilities out;
    u32 fill[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float scale = ptx::max_nan(fabsf(half(most, r)) * (1 / kLimit), kQkScaleFloor);
      const u32 bits = __float_as_uint(copysignf(ptx::flushed_reciprocal(scale), signs[r]));
      fill[r] = twice(bits, 1);  // rounded towards zero
      out.p_scale[r] = ptx::flushed_reciprocal(half(bits, 1));
    }
    UNROLL
    for (int i = 0; i < kPWords; ++i) {
      const u32* own = pairs + i / 2 * 4 + i % 2;
      out.words[i] =
          to_bytes<kFormat>(multiply(own[0], fill[i % 2]), multiply(own[2], fill[i % 2]));
    }
    return out;
  }
};

// dS = P * (dP - delta), times the scales of K for dq, or of Q for dk.
template <Pass kPass>
struct ScoreGradients : WeightPairs {
  u32 sums[2] = {};

  DEVICE void differentiate(const Scores& product, const DpTerms& rows, const TileTerms& columns) {
    using namespace ptx::pairs;
    u32 dp[kScores / 2];  // first, to free registers for the columns' terms
    UNROLL
    for (int i = 0; i < kScores; i += 2) {
      const float scale = half(rows.scales, row_of(i));
      const Affine by_row = {scale, -kScoreBias * scale};
      dp[i / 2] =
          pack(by_row(__uint_as_float(product[i])), by_row(__uint_as_float(product[i + 1])));
    }
    UNROLL
    for (int i = 0; i < kScores; i += 2) {
      const int r = row_of(i);
      const u32 offset = kPass == Pass::dq ? twice(rows.offsets, r) : columns.dp_offset.pair(i);
      u32 ds = multiply(pairs[i / 2], fma(dp[i / 2], columns.dp_scale.pair(i), offset));
      if constexpr (kPass == Pass::dq)
        sums[r] = add(sums[r], ds), ds = multiply(ds, columns.k_scale.pair(i));
      replace(i, ds);
    }
  }

  // Each row takes the sign that opposes its offset in the running sum.
  DEVICE Probabilities quantize(const float (&offsets)[2]) const {
    Probabilities out = filling<Format::int8>({-offsets[0], -offsets[1]});
    UNROLL
    for (int r = 0; r < 2; ++r)
      out.tile_sum[r] = ptx::pairs::half(sums[r], 0) + ptx::pairs::half(sums[r], 1);
    return out;
  }
};
