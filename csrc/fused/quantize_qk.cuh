// Balancing, rotating and quantizing Q and K.
#pragma once
#include "fused/group.cuh"
#include "ptx/sync.cuh"
#include "rows.cuh"

constexpr int kRowLanes = kDim / 32;
constexpr float kRotationNorm = 0.17677669529663687f;  // 1 / sqrt(32)

// A thread's 32 channels of one token: eight from each quarter of the head, so that loads coalesce
// and the rotation needs no other thread. Q and K store them in the same order, which is all that
// their product needs.
template <class T>
struct Block {
  Octet<T> octets[4];

  static DEVICE int channel(int quarter) { return quarter * (kDim / 4) + threadIdx.x % kRowLanes * 8; }
  DEVICE void load(const T* row, i64 stride, int head_dim) {
    row += channel(0) * (kAligned ? 1 : stride), head_dim -= channel(0);  // leaves constant offsets
    UNROLL for (int i = 0; i < 4; ++i) octets[i] = load_octet(row, stride, i * (kDim / 4), head_dim);
  }
  DEVICE float operator[](int i) const { return octets[i / 8][i % 8]; }
};

DEVICE void load_block_floats(float (&to)[32], const float* by_channel) {
  by_channel += Block<float>::channel(0);
  UNROLL for (int i = 0; i < 4; ++i) load_floats(to + 8 * i, by_channel + i * (kDim / 4));
}

// A Hadamard transform without its norm. Returns the largest magnitude in the whole token.
DEVICE float rotate(float (&x)[32]) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2) {
    UNROLL for (int i = 0; i < 32; ++i) {
      if (i & bit) continue;
      const float a = x[i], b = x[i + bit];
      x[i] = a + b, x[i + bit] = a - b;
    }
  }
  float size[4] = {};
  UNROLL for (int i = 0; i < 32; ++i) size[i % 4] = ptx::max_nan(size[i % 4], fabsf(x[i]));
  return across_lanes<MaxNan, kRowLanes>(
      ptx::max_nan(ptx::max_nan(size[0], size[1]), ptx::max_nan(size[2], size[3])));
}

template <class Matrix>
DEVICE void store_block(Matrix& image, int row, const float (&x)[32], float factor) {
  u32 words[8];
  UNROLL for (int i = 0; i < 8; ++i)
    words[i] = ptx::pack4<kQkFormat>(x[4 * i] * factor, x[4 * i + 1] * factor, x[4 * i + 2] * factor,
                                     x[4 * i + 3] * factor);
  UNROLL for (int i = 0; i < 8; i += 4)
    image.template at<uint4>(row, threadIdx.x % kRowLanes * 32 + 4 * i) =
        make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
}

DEVICE void quantize_keys(const Params& p, const Group& group) {
  __shared__ alignas(16) float factors[kDim], offsets[kDim];
  __shared__ float sizes[1][kGroupKeys];
  const int key = threadIdx.x / kRowLanes;
  Block<KType> raw;
  raw.load(p.k + p.k_strides.of(group.b, group.kv_head, group.token(key)), p.k_strides.channel,
           p.head_dim);

  ptx::wait_for_previous_kernel();
  Channels& channels = p.channels(group.b, group.kv_head);
  static_assert(kGroupThreads >= kDim, "a thread for each channel");
  if (const int c = threadIdx.x; c < kDim) {
    const float balance = channels.k_root[c] * ptx::reciprocal(channels.q_root[c]);
    factors[c] = kRotationNorm * ptx::reciprocal(balance);
    offsets[c] = -channels.k_mean[c] * factors[c];
    if (group.first_key == 0) channels.q_factor[c] = kRotationNorm * balance;
  }
  __syncthreads();

  float x[32];
  UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
    float factor[8], offset[8];
    load_floats(factor, factors + raw.channel(quarter));
    load_floats(offset, offsets + raw.channel(quarter));
    UNROLL for (int i = 0; i < 8; ++i) x[8 * quarter + i] = raw[8 * quarter + i] * factor[i] + offset[i];
  }
  const float size = rotate(x);
  if (threadIdx.x % kRowLanes == 0) sizes[0][key] = size;
  __syncthreads();

  const GroupScaler<1> scaler(p, group, sizes, kQkLimit, kQkScaleFloor);
  const bfloat16 scale = scaler.scale(key);
  const int tile = group.tile(p), place = group.place_in_tile();
  store_block(p.tile(tile).k, place + key, x, ptx::reciprocal(ptx::to_float(scale)));
  if (threadIdx.x % kRowLanes == 0) p.scales(tile).key[place + key].k = scale;
  if (threadIdx.x == 0) {
    GroupScales& shared_scales = p.scales(tile).group[place / kGroupKeys];
    shared_scales.k = ptx::to_float(scale), shared_scales.k_uneven = !scaler.even;
  }
}

// The attention kernels quantize Q themselves, so that it crosses memory once. A warp writes the
// 16 rows from `row` of `image`, the block of queries from `first_query`. Each thread gets, for its
// two rows of a product, the factor from scores to logits in log2, but for K's scale.
DEVICE void quantize_queries(const Params& p, int b, int head, const Sequence& sequence, int first_query,
                             int row, QImage& image, float (&scales)[2]) {
  constexpr int kRowsAtOnce = 32 / kRowLanes, kPasses = 16 / kRowsAtOnce;
  const int lane = lane_index();
  const Channels& channels = p.channels(b, p.kv_head(head));
  auto own_row = [&](int pass) { return row + pass * kRowsAtOnce + lane / kRowLanes; };

  Block<QType> raw[kPasses];
  auto load = [&](int pass) {
    const int token = sequence.query_start + min(first_query + own_row(pass), sequence.queries - 1);
    raw[pass].load(p.q + p.q_strides.of(b, head, token), p.q_strides.channel, p.head_dim);
  };
  constexpr bool kLoadAhead = kAligned && sizeof(QType) == 2;
  UNROLL for (int pass = 0; pass < kPasses; ++pass) if (kLoadAhead) load(pass);
  float factor[32];
  load_block_floats(factor, channels.q_factor);

  UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    if (!kLoadAhead) load(pass);
    float x[32];
    if (p.lse) {  // starts as what taking out K's mean removed from the row's logits
      float shift = 0;
      load_block_floats(x, channels.k_mean);
      UNROLL for (int i = 0; i < 32; ++i) shift += raw[pass][i] * x[i];
      shift = across_lanes<Sum, kRowLanes>(shift) * p.scale;
      const int query = first_query + own_row(pass);
      if (lane % kRowLanes == 0 && query < sequence.queries) p.lse_of(b, head, query) = shift;
    }
    UNROLL for (int i = 0; i < 32; ++i) x[i] = raw[pass][i] * factor[i];
    const float size = rotate(x);
    const float scale = ptx::max_nan(size * (1 / kQkLimit), kQkScaleFloor) + 0 * size;  // inf: NaN
    store_block(image, own_row(pass), x, copysignf(ptx::reciprocal(scale), p.scale));
    UNROLL for (int r = 0; r < 2; ++r) {
      const int wanted = lane / 4 + 8 * r;
      const float found = __shfl_sync(kWholeWarp, scale, wanted % kRowsAtOnce * kRowLanes);
      if (pass == 0 || wanted / kRowsAtOnce == pass) scales[r] = found * (fabsf(p.scale) * kLog2E);
    }
  }
}
