// The variant being compiled, and the one argument of the kernels that select for `density` and
// `max_error`. sageattn256/backends/cuda/selection_variants.py defines the macros, and
// core/sparsity.py explains them.
#pragma once
#include "ptx/sync.cuh"
#include "rows.cuh"

constexpr int kDim = HEAD_DIM;     // padded
constexpr int kOctets = kDim / 8;  // of a token
constexpr int kCtaQ = CTA_Q;
using QType = Q_TYPE;
using KType = K_TYPE;
using VType = V_TYPE;

constexpr int kPool = POOL, kDirections = DIRECTIONS, kSamples = DIRECTION_SAMPLES, kBins = BINS;
constexpr int kDirectionRounds = DIRECTION_ROUNDS, kHalvingRounds = HALVING_ROUNDS;
constexpr float kFeatureRms = FEATURE_RMS, kOutlierLog2 = OUTLIER_LOG2;
constexpr float kTilt = TILT, kLiftShare = LIFT_SHARE, kLiftLimit = LIFT_LIMIT;
constexpr float kVariancePower = VARIANCE_POWER;
constexpr float kVarianceFloor = VARIANCE_FLOOR, kVarianceLimit = VARIANCE_LIMIT;
constexpr float kBinsAnOctave = BINS_AN_OCTAVE, kLowestPriorityLog2 = LOWEST_PRIORITY_LOG2;
constexpr int kProbes = PROBES;
constexpr float kDenseAbove = DENSE_ABOVE, kRoundingFloor = ROUNDING_FLOOR;
static_assert(kPool == 32, "a warp takes a pool, with a lane for each token");
static_assert(kDirections == 16, "a token's features are one 16-byte load");
static_assert(kBins == 256, "a bin is a byte");

constexpr int kNever = 0, kAlways = kBins - 1;  // the bins of pools that have no need of a priority

// Some queries, keys or values of a KV head.
struct alignas(16) Sample {
  float16 tokens[kSamples][kDim];  // centred, over `spread`; zeros where one was left out
  float offset[kDim];              // -mean / spread
  float deviation[kDim];           // the root mean square of each channel of `tokens`
  float spread;                    // the root mean square distance from the mean
};

struct alignas(16) Directions {
  float16 rows[kDirections + 1][kDim];  // the last is the mean query, and gives logits in base 2
  float feature_scale;
  float variance;   // of the sample's features, summed over the directions
  float unit_log2;  // the typical difference in logit between keys whose features are 1 apart
};

// Positions that are halved together.
struct alignas(8) Part {
  int start, end;
};

// For `estimate`, a pool's logit in base 2 is an INT8 score times `slope`, plus `of_mean_query`.
struct alignas(16) PoolTerms {
  float slope, of_mean_query;
  float unlikeness;  // of its keys: the power of their variance
};
constexpr float kStepsADeviation = 32;  // of a query's channel in that score

// A head's pools are chosen from this bin up, and in this one a share of them.
struct Threshold {
  int bin;
  float share;
  u64 tally;  // see `choose`
};

// Probes see V along a few directions, which keep a norm to about a tenth. One is that of V's mean,
// which may be most of a norm. A last channel of ones carries the sum of the weights.
constexpr int kOnes = kDirections - 1;
struct alignas(16) Sketch {
  u32 rows[kDirections * kDim / 2];  // pairs of float16, laid out as the probes are
  float v_factor;                    // which brings V to a norm of about 1
  float logit_noise;                 // what rounding Q and K adds to a logit
};

// A probe's exact attention to one pool. Weights are over that of the pool's largest logit.
struct alignas(16) ProbeRecord {
  float pooled_logit;  // in base 2, as is `largest_logit`
  float squared_weights, squared_terms;
  float largest_logit;
  float16 sums[kDirections];
};

struct alignas(16) PooledSketch {
  float16 of[kDirections];
};

// Squares, for one probe.
struct ProbeErrors {
  float below[kBins];  // the error if the pools below a bin are pooled
  float size;          // of the exact output
};

// backends/cuda/structs.py reads this declaration, so the host always has the same fields.
struct SelectionArguments {
  const QType* q;
  const KType* k;
  const VType* v;
  const bool* mask;  // may be null
  float* found;      // may be null

  // The `Selection` of backends/cuda/sparse.py.
  int* order;
  int* query_order;
  u32* unmasked_positions;
  KType* pooled_k;
  VType* pooled_v;
  float* pooled_bias;
  u16* lists;
  int2* list_ranges;
  u32* stand_ins;

  Sample* samples;         // of Q, K and V
  Directions* directions;  // these four have a side's, then the other's
  uint4* features;         // INT8, by token
  u32* staging;            // for a partition, by position
  Part* parts;             // a binary heap: the halves of part i are 2i and 2i + 1
  float* logits;           // the mean query's in base 2, by key; -inf if masked
  u32* pooled_int8;        // see operand_word
  PoolTerms* pool_terms;
  u8* bins;         // of each block's priority for each pool
  int* histograms;  // of each head's bins
  Threshold* thresholds;
  // Under a budget.
  float* weights;  // of each key in its pooled key, by position
  u32* probes;  // pairs of float16, whose products with the keys of a Sample are logits in base 2
  Sketch* sketches;
  PooledSketch* pooled_sketches;
  ProbeRecord* records;
  ProbeErrors* errors;

  Strides q_strides, k_strides, v_strides, mask_strides;
  int all_kv_heads;  // over the batch
  int kv_heads, heads_per_kv_head, queries, keys, head_dim;
  int sides;  // that have an order: the keys, and the queries unless they share that
  int first_dense_key, dense_keys, first_dense_query, dense_queries;
  int pools, padded_pools;    // the latter fill the tiles of pooled keys
  int tile_pools, own_tiles;  // the tiles of the keys themselves
  int query_blocks, heap_size;
  float density, max_error;  // one of them is 0
  float logit_noise, largest_logit_noise, term_noise;
  float scale_log2;
};

static_assert(sizeof(SelectionArguments) == PARAMS_BYTES, "the host has other fields");
ASSERT_ELEMENT_SIZES

// Matrices that are first operands lie in memory as a warp holds them, so that a load brings one
// operand with no move between registers. This is where a row's word lies, of kWords in a row.
// Lane 4g + t has, of every eight words of rows g and g + 8, words 2t and 2t + 1.
template <int kWords>
DEVICE u32 operand_word(u32 row, u32 word) {
  const u32 operand = row / 16 * (kWords / 8) + word / 8, lane = row % 8 * 4 + word % 8 / 2;
  return (operand * 32 + lane) * 4 + word % 2 * 2 + row / 8 % 2;
}

// A KV head's keys or queries, and their order.
struct Side {
  int tokens, first_dense, dense;
  int* order;
  uint4* features;
  u32* staging;
  Part* parts;
  Directions* directions;

  // The positions after the dense tokens and before the masked ones.
  DEVICE Part ordered() const { return parts[1]; }
};

// A block's KV head. Every grid has the same number of blocks for each. Heads alternate, so that
// blocks that run together read neighbouring memory in the NHD layout too.
struct Head {
  const SelectionArguments& p;
  u32 blocks, block;  // of this KV head
  i64 index;          // over the batch
  int b, kv_head;

  // No kernel lets the next start early: its blocks would crowd onto the few free SMs. Waiting
  // here still spares the gap between two launches.
  DEVICE explicit Head(const SelectionArguments& p, bool alternate = true) : p(p) {
    blocks = gridDim.x / p.all_kv_heads;
    block = alternate ? blockIdx.x / p.all_kv_heads : blockIdx.x % blocks;
    index = alternate ? blockIdx.x % p.all_kv_heads : blockIdx.x / blocks;
    b = u32(index) / p.kv_heads, kv_head = u32(index) % p.kv_heads;
    ptx::wait_for_previous_kernel();
  }

  // `member` counts the query heads that share this KV head.
  DEVICE i64 query_head(int member) const { return index * p.heads_per_kv_head + member; }
  DEVICE const QType* q(int member) const {
    return p.q + p.q_strides.of(b, kv_head * p.heads_per_kv_head + member, 0);
  }
  DEVICE const KType* k() const { return p.k + p.k_strides.of(b, kv_head, 0); }
  DEVICE const VType* v() const { return p.v + p.v_strides.of(b, kv_head, 0); }
  DEVICE bool masked(int key) const {
    return p.mask && !p.mask[p.mask_strides.of(b, kv_head, 0) + key * p.mask_strides.channel];
  }

  DEVICE Side side(bool of_queries) const {
    const i64 first = index * (p.keys + (p.sides - 1) * p.queries) + of_queries * p.keys;
    const i64 among_sides = index * p.sides + of_queries;
    return {of_queries ? p.queries : p.keys,
            of_queries ? p.first_dense_query : p.first_dense_key,
            of_queries ? p.dense_queries : p.dense_keys,
            of_queries ? p.query_order + index * p.queries : p.order + index * p.keys,
            p.features + first,
            p.staging + first,
            p.parts + among_sides * p.heap_size,
            p.directions + among_sides};
  }
  DEVICE Side keys() const { return side(false); }
  DEVICE Side queries() const { return side(p.sides == 2); }

  DEVICE Sample& q_sample() const { return p.samples[3 * index]; }
  DEVICE Sample& k_sample() const { return p.samples[3 * index + 1]; }
  DEVICE Sample& v_sample() const { return p.samples[3 * index + 2]; }
  DEVICE float* logits() const { return p.logits + index * p.keys; }
  DEVICE i64 padded_pool(int pool) const { return index * p.padded_pools + pool; }
  // A block of queries among those of all heads.
  DEVICE i64 row(int member, int block) const {
    return query_head(member) * p.query_blocks + block;
  }
  DEVICE u8* bins(int member, int block) const {
    return p.bins + row(member, block) * p.padded_pools;
  }
  DEVICE int* histogram(int member) const { return p.histograms + query_head(member) * kBins; }

  // Eight channels of a token of q(), k() or v(). A negative token reads as zeros.
  template <class T>
  DEVICE Octet<T> load(const T* x, const Strides& strides, int token, int channel) const {
    const int width = token < 0 ? 0 : p.head_dim;
    return Row<T>(x + token * strides.token, strides.channel, channel, width).load();
  }
};

// The position of one of `samples` tokens that are spread over a part.
DEVICE int spaced(Part part, u32 slot, u32 samples) {
  const u32 count = part.end - part.start, shift = 31 - __clz(samples);  // a power of two
  const u32 jitter = slot * SAMPLE_JITTER & (samples - 1);
  return part.start + ((slot * count + (jitter * count >> shift)) >> shift);
}
