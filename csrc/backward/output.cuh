// A pass's running sum, and writing it out.
#pragma once
#include "backward/restore.cuh"
#include "backward/schedule.cuh"
#include "qattn/accumulator.cuh"

// The forward kernels' accumulator, but not normalized: the LSE has made the weights absolute.
//
// No product is converted to a float. Those of unsigned P read as multiples of 2^-149, as in the
// forward pass, whose lazy rescaling keeps them in range. Those of dS are added to kScoreBias. Its
// sum in `offsets` stays small, as each tile takes the sign that opposes it.
template <Pass kPass>
struct GradientSum : Accumulator {
  static constexpr bool kSigned = kPass != Pass::dv;
  static constexpr Format kFormat = kSigned ? Format::int8 : Format::uint8;

  // For P, after check_max().
  DEVICE void begin_tile(const Probabilities& weights) {
    if constexpr (!kSigned) Accumulator::begin_tile(weights);
    UNROLL
    for (int r = 0; kSigned && r < 2; ++r) {
      weight[r] = weights.p_scale[r], row_sum[r] += weights.tile_sum[r];
      offsets[r] += kScoreBias * weight[r];
    }
  }
  DEVICE void finish() {
    UNROLL
    for (int r = 0; !kSigned && r < 2; ++r) {
      offsets[r] = across_lanes<Sum, 4>(offsets[r]) * kVOffset;
      weight[r] = ptx::exp2(row_max[r]);
    }
  }
  DEVICE float operator[](int i) const {
    const float sum = o[i] - offsets[row_of(i)];
    return kSigned ? sum : sum * kUnboost * weight[row_of(i)];
  }
};

// Our conversions clamp. A gradient that overflows T becomes NaN, so that a loss scaler sees it.
template <class T>
DEVICE float nan_on_overflow(float x) {
  return x + 0 * (kSame<T, float16> ? x * 0x1p112f : x);
}

// A row of dS should sum to dLSE. Moving the excess into delta mends peaked rows for dk. A query's
// terms also take in Q's scale, as a factor whose rounding is common to dP and delta.
DEVICE void prepare_for_dk(TileTerms& terms, int query, float excess) {
  const float q_scale = terms.log_p[query].scale, before = terms.dp_scale.get(query);
  const float after = PerToken::rounded(before * q_scale);
  const float factor = after > kQkScaleFloor ? after * ptx::reciprocal(before) : q_scale;
  terms.dp_scale.set(query, after);
  terms.dp_offset.set(query, (terms.dp_offset.get(query) - excess) * factor);
}

// `row` is the fragment's first within its tile.
template <Pass kPass>
DEVICE void store_gradient(const BackwardParams& p, const RowBlock<kPass>& block, int tile, int row,
                           GradientSum<kPass>& sum) {
  constexpr bool kOfQueries = kPass == Pass::dq;
  const GradientArguments& g = p.gradients;
  QType* const tensor = kOfQueries ? g.dq : kPass == Pass::dk ? g.dk : g.dv;
  const Strides& strides = kOfQueries          ? g.dq_strides
                           : kPass == Pass::dk ? g.dk_strides
                                               : g.dv_strides;
  const Sequence& sequence = block.sequence;
  const Channels& channels = (kPass == Pass::dv ? p.ov : p.qk).channels(block.b, block.kv_head);
  // Q's scales include sm_scale, in log2.
  const float factor = kOfQueries ? p.qk.scale : kPass == Pass::dk ? kLn2 : 1;

  sum.finish();
  QType* to[2];
  int width[2];
  float d_lse[2] = {};
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int own = row + row_in_fragment(r), token = tile * kTileTokens + own;
    const bool exists = token < (kOfQueries ? sequence.queries : sequence.keys);
    width[r] = exists ? p.qk.head_dim : 0;
    to[r] =
        tensor + (kOfQueries ? strides.of(block.b, block.first_head, sequence.query_start + token)
                             : strides.of(block.b, block.kv_head, sequence.key_start + token));
    if constexpr (kOfQueries) {
      TileTerms& terms = block.rows(p, tile).terms;
      const bool fully_masked = !exists || terms.log_p[own].offset == -infinity();
      if (p.ov.lse && !fully_masked)
        d_lse[r] = Rows(p.ov, block.b, block.first_head, tile, sequence).lse(p.ov, token);
      const float excess = across_lanes<Sum, 4>(sum.row_sum[r]) - d_lse[r];
      if (first_column() == 0 && !fully_masked) prepare_for_dk(terms, own, excess);
    }
  }

  UNROLL
  for (int first = 0; first < kDim; first += 32) {
    const int channel = first + 4 * first_column();
    Octet<bfloat16> rotated[2];  // whose rounding is a tenth of that of the products
    auto value = [&](int i) { return nan_on_overflow<bfloat16>(sum[first / 2 + i]); };
    UNROLL
    for (int i = 0; i < 16; i += 2)
      rotated[row_of(i)].words[i / 4] = ptx::pack2<bfloat16>(value(i), value(i + 1));
    float x[2][8], mean[8] = {};
    restore<kOfQueries ? Restore::keys : Restore::queries>(rotated, channels.q, first, x);
    if (kOfQueries && p.ov.lse) load_floats(mean, channels.k_mean + channel);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      UNROLL
      for (int i = 0; i < 8; ++i) {
        if (kOfQueries) x[r][i] += d_lse[r] * mean[i];
        x[r][i] = nan_on_overflow<QType>(x[r][i] * factor);
      }
      store_octet(to[r], channel, width[r], x[r]);
    }
  }
}
