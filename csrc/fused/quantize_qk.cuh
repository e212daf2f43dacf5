// Quantizing Q and K. A warp takes 16 tokens, laid out as a fragment.
#pragma once
#include "fragment.cuh"
#include "fused/group.cuh"
#include "fused/rotate.cuh"
#include "ptx/sync.cuh"

// Between them, these undo the factor of 32 that rotating both Q and K puts on their product.
constexpr float kQNorm = 1 / 8.f, kKNorm = 1 / 4.f;

// The largest magnitude in one of a thread's two tokens, over its quad.
template <int N>
DEVICE float token_size(const float (&x)[N], int r) {
  float size[2] = {};
  UNROLL
  for (int i = 0; i < N; ++i)
    if (row_of(i) == r) size[i % 2] = ptx::max_nan(size[i % 2], fabsf(x[i]));
  return across_lanes<MaxNan, 4>(ptx::max_nan(size[0], size[1]));
}

// Stores 64 channels of one of a thread's two tokens. They end up out of order, but in the same
// order for Q and K, which is all that their product needs.
template <class Matrix>
DEVICE void store_channels(Matrix& image, int row, int first, const float* x, int r, float factor) {
  u32 words[4];
  UNROLL
  for (int w = 0; w < 4; ++w) {
    const float* own = x + 8 * w + 2 * r;
    words[w] =
        ptx::pack4<kQkFormat>(own[0] * factor, own[1] * factor, own[4] * factor, own[5] * factor);
  }
  image.template at<uint4>(row, first + lane_index() % 4 * 16) =
      make_uint4(words[0], words[1], words[2], words[3]);
}

// Each warp takes 64 channels of its tokens.
DEVICE void quantize_keys(const Params& p, const Group& group) {
  constexpr int kParts = kDim / 64;
  __shared__ alignas(16) u16 factors[kDim];
  __shared__ alignas(16) float offsets[kDim];
  __shared__ float sizes[kParts][kGroupKeys];
  const int warp = threadIdx.x / 32, first = warp % kParts * 64,
            channel = first + 4 * first_column();
  auto key = [&](int r) { return warp / kParts * 16 + row_in_fragment(r); };

  Octet<KType> raw[2][2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const Row<KType> row(p.k + p.k_strides.of(group.b, group.kv_head, group.token(key(r))),
                         p.k_strides.channel, channel, p.head_dim);
    UNROLL
    for (int block = 0; block < 2; ++block) raw[block][r] = row.load(32 * block);
  }

  ptx::wait_for_previous_kernel();
  const bool all_live = group.all_live(p);
  static_assert(kGroupThreads >= kDim, "a thread for each channel");
  if (const int c = threadIdx.x; c < kDim) {
    Channels& channels = p.channels(group.b, group.kv_head);
    const int balance_log2 =
        __float2int_rn((channels.k_excess_log2[c] - channels.q_excess_log2[c]) / 2);
    const float factor = kKNorm * __int_as_float((127 - balance_log2) << 23);
    factors[c] = rotation_factor<KType>(factor);
    offsets[c] = rotate_across_lanes(-channels.k_mean[c] * factor);
    if (group.first_key == 0)
      channels.q_factor[c] =
          rotation_factor<QType>(kQNorm * __int_as_float((127 + balance_log2) << 23));
  }
  __syncthreads();

  float x[32];
  UNROLL
  for (int i = 0; i < 32; ++i) x[i] = offsets[first + first_column() + column_of(i)];
  UNROLL
  for (int block = 0; block < 2; ++block)
    rotate(raw[block], factors + channel + 32 * block, x + 16 * block, lane_index());
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const float size = token_size(x, r);
    if (first_column() == 0) sizes[warp % kParts][key(r)] = size;
  }
  __syncthreads();

  const GroupScaler<kParts> scaler(sizes, all_live, kQkLimit, kQkScaleFloor);
  const int tile = group.tile(p), place = group.place_in_tile();
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const bfloat16 scale = scaler.scale(key(r));
    store_channels(p.tile(tile).k, place + key(r), first, x, r,
                   ptx::reciprocal(ptx::to_float(scale)));
    const u16 mark = kMaskOfKeys && !all_live && !group.is_live(p, key(r)) ? KeyScales::kHidden : 0;
    if (channel == 0) p.scales(tile).key[place + key(r)].k = {u16(scale.bits | mark)};
    if (r == 0 && threadIdx.x == 0) {
      GroupScales& shared_scales = p.scales(tile).group[place / kGroupKeys];
      shared_scales.k = ptx::to_float(scale), shared_scales.k_uneven = !scaler.even;
    }
  }
}

// The attention kernels quantize Q themselves, so that it crosses memory once. A warp writes the
// 16 rows from `row` of `image`. Each thread gets, for its two rows, the factor from scores to
// logits in log2, but for K's scale.
DEVICE void quantize_queries(const Params& p, const Rows& rows, int row, QImage& image,
                             float (&scales)[2]) {
  constexpr int kBlocks = kDim / 32;
  constexpr int kAtOnce = kAligned && sizeof(QType) == 2 ? kBlocks : 1;  // as registers allow
  const Channels& channels = p.channels(rows.b, rows.kv_head);
  const int channel = 4 * first_column();
  auto query = [&](int r) { return rows.first_query + row + row_in_fragment(r); };
  auto source = [&](int r) {
    const int token = rows.sequence.query_start + min(query(r), rows.sequence.queries - 1);
    return Row<QType>(p.q + p.q_strides.of(rows.b, rows.head, token), p.q_strides.channel, channel,
                      p.head_dim);
  };

  // The LSE starts as what taking out K's mean removes from the row's logits.
  if (p.lse) {
    ROLLED
    for (int r = 0; r < 2; ++r) {
      float shift = 0, mean[8];
      UNROLL_BY(2)
      for (int first = 0; first < kDim; first += 32) {
        const Octet<QType> q = source(r).load<false>(first);
        load_floats(mean, channels.k_mean + channel + first);
        UNROLL
        for (int i = 0; i < 8; ++i) shift += q[i] * mean[i];
      }
      shift = across_lanes<Sum, 4>(shift) * p.scale;
      if (channel == 0 && query(r) < rows.sequence.queries)
        p.lse_of(rows.b, rows.head, query(r)) = shift;
    }
  }

  const Row<QType> sources[2] = {source(0), source(1)};
  const u32 lane = ptx::opaque(threadIdx.x) % 32;
  float x[kDim / 2] = {};
  UNROLL
  for (int first = 0; first < kBlocks; first += kAtOnce) {
    Octet<QType> raw[kAtOnce][2];
    UNROLL
    for (int i = 0; i < 2 * kAtOnce; ++i)
      raw[i / 2][i % 2] = sources[i % 2].load(32 * (first + i / 2));
    UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      rotate(raw[i], channels.q_factor + channel + 32 * (first + i), x + 16 * (first + i), lane);
  }
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const float size = token_size(x, r);
    const float scale = ptx::max_nan(size * (1 / kQkLimit), kQkScaleFloor) + 0 * size;  // inf: NaN
    const float factor = copysignf(ptx::reciprocal(scale), p.scale);
    UNROLL
    for (int first = 0; first < kDim; first += 64)
      store_channels(image, row + row_in_fragment(r), first, x + first / 2, r, factor);
    scales[r] = scale * (fabsf(p.scale) * kLog2E);
  }
}
