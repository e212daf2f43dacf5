// Each block of queries' priority for each pool, from every query's softmax over the pooled keys.
//
// The scores are INT8, since GeForce cards take four times as long for float16 with float32 sums.
#pragma once
#include "ptx/mma.cuh"
#include "sparse/block.cuh"

constexpr int kEstimateThreads = ESTIMATE_THREADS, kEstimateWarps = kEstimateThreads / 32;

// A head's blocks and pools. The contested ones are those that `density` is a share of.
struct Grid {
  int first_block, end_block, first_pool, end_pool;  // that are contested
  bool has_diagonal;

  DEVICE explicit Grid(const Head& head) : has_diagonal(head.p.sides == 1) {
    const Part queries = head.queries().ordered(), keys = head.keys().ordered();
    first_block = ceil_div(queries.start, kCtaQ);
    end_block = queries.end < head.p.queries ? queries.end / kCtaQ : head.p.query_blocks;
    first_pool = ceil_div(keys.start, kPool), end_pool = ceil_div(keys.end, kPool);
  }

  DEVICE int contested_pools() const { return end_pool - first_pool; }
  DEVICE int contested_blocks() const {
    return contested_pools() ? max(end_block - first_block, 0) : 0;
  }

  DEVICE int bin(int block, int pool, float priority) const {
    if (pool >= end_pool) return kNever;
    const bool diagonal = has_diagonal && pool * kPool / kCtaQ == block;
    if (diagonal || pool < first_pool || block < first_block || block >= end_block) return kAlways;
    const float bin = (ptx::log2(priority) - kLowestPriorityLog2) * kBinsAnOctave;
    return fminf(fmaxf(bin, kNever + 1), kAlways - 1);
  }
};

// A block's queries less the mean query, in slabs of 64 channels. A row of a slab has the first
// octet of both its halves, then the second, and so on.
struct alignas(16) RoundedQueries {
  u8 bytes[kDim / 64][kCtaQ][64];

  DEVICE void fill(const Head& head, int member, int block) {
    constexpr int kAtOnce = kEstimateThreads / kOctets, kBatch = kAligned ? 4 : 1;
    const Sample& sample = head.q_sample();
    const int channel = threadIdx.x % kOctets * 8, *order = head.queries().order;
    float factor[8], offset[8];
    load_floats(factor, sample.deviation + channel);
    load_floats(offset, sample.offset + channel);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float steps = kStepsADeviation * ptx::reciprocal(factor[i]);
      factor[i] = steps * ptx::reciprocal(sample.spread), offset[i] *= steps;
    }
    ROLLED
    for (int first = threadIdx.x / kOctets; first < kCtaQ; first += kAtOnce * kBatch) {
      Octet<QType> q[kBatch];
      UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const int position = min(block * kCtaQ + first + j * kAtOnce, head.p.queries - 1);
        q[j] = head.load(head.q(member), head.p.q_strides, order[position], channel);
      }
      UNROLL
      for (int j = 0; j < kBatch; ++j)
        *reinterpret_cast<uint2*>(bytes[channel / 64][first + j * kAtOnce] + channel % 32 * 2 +
                                  channel % 64 / 32 * 8) =
            to_int8([&](int i) { return fmaf(q[j][i], factor[i], offset[i]); });
    }
  }
};

// 32 pooled keys as the rows of a product. A lane has rows lane / 4 + 8 r.
struct PooledKeys {
  // Scores are added to the bits of this float, which spares converting them.
  static constexpr float kScoreBias = 0x1.8p23f;
  // The weights have no running max. They are over the mean query's largest, and saturate here.
  static constexpr float kLargestLog2 = 110;
  uint4 operands[2][kDim / 32];
  float slope[4], offset[4];

  DEVICE PooledKeys(const Head& head, int first, float reference) {
    const u32* words = head.p.pooled_int8 + head.padded_pool(first) * (kDim / 4);
    UNROLL
    for (int i = 0; i < kDim / 16; ++i)
      operands[i / (kDim / 32)][i % (kDim / 32)] =
          reinterpret_cast<const uint4*>(words)[32 * i + lane_index()];
    UNROLL
    for (int r = 0; r < 4; ++r) {
      const PoolTerms terms = head.p.pool_terms[head.padded_pool(first + lane_index() / 4 + 8 * r)];
      slope[r] = terms.slope, offset[r] = terms.of_mean_query - reference - kScoreBias * slope[r];
    }
  }

  // Calls visit(r, i, weight) for the lane's query 8 (i / 2) + 2 (lane % 4) + i % 2.
  template <class Visit>
  DEVICE void for_each_weight(const RoundedQueries& q, Visit visit) const {
    UNROLL
    for (int eight = 0; eight < kCtaQ / 8; ++eight) {
      // Without these, queries and scores pile up in registers until they spill.
      if (eight % 2 == 0) ptx::schedule_fence(), ptx::arithmetic_fence();
      u32 scores[8];
      UNROLL
      for (u32& score : scores) score = __float_as_uint(kScoreBias);
      UNROLL
      for (int slab = 0; slab < kDim / 64; ++slab) {
        const uint4 column = reinterpret_cast<const uint4*>(q.bytes[slab][8 * eight])[lane_index()];
        const u32 b[4] = {column.x, column.y, column.z, column.w};
        UNROLL
        for (int i = 0; i < 4; ++i)
          ptx::mma<Format::int8, false>(scores + i % 2 * 4, &operands[i % 2][2 * slab + i / 2].x,
                                        b + i / 2 * 2);
      }
      UNROLL
      for (int j = 0; j < 8; ++j) {
        const float logit = fmaf(__uint_as_float(scores[j]), slope[j / 2], offset[j / 2]);
        visit(j / 2, 2 * eight + j % 2, ptx::exp2(fminf(logit, kLargestLog2)));
      }
    }
  }
};

// A block takes a block of queries, and a warp 32 pools at a time. It computes the weights twice:
// for each query's sum, and then for its softmax.
extern "C" __global__ void __launch_bounds__(kEstimateThreads, kDim == 256 ? 2 : 4)
    estimate(const __grid_constant__ SelectionArguments p) {
  __shared__ RoundedQueries q;
  __shared__ float sum_of_warp[kEstimateWarps][kCtaQ];
  __shared__ int histogram[kBins];
  const Head head(p, false);  // an SM's blocks then share the pooled keys in its L1 cache
  const int member = head.block / p.query_blocks, block = head.block % p.query_blocks;
  const Grid grid(head);
  auto query = [](int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; };

  q.fill(head, member, block);
  for (int bin = threadIdx.x; bin < kBins; bin += kEstimateThreads) histogram[bin] = 0;
  float reference = -kFloatMax;
  for (int pool = threadIdx.x; pool < p.pools; pool += kEstimateThreads)
    reference = fmaxf(reference, p.pool_terms[head.padded_pool(pool)].of_mean_query);
  static_assert(kEstimateWarps > 1, "across_block must also wait for the queries");
  reference = across_block<Max>(reference);

  float of_query[kCtaQ / 4] = {};  // its sum of weights, and later the inverse
  ROLLED
  for (int first = 32 * warp_index(); first < p.pools; first += kEstimateThreads)
    PooledKeys(head, first, reference).for_each_weight(q, [&](int, int i, float weight) {
      of_query[i] += weight;
    });
  UNROLL
  for (int i = 0; i < kCtaQ / 4; ++i) {
    const float sum = across_lanes<Sum, 32, 4>(of_query[i]);
    if (lane_index() < 4) sum_of_warp[warp_index()][query(i)] = sum;
  }
  __syncthreads();
  for (int row = threadIdx.x; row < kCtaQ; row += kEstimateThreads) {
    float sum = 0x1p-126f;
    for (const auto& of_warp : sum_of_warp) sum += of_warp[row];
    sum_of_warp[0][row] = block * kCtaQ + row < p.queries ? ptx::reciprocal(sum) : 0;
  }
  __syncthreads();
  UNROLL
  for (int i = 0; i < kCtaQ / 4; ++i) of_query[i] = sum_of_warp[0][query(i)];

  ROLLED
  for (int first = 32 * warp_index(); first < p.padded_pools; first += kEstimateThreads) {
    const int pool = first + lane_index() / 4 + lane_index() % 4 * 8;
    const float unlikeness = p.pool_terms[head.padded_pool(pool)].unlikeness;
    float squares[4] = {};
    PooledKeys(head, first, reference).for_each_weight(q, [&](int r, int i, float weight) {
      const float share = weight * of_query[i];
      squares[r] = fmaf(share, share, squares[r]);
    });
    const int bin =
        grid.bin(block, pool, scatter_across_lanes<Sum>(squares) * unlikeness * unlikeness);
    head.bins(member, block)[pool] = bin;
    if (bin != kNever) atomicAdd(histogram + bin, 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kEstimateThreads)
    if (histogram[bin]) atomicAdd(head.histogram(member) + bin, histogram[bin]);
}
