// Writing results: a whole work tile's to the output, a KV split's to the workspace for
// merge_splits.
#pragma once
#include "ptx/sync.cuh"
#include "qattn/accumulator.cuh"
#include "qattn/schedule.cuh"
#include "rows.cuh"

// Eight channels' statistics, to undo the centring and scaling of V.
struct ValueChannels {
  float mean[8], spread[8];

  DEVICE void load(const ValueSpreads& all, int first) {
    load_floats(mean, all.mean + first);
    load_floats(spread, all.spread + first);
  }
  DEVICE void restore(float (&x)[8], float centred_share) const {
    UNROLL
    for (int i = 0; i < 8; ++i) x[i] = x[i] * spread[i] + mean[i] * centred_share;
  }
};

// The share of a row's weight by which V's mean returns.
DEVICE float centred_share(float row_sum, float uncentred_sum) {
  return row_sum == 0 ? 0 : 1 - uncentred_sum * ptx::reciprocal(row_sum);
}

// start_lse has left the first term there.
DEVICE void finish_lse(const Params& p, const Rows& rows, int query, float row_max, float row_sum) {
  if (!p.lse) return;
  float& lse = rows.lse(p, query);
  lse = row_sum == 0 ? -infinity() : lse + (row_max + (ptx::log2(row_sum) - kPLimitLog2)) * kLn2;
}

// `row` is the fragment's first within the block.
DEVICE void store_result(const Params& p, const WorkTile& work, const ValueSpreads& spreads,
                         int row, Accumulator& result) {
  const Rows& rows = work.rows;
  auto query = [&](int r) { return rows.first_query + row + row_in_fragment(r); };
  auto exists = [&](int r) { return query(r) < rows.sequence.queries; };
  // transpose_pad_permute ordered the channels so that a thread holds eight neighbours of each 32.
  const int first_channel = ptx::opaque(threadIdx.x) % 4 * 8;
  auto channel = [&](int part) { return 32 * part + first_channel; };
  auto gather = [&](float (&x)[8], int part, int r) {
    UNROLL
    for (int i = 0; i < 8; ++i) x[i] = result.mean(16 * part + octet_index(r, i));
  };

  const float uncentred_sum[2] = {result.uncentred_sum_of(0), result.uncentred_sum_of(1)};
  float x[8];
  result.normalize();
  if (work.split >= 0) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      if (!exists(r)) continue;
      Partial& partial = p.partial(work.split, row + row_in_fragment(r));
      partial.row_max = result.row_max[r], partial.row_sum = result.row_sum[r];
      partial.uncentred_sum = uncentred_sum[r];
      UNROLL
      for (int part = 0; part < kDim / 32; ++part) {
        gather(x, part, r);
        store_floats(partial.mean + channel(part), x);
      }
    }
    return;
  }

  float shares[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    shares[r] = centred_share(result.row_sum[r], uncentred_sum[r]);
    if (exists(r) && first_channel == 0)
      finish_lse(p, rows, query(r), result.row_max[r], result.row_sum[r]);
  }

  // No load can pass a store, so these run ahead.
  constexpr int kParts = kDim / 32, kAhead = 2;
  ValueChannels values[kAhead];
  UNROLL
  for (int part = 0; part < kAhead; ++part) values[part].load(spreads, channel(part));

  QType* const out[2] = {rows.output(p, row + row_in_fragment(0)) + channel(0),
                         rows.output(p, row + row_in_fragment(1)) + channel(0)};
  auto left = [&](int r) { return exists(r) ? p.head_dim - channel(0) : 0; };
  UNROLL
  for (int part = 0; part < kParts; ++part) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      gather(x, part, r);
      values[part % kAhead].restore(x, shares[r]);
      store_octet(out[r], 32 * part, left(r), x);
    }
    ptx::schedule_fence();
    if (part + kAhead < kParts) values[part % kAhead].load(spreads, channel(part + kAhead));
  }
}

constexpr int kMergeRows = MERGE_THREADS / (kDim / 8);
static_assert(kCtaQ % kMergeRows == 0, "a block merges rows of one work");

// Merges KV splits by their log-sum-exp. A thread takes eight channels of a row.
extern "C" __global__ void __launch_bounds__(MERGE_THREADS, 1)
    merge_splits(const __grid_constant__ Params p) {
  const int block = blockIdx.x / (kCtaQ / kMergeRows), channel = threadIdx.x % (kDim / 8) * 8;
  const int row = blockIdx.x % (kCtaQ / kMergeRows) * kMergeRows + threadIdx.x / (kDim / 8);
  const Rows rows(p, p.unsplit_work_tiles + block);
  const int query = rows.first_query + row;
  ptx::wait_for_previous_kernel();
  if (query >= rows.sequence.queries) return;

  ValueChannels values;
  values.load(rows.channels(p).v, channel);
  float row_max = -kFloatMax, row_sum = 0, uncentred_sum = 0, x[8] = {};
  UNROLL_BY(4)
  for (int part = 0; part < p.kv_splits; ++part) {
    const Partial& partial = p.partial(block * p.kv_splits + part, row);
    float mean[8];
    load_floats(mean, partial.mean + channel);
    const float new_max = fmaxf(row_max, partial.row_max), rescale = ptx::exp2(row_max - new_max);
    const float factor = ptx::exp2(partial.row_max - new_max), weight = partial.row_sum * factor;
    uncentred_sum = uncentred_sum * rescale + partial.uncentred_sum * factor;
    row_max = new_max, row_sum = row_sum * rescale + weight;
    UNROLL
    for (int i = 0; i < 8; ++i) x[i] = x[i] * rescale + mean[i] * weight;
  }
  UNROLL
  for (int i = 0; i < 8; ++i) x[i] *= inverse_of_sum(row_sum);
  values.restore(x, centred_share(row_sum, uncentred_sum));
  store_octet(rows.output(p, row), channel, p.head_dim, x);
  if (channel == 0) finish_lse(p, rows, query, row_max, row_sum);
}
