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

  // Where the weights are P, check_max() comes before this.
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

// A token's row of a pass's gradient. One beyond the end takes nothing.
struct GradientRow {
  QType* start;
  int width;

  template <Pass kPass>
  DEVICE GradientRow(const BackwardParams& p, const RowBlock<kPass>& block, int token) {
    const GradientArguments& g = p.gradients;
    const Sequence& sequence = block.sequence;
    if constexpr (kPass == Pass::dq) {
      start = g.dq + g.dq_strides.of(block.b, block.first_head, sequence.query_start + token);
    } else {
      const Strides& strides = kPass == Pass::dk ? g.dk_strides : g.dv_strides;
      start = (kPass == Pass::dk ? g.dk : g.dv) +
              strides.of(block.b, block.kv_head, sequence.key_start + token);
    }
    width = token < (kPass == Pass::dq ? sequence.queries : sequence.keys) ? p.qk.head_dim : 0;
  }

  DEVICE void store(int channel, float (&x)[8], float factor) const {
    UNROLL
    for (float& value : x) value = nan_on_overflow<QType>(value * factor);
    store_octet(start, channel, width, x);
  }
};

// Passes on what the dq pass has found out about a thread's row r, and returns the row's dLSE.
DEVICE float finish_query(const BackwardParams& p, const RowBlock<Pass::dq>& block, int tile,
                          int row, const GradientSum<Pass::dq>& sum, int r) {
  const int own = row + row_in_fragment(r), query = tile * kTileTokens + own;
  TileTerms& terms = block.rows(p, tile).terms;
  const bool fully_masked =
      query >= block.sequence.queries || terms.log_p[own].offset == -infinity();
  float d_lse = 0, size = 0;
  if (p.ov.lse && !fully_masked)
    d_lse = Rows(p.ov, block.b, block.first_head, tile, block.sequence).lse(p.ov, query);
  const float excess = across_lanes<Sum, 4>(sum.row_sum[r]) - d_lse;
  UNROLL
  for (int i = 0; i < kDim / 2; ++i)
    if (row_of(i) == r) size = ptx::max_nan(size, fabsf(sum[i]));
  size = across_lanes<MaxNan, 4>(size);
  if (first_column() == 0 && !fully_masked) {
    prepare_for_dk(terms, own, excess);
    auto& record = p.records(block.b, block.first_head, block.sequence)[query].for_judge;
    record.excess += excess, record.dq_size = size;
  }
  return d_lse;
}

// `row` is the fragment's first within its tile.
template <Pass kPass>
DEVICE void store_gradient(const BackwardParams& p, const RowBlock<kPass>& block, int tile, int row,
                           GradientSum<kPass>& sum) {
  constexpr bool kOfQueries = kPass == Pass::dq;
  const Channels& channels = (kPass == Pass::dv ? p.ov : p.qk).channels(block.b, block.kv_head);
  // Q's scales include sm_scale, in log2.
  const float factor = kOfQueries ? p.qk.scale : kPass == Pass::dk ? kLn2 : 1;

  sum.finish();
  const int first_token = tile * kTileTokens + row;
  const GradientRow to[2] = {{p, block, first_token + row_in_fragment(0)},
                             {p, block, first_token + row_in_fragment(1)}};
  float d_lse[2] = {};
  UNROLL
  for (int r = 0; r < 2; ++r)
    if constexpr (kOfQueries) d_lse[r] = finish_query(p, block, tile, row, sum, r);

  // With this in its body, NVRTC 12.6 would leave the loop rolled, and the sum in local memory.
  auto store_part = [&](int first) {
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
      for (int i = 0; kOfQueries && i < 8; ++i) x[r][i] += d_lse[r] * mean[i];
      to[r].store(channel, x[r], factor);
    }
  };
  UNROLL
  for (int first = 0; first < kDim; first += 32) store_part(first);
}
