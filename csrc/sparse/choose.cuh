// The tiles that are computed in full. `estimate` leaves each tile's priority in `chosen`, as a bin
// on a logarithmic scale, and `choose` compares it with the threshold of the head.
#pragma once
#include "sparse/block.cuh"
#include "sparse/product.cuh"

constexpr int kEstimateThreads = ESTIMATE_THREADS, kChooseThreads = CHOOSE_THREADS;
constexpr int kEstimateRows = ESTIMATE_ROWS;  // query blocks that a block takes
constexpr int kQueryPools = kCtaQ / kPool, kKeyPools = kCtaK / kPool;
static_assert(kEstimateRows == 8 && 4 % kKeyPools == 0, "a lane must hold whole tiles");

constexpr int kNever = 0, kAlways = kBins - 1;  // the bins of tiles that have no need of a priority

// A head's tiles. The contested ones are those that `density` is a share of.
struct TileGrid {
  int dense_tokens, first_masked, first_masked_row;

  DEVICE explicit TileGrid(const Head& head)
      : dense_tokens(head.p.dense_tokens), first_masked(head.parts()[1].end) {
    first_masked_row = first_masked < head.p.tokens ? first_masked / kCtaQ : head.p.query_blocks;
  }

  DEVICE int contested() const {
    const int rows = max(first_masked_row - ceil_div(dense_tokens, kCtaQ), 0);
    return rows * (ceil_div(first_masked, kCtaK) - ceil_div(dense_tokens, kCtaK));
  }

  // Priorities from 2^-48 to 2^16 have bins, in steps of a fifth.
  DEVICE int bin(int block, int tile, float priority) const {
    const int query = block * kCtaQ, key = tile * kCtaK;
    const bool diagonal = key < query + kCtaQ && query < key + kCtaK;
    if (diagonal || min(query, key) < dense_tokens) return kAlways;
    if (key >= first_masked) return kNever;
    if (block >= first_masked_row) return kAlways;
    return fminf(fmaxf(4 * (ptx::log2(priority) + 48), kNever + 1), kAlways - 1);
  }
};

// The logarithm of a sum of exponentials, in base 2, for finite arguments.
struct LogSumExp {
  DEVICE float operator()(float a, float b) const {
    return fmaxf(a, b) + ptx::log2(1 + ptx::exp2(-fabsf(a - b)));
  }
};

// Column 8m + i is pool m of the block's query block i, so a lane holds whole tiles.
using PooledQueries = float16[kQueryPools * kEstimateRows][kDim + kRowPadding];

// The logits of the block's pooled queries for 32 pooled keys.
struct PooledLogits : Product<kQueryPools> {
  PoolWeight weight[4];

  DEVICE PooledLogits(const Head& head, const PooledQueries& q, int first_pool) {
    const float16* const k = head.pooled_centred(first_pool + row(0), depth());
    UNROLL
    for (int r = 0; r < 4; ++r) weight[r] = (&head.pool_weight(first_pool + row(0)))[r];
    UNROLL_BY(2)
    for (int channel = 0; channel < kDim; channel += 32) {
      Halves rows[4];
      UNROLL
      for (int r = 0; r < 4; ++r) rows[r] = load_halves(k + pooled_offset(r, channel));
      add(rows, [&](int column) { return q[column] + channel; });
    }
  }
  DEVICE float logit(int r, int m, int c) const { return at(r, m, c) + weight[r].bias_log2; }
};

// It computes the logits twice: for each pooled query's log-sum-exp, and then for its softmax.
extern "C" __global__ void __launch_bounds__(kEstimateThreads, 2)
    estimate(const __grid_constant__ SelectionArguments p) {
  constexpr int kWarps = kEstimateThreads / 32, kColumns = kQueryPools * kEstimateRows;
  __shared__ alignas(16) PooledQueries q;
  __shared__ float lse_of_warp[kWarps][kColumns];
  __shared__ int histogram[kBins];
  const Head head(p);
  const int member = head.block % p.heads_per_kv_head;
  const int first_block = head.block / p.heads_per_kv_head * kEstimateRows;
  auto pool_of = [&](int column) { return (first_block + column % 8) * kQueryPools + column / 8; };

  UNROLL_BY(4)
  for (int i = threadIdx.x * 8; i < kColumns * kDim; i += kEstimateThreads * 8) {
    const float16* from = head.pooled_q(member, min(pool_of(i / kDim), p.pools - 1));
    store_halves(q[i / kDim] + i % kDim, load_halves(from + i % kDim));
  }
  for (int bin = threadIdx.x; bin < kBins; bin += kEstimateThreads) histogram[bin] = 0;
  __syncthreads();

  float lse[2 * kQueryPools];
  UNROLL
  for (float& x : lse) x = -kFloatMax;
  ROLLED
  for (int first = 32 * warp_index(); first < p.pools; first += kEstimateThreads) {
    const PooledLogits s(head, q, first);
    UNROLL
    for (int i = 0; i < 2 * kQueryPools; ++i) {
      float row_max = lse[i];
      UNROLL
      for (int r = 0; r < 4; ++r) row_max = fmaxf(row_max, s.logit(r, i / 2, i % 2));
      float row_sum = ptx::exp2(lse[i] - row_max);
      UNROLL
      for (int r = 0; r < 4; ++r) row_sum += ptx::exp2(s.logit(r, i / 2, i % 2) - row_max);
      lse[i] = row_max + ptx::log2(row_sum);
    }
  }
  UNROLL
  for (int i = 0; i < 2 * kQueryPools; ++i) {
    lse[i] = across_lanes<LogSumExp, 32, 4>(lse[i]);
    if (lane_index() < 4) lse_of_warp[warp_index()][PooledLogits::column(i / 2, i % 2)] = lse[i];
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < 2 * kQueryPools; ++i) {
    const int column = PooledLogits::column(i / 2, i % 2);
    lse[i] = across_lanes<LogSumExp, 4 * kWarps, 4>(lse_of_warp[lane_index() / 4 % kWarps][column]);
    if (pool_of(column) >= p.pools) lse[i] = infinity();
  }

  const TileGrid grid(head);
  ROLLED
  for (int first = 32 * warp_index(); first < p.pools; first += kEstimateThreads) {
    const PooledLogits s(head, q, first);
    UNROLL
    for (int i = 0; i < 8; i += kKeyPools) {
      const int c = i / 4, block = first_block + s.column(0, c);
      const int tile = (first + s.row(i % 4)) / kKeyPools;
      float priority = 0;
      UNROLL
      for (int r = i % 4; r < i % 4 + kKeyPools; ++r) {
        float share = 0;  // fmaxf drops NaN
        UNROLL
        for (int m = 0; m < kQueryPools; ++m)
          share += fmaxf(ptx::exp2(s.logit(r, m, c) - lse[2 * m + c]), 0);
        priority = fmaf(share, s.weight[r].harm, priority);
      }
      if (block >= p.query_blocks || tile >= p.key_tiles) continue;
      const int bin = grid.bin(block, tile, priority);
      head.chosen(member)[block * p.key_tiles + tile] = bin;
      if (bin != kNever) atomicAdd(histogram + bin, 1);
    }
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kEstimateThreads)
    if (histogram[bin]) atomicAdd(head.histogram(member) + bin, histogram[bin]);
}

// Bins above the threshold are chosen whole. The one that it lies in gives a share of its tiles,
// which the golden ratio spreads evenly over the head.
extern "C" __global__ void __launch_bounds__(kChooseThreads)
    choose(const __grid_constant__ SelectionArguments p) {
  constexpr int kTiles = CHOOSE_TILES;  // a thread
  __shared__ float share[kBins];
  const Head head(p);
  const int member = head.block % p.heads_per_kv_head, tiles = p.query_blocks * p.key_tiles;
  const int first = head.block / p.heads_per_kv_head * kChooseThreads * kTiles + threadIdx.x;
  u8* const chosen = head.chosen(member);

  int bin[kTiles];
  UNROLL
  for (int i = 0; i < kTiles; ++i)
    bin[i] = first + i * kChooseThreads < tiles ? chosen[first + i * kChooseThreads] : 0;
  if (warp_index() == 0) {
    const LaneBins bins(head.histogram(member));
    const int contested = TileGrid(head).contested();
    const int pooled = contested - __float2int_rn(p.density * contested);
    UNROLL
    for (int i = 0; i < bins.kCount; ++i) {
      const float wanted = bins.before[i] + bins.count[i] - pooled;
      share[bins.first() + i] = bins.first() + i == kAlways ? 1 : wanted / max(bins.count[i], 1);
    }
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < kTiles; ++i) {
    const u32 tile = first + i * kChooseThreads;
    if (tile < tiles) chosen[tile] = (tile * 0x9e3779b9u >> 8) * 0x1p-24f < share[bin[i]];
  }
}
