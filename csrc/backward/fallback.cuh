// The gradients of the heads that judge_heads has marked, from the caller's own Q, K, V and dO.
//
// Both kernels are launched in every call, so that the host need not wait for the verdict, and end
// at once where no head is marked. They use neither O nor the LSE, whose rounding is one of the
// causes: the first works out each query's softmax and delta again, and the second runs the three
// passes. A warp takes 16 rows by itself.
#pragma once
#include "backward/output.cuh"
#include "backward/weights.cuh"
#include "unquantized.cuh"

constexpr int kFallbackThreads = FALLBACK_THREADS;
// A step takes this many columns, and loads this many parts of 32 channels at once.
constexpr int kStepColumns = kDim == 256 ? 16 : 32, kStepScores = kStepColumns / 2;
constexpr int kParts = kAligned && kOnTensorCores<QType, QType> ? 2 : 1;
using StepScores = float[kStepScores];

// Writes what a whole warp has worked out to shared memory that only this warp reads.
template <class T>
DEVICE void store_for_warp(T& to, const T& value) {
  __syncwarp();
  if (lane_index() == 0) to = value;
  __syncwarp();
}

// A warp's rows of a pass, and the columns that they meet.
template <Pass kPass>
struct FallbackRows {
  static constexpr bool kOfQueries = kPass == Pass::dq;
  static constexpr int kTileWarps = kTileTokens / 16, kBlockWarps = kRowTiles * kTileWarps;
  const BackwardParams& p;
  const RowBlock<kPass>& block;  // in shared memory, for want of registers
  const int tile, row;           // the fragment's first, within that tile

  DEVICE FallbackRows(const BackwardParams& p, const RowBlock<kPass>& block, u32 warp)
      : p(p),
        block(block),
        tile(block.first_tile + warp / kTileWarps),
        row(warp % kTileWarps * 16) {}

  DEVICE int tokens(bool of_queries) const {
    return of_queries ? block.sequence.queries : block.sequence.keys;
  }
  DEVICE int own_token(int r) const { return tile * kTileTokens + row + row_in_fragment(r); }
  DEVICE bool exist() const {
    return block.exists() && tile * kTileTokens + row < tokens(kOfQueries);
  }

  // A thread's channels of every eighth token from `first` on, in Q or K, or for `p.ov` in dO or V.
  // Tokens beyond the end repeat the last one.
  template <int N>
  DEVICE EighthTokens<QType, N> tokens_of(const Params& pair, bool of_queries, int head,
                                          int first) const {
    const Strides& strides = of_queries ? pair.q_strides : pair.k_strides;
    const int start = of_queries ? block.sequence.query_start : block.sequence.key_start;
    const i64 offset = strides.of(block.b, of_queries ? head : block.kv_head, start);
    const Row<QType> token_0((of_queries ? pair.q : pair.k) + offset, strides.channel,
                             4 * first_column(), pair.head_dim);
    return {token_0, strides.token, first + lane_index() / 4, tokens(of_queries) - 1};
  }
  DEVICE auto step_columns(const Params& pair, int head, int first) const {
    return tokens_of<kStepColumns / 8>(pair, !kOfQueries, head, first);
  }

  // The scores, or for `p.ov` dP, of one step of columns from `first` on.
  DEVICE void multiply(StepScores& products, const Params& pair, int head, int first) const {
    const auto own = tokens_of<2>(pair, kOfQueries, head, tile * kTileTokens + row);
    const auto others = step_columns(pair, head, first);
    UNROLL
    for (float& x : products) x = 0;
    ROLLED
    for (int channel = 0; channel < kDim; channel += 32 * kParts) {
      Octet<QType> rows[kParts][2], columns[kParts][kStepColumns / 8];
      own.load(rows, channel), others.load(columns, channel);
      ptx::schedule_fence();
      UNROLL
      for (int part = 0; part < kParts; ++part) {
        UNROLL
        for (int i = 0; i < kStepColumns / 8; ++i)
          add_dot_products(products + 4 * i, rows[part], columns[part][i]);
      }
    }
  }

  // Calls visit(head, first column, logits) for each step. Logits are in log2, and -inf if masked.
  template <class Visit>
  DEVICE void for_each_step(Visit visit) const {
    __shared__ TileInfo of_warp[kFallbackThreads / 32];  // for want of registers
    TileInfo& info = of_warp[threadIdx.x / 32];
    const Column& column = info.column;
    auto keep = [&](Column next) {
      store_for_warp(info, block.info(p.qk, tile - block.first_tile, next));
    };
    ROLLED
    for (keep(block.first(p)); column.exists(); keep(block.next(p, column))) {
      if (info.empty) continue;
      // The biases go to local memory, for the rolled loop. CoarseKeys::fill explains the struct.
      struct {
        float of_tile[kScores];
      } biases;
      if (info.place.masked()) {
        float zeros[kScores] = {};
        mask_tile(p.qk, block, info, tile, row, zeros);
        UNROLL
        for (int i = 0; i < kScores; ++i) biases.of_tile[i] = zeros[i];
      }
      const TileTerms& keys = (kOfQueries ? block.columns(p, column) : block.rows(p, tile)).terms;
      const int tile_start = column.tile * kTileTokens;
      const int columns = min(kTileTokens, tokens(!kOfQueries) - tile_start);

      ROLLED
      for (int first = 0; first < columns; first += kStepColumns) {
        StepScores logits;
        multiply(logits, p.qk, column.head, tile_start + first);
        UNROLL
        for (int i = 0; i < kStepScores; ++i) {
          const int own = first + first_column() + column_of(i);
          const int key = kOfQueries ? own : row + row_in_fragment(row_of(i));
          const float bias = info.place.masked() ? biases.of_tile[first / 2 + i] : 0;
          const bool masked = (own >= columns) | (bias == -infinity()) |
                              (kMaskOfKeys && keys.log_p[key].offset == -infinity());
          // Not fused, so that every pass gets the same bits.
          const float logit = __fmul_rn(logits[i], p.qk.scale * kLog2E) + bias;
          logits[i] = masked ? -infinity() : ptx::max_nan(logit, -kFloatMax);
        }
        visit(column.head, tile_start + first, logits);
      }
    }
  }
};

// Each query's softmax, and delta as the weighted mean of dP.
DEVICE void find_sums(const FallbackRows<Pass::dq>& rows) {
  const BackwardParams& p = rows.p;
  float most[2] = {-kFloatMax, -kFloatMax}, sum[2] = {}, of_dp[2] = {};  // of this thread's columns
  auto raise_max = [&](int r, float new_max) {
    const float rescale = ptx::exp2(most[r] - new_max);
    most[r] = new_max, sum[r] *= rescale, of_dp[r] *= rescale;
  };
  rows.for_each_step([&](int head, int first, const StepScores& logits) {
    StepScores dp;
    rows.multiply(dp, p.ov, head, first);
    float new_max[2] = {most[0], most[1]};
    UNROLL
    for (int i = 0; i < kStepScores; ++i) new_max[row_of(i)] = fmaxf(new_max[row_of(i)], logits[i]);
    UNROLL
    for (int r = 0; r < 2; ++r) raise_max(r, new_max[r]);
    UNROLL
    for (int i = 0; i < kStepScores; ++i) {
      const float weight = ptx::exp2(logits[i] - most[row_of(i)]);
      sum[row_of(i)] += weight;
      if (logits[i] != -infinity()) of_dp[row_of(i)] += weight * dp[i];
    }
  });

  const auto& block = rows.block;
  const Rows queries(p.qk, block.b, block.first_head, rows.tile, block.sequence);
  UNROLL
  for (int r = 0; r < 2; ++r) {
    raise_max(r, across_lanes<Max, 4>(most[r]));
    const float inverse_sum = inverse_of_sum(across_lanes<Sum, 4>(sum[r]));
    const float mean_dp = across_lanes<Sum, 4>(of_dp[r]) * inverse_sum;
    const int query = rows.own_token(r);
    if (first_column() || query >= block.sequence.queries) continue;
    const float delta = mean_dp - (p.ov.lse ? queries.lse(p.ov, query) : 0);
    // What is not finite in a row's output or dO must reach dV too, which P alone carries it to.
    const float spoiled = 0 * delta + 0 * ptx::max_nan(queries.lse(p.qk, query), 0);
    p.records(block.b, block.first_head, block.sequence)[query].for_fallback = {
        most[r], inverse_sum + spoiled, delta};
  }
}

// Adds one step's weighted columns to the gradient. Each row's weights are scaled to fit 16 bits.
template <Pass kPass>
DEVICE void add_weighted(float (&sums)[kDim / 2], const StepScores& weights,
                         const FallbackRows<kPass>& rows, int head, int first) {
  float size[2] = {0x1p-126f, 0x1p-126f}, fill[2];
  UNROLL
  for (int i = 0; i < kStepScores; ++i)
    size[row_of(i)] = ptx::max_nan(size[row_of(i)], fabsf(weights[i]));
  UNROLL
  for (int r = 0; r < 2; ++r)
    size[r] = across_lanes<MaxNan, 4>(size[r]), fill[r] = ptx::reciprocal(size[r]);
  TokenWeights<QType> scaled[kStepColumns / 8];
  UNROLL
  for (int i = 0; i < kStepColumns / 8; ++i) scaled[i] = {weights + 4 * i, fill};

  const auto operand = rows.step_columns(kPass == Pass::dv ? rows.p.ov : rows.p.qk, head, first);
  UNROLL
  for (int channel = 0; channel < kDim; channel += 32) {
    Octet<QType> columns[1][kStepColumns / 8];
    operand.load(columns, channel);
    float product[16] = {};
    UNROLL
    for (int i = 0; i < kStepColumns / 8; ++i)
      scaled[i].add_tokens(product, made_finite(columns[0][i]));
    UNROLL
    for (int i = 0; i < 16; ++i) sums[channel / 2 + i] += product[i] * size[row_of(i)];
    // The later channels' loads must not start so early that they spill.
    if (kDim == 256) ptx::end_block(ptx::shared_address(&rows.block));
    else ptx::schedule_fence();
  }
}

template <Pass kPass>
DEVICE void find_gradient(const FallbackRows<kPass>& rows) {
  const BackwardParams& p = rows.p;
  const RowBlock<kPass>& block = rows.block;
  float sums[kDim / 2] = {};
  rows.for_each_step([&](int head, int first, const StepScores& logits) {
    StepScores weights;
    if (kPass != Pass::dv) rows.multiply(weights, p.ov, head, first);
    const QueryRecord* records = p.records(block.b, head, block.sequence);
    UNROLL
    for (int i = 0; i < kStepScores; ++i) {
      const int query =
          rows.kOfQueries ? rows.own_token(row_of(i)) : first + first_column() + column_of(i);
      const QueryRecord::ForFallback row = records[query].for_fallback;
      const float weight = ptx::exp2(-ptx::max_nan(row.max - logits[i], 0)) * row.inverse_sum;
      weights[i] = logits[i] == -infinity() ? 0
                   : kPass == Pass::dv      ? weight
                                            : weight * (weights[i] - row.delta);
    }
    add_weighted(sums, weights, rows, head, first);
  });

  const float factor = kPass == Pass::dv ? 1 : p.qk.scale;
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const GradientRow to(p, block, rows.own_token(r));
    UNROLL
    for (int first = 0; first < kDim; first += 32) {
      float x[8];
      UNROLL
      for (int c = 0; c < 8; ++c) x[c] = sums[first / 2 + octet_index(r, c)];
      to.store(first + 4 * first_column(), x, factor);
    }
  }
}

// The grid's warps share out the rows. Returns the index of this warp's first in the next pass.
template <Pass kPass, class Work>
DEVICE int for_own_rows(const BackwardParams& p, int index, Work work) {
  constexpr int kWarps = kFallbackThreads / 32, kBlockWarps = FallbackRows<kPass>::kBlockWarps;
  __shared__ RowBlock<kPass> blocks[kWarps];
  auto count = [&] { return kBlockWarps * RowBlock<kPass>::count(p.qk); };
  ROLLED
  for (; index < count(); index += gridDim.x * kWarps) {
    const RowBlock<kPass> block(p.qk, u32(index) / kBlockWarps);
    if (!p.falls_back(block.b, block.kv_head)) continue;
    RowBlock<kPass>& kept = blocks[threadIdx.x / 32];
    store_for_warp(kept, block);
    if (const FallbackRows<kPass> rows(p, kept, u32(index) % kBlockWarps); rows.exist()) work(rows);
  }
  return index - count();
}

DEVICE int warp_in_grid() {
  return __shfl_sync(kWholeWarp, (blockIdx.x * kFallbackThreads + threadIdx.x) / 32, 0);
}

extern "C" __global__ void __launch_bounds__(kFallbackThreads, 1)
    fallback_sums(const __grid_constant__ BackwardParams p) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for_own_rows<Pass::dq>(p, warp_in_grid(), [](const auto& rows) { find_sums(rows); });
}

extern "C" __global__ void __launch_bounds__(kFallbackThreads, 1)
    fallback_passes(const __grid_constant__ BackwardParams p) {
  ptx::wait_for_previous_kernel();
  auto work = [](const auto& rows) { find_gradient(rows); };
  int index = for_own_rows<Pass::dk>(p, warp_in_grid(), work);
  index = for_own_rows<Pass::dq>(p, index, work);
  for_own_rows<Pass::dv>(p, index, work);
}
