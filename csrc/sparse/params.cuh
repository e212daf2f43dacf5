// The variant being compiled, and the one argument of the kernels that select for `density`.
// sageattn256/backends/cuda/sparse.py defines the macros, and core/sparsity.py explains
// them.
#pragma once
#include "ptx/sync.cuh"
#include "rows.cuh"

constexpr int kDim = HEAD_DIM;     // padded
constexpr int kOctets = kDim / 8;  // of a token
constexpr int kCtaQ = CTA_Q, kCtaK = CTA_K;
using QType = Q_TYPE;
using KType = K_TYPE;
using VType = V_TYPE;

constexpr int kPool = POOL, kDirections = DIRECTIONS, kSamples = DIRECTION_SAMPLES, kBins = BINS;
constexpr int kQueryStride = QUERY_STRIDE;
constexpr int kDirectionRounds = DIRECTION_ROUNDS, kHalvingRounds = HALVING_ROUNDS;
constexpr float kFeatureRms = FEATURE_RMS, kVariancePower = VARIANCE_POWER;
constexpr float kVarianceLimit = VARIANCE_LIMIT, kOutlierLog2 = OUTLIER_LOG2;
static_assert(kPool == 32, "a warp takes a pool, with a lane for each token");
static_assert(kDirections == 16, "a token's features are one 16-byte load");
static_assert(kBins == 256, "a bin is a byte");

// Some queries or keys of a KV head.
struct alignas(16) Sample {
  float16 tokens[kSamples][kDim];  // centred, over `spread`; zeros where one was left out
  float offset[kDim];              // -mean / spread
  float spread;                    // the root mean square distance from the mean
};

struct alignas(16) Directions {
  float16 rows[kDirections + 1][kDim];  // the last is the mean query, and gives logits in base 2
  float feature_scale;
};

// Positions that are halved together.
struct alignas(8) Part {
  int start, end;
};

struct alignas(8) PoolWeight {
  float bias_log2;
  float harm;  // the power of its keys' variance
};

// backends/cuda/structs.py reads this declaration, so the host always has the same fields.
struct SelectionArguments {
  const QType* q;
  const KType* k;
  const VType* v;
  const bool* mask;  // may be null

  int* order;
  KType* pooled_k;
  VType* pooled_v;
  float* pooled_bias;
  u8* chosen;

  Sample* samples;  // of Q, then of K
  Directions* directions;
  uint4* features;  // INT8, by token
  float* logits;    // the mean query's in base 2, by token; -inf if masked
  u32* staging;     // for a partition, by position
  Part* parts;      // a binary heap: the halves of part i are 2i and 2i + 1
  // Products of these two are logits in base 2.
  float16* pooled_centred;
  float16* pooled_q;
  PoolWeight* pool_weights;
  int* histograms;  // of each head's priorities

  Strides q_strides, k_strides, v_strides, mask_strides;
  int all_kv_heads;  // over the batch
  int kv_heads, heads_per_kv_head, tokens, head_dim;
  int first_dense_token, dense_tokens;
  int pools, padded_pools;  // the latter are a multiple of 32
  int query_blocks, key_tiles, heap_size;
  float density, scale_log2;
};

static_assert(sizeof(SelectionArguments) == PARAMS_BYTES && sizeof(Sample) == SAMPLE_BYTES &&
                  sizeof(Directions) == DIRECTIONS_BYTES,
              "sparse.py disagrees about a size");

// Pooled keys lie in the order in which a warp loads 32 of them by 32 channels for a Product.
DEVICE u32 pooled_offset(u32 pool, u32 channel) {
  const u32 square = pool / 32 * (kDim / 32) + channel / 32, row = pool % 4 * 8 + pool % 32 / 4;
  return (square * 32 + row) * 32 + channel % 32;
}

// A block's KV head. Every grid has the same number of blocks for each. Heads alternate, so that
// blocks that run together read neighbouring memory in the NHD layout too.
struct Head {
  const SelectionArguments& p;
  u32 blocks, block;  // of this KV head
  i64 index;          // over the batch
  int b, kv_head;

  // No kernel lets the next start early: its blocks would crowd onto the few free SMs. Waiting
  // here still spares the gap between two launches.
  DEVICE explicit Head(const SelectionArguments& p) : p(p) {
    blocks = gridDim.x / p.all_kv_heads;
    block = blockIdx.x / p.all_kv_heads, index = blockIdx.x % p.all_kv_heads;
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
  DEVICE bool masked(int token) const {
    return p.mask && !p.mask[p.mask_strides.of(b, kv_head, 0) + token * p.mask_strides.channel];
  }

  DEVICE int* order() const { return p.order + index * p.tokens; }
  DEVICE uint4* features() const { return p.features + index * p.tokens; }
  DEVICE float* logits() const { return p.logits + index * p.tokens; }
  DEVICE u32* staging() const { return p.staging + index * p.tokens; }
  DEVICE Part* parts() const { return p.parts + index * p.heap_size; }
  DEVICE Sample& queries() const { return p.samples[2 * index]; }
  DEVICE Sample& keys() const { return p.samples[2 * index + 1]; }
  DEVICE Directions& directions() const { return p.directions[index]; }
  DEVICE float16* pooled_centred(int pool, int channel) const {
    return p.pooled_centred + index * p.padded_pools * kDim + pooled_offset(pool, channel);
  }
  DEVICE float16* pooled_q(int member, int pool) const {
    return p.pooled_q + (query_head(member) * p.pools + pool) * kDim;
  }
  DEVICE PoolWeight& pool_weight(int pool) const {
    return p.pool_weights[index * p.padded_pools + pool];
  }
  DEVICE int* histogram(int member) const { return p.histograms + query_head(member) * kBins; }
  DEVICE u8* chosen(int member) const {
    return p.chosen + query_head(member) * p.query_blocks * p.key_tiles;
  }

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
