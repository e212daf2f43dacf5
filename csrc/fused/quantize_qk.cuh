// Quantizing Q and K. A warp takes 16 tokens, laid out as a fragment.
#pragma once
#include "fragment.cuh"
#include "fused/group.cuh"
#include "fused/overlap.cuh"
#include "fused/rotate.cuh"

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

// The sum of a token's squares. It is infinite for a token so small that they could underflow.
template <int N>
DEVICE float token_square(const float (&x)[N], int r, float size) {
  float sum = size > 0 && size < 0x1p-50f ? infinity() : 0;
  UNROLL
  for (int i = 0; i < N; ++i)
    if (row_of(i) == r) sum += x[i] * x[i];
  return across_lanes<Sum, 4>(sum);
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

// What all keys of a head are rotated with.
struct KeyChannels {
  alignas(16) u16 factors[kDim];
  alignas(16) float offsets[kDim / 32][4][4][4];  // less the mean: [block][j][t], as rotate's x

  DEVICE void fill(Channels& channels, bool for_queries_too) {
    static_assert(kGroupThreads >= kDim, "a thread for each channel");
    const u32 c = ptx::opaque(threadIdx.x);
    if (c >= kDim) return;
    const int balance_log2 =
        __float2int_rn((channels.k_excess_log2[c] - channels.q_excess_log2[c]) / 2);
    const float factor = kKNorm * __int_as_float((127 - balance_log2) << 23);
    factors[c] = rotation_factor<KType>(factor);
    float* both_tokens = offsets[c / 32][c / 2 % 4][c / 8 % 4] + c % 2;
    both_tokens[0] = both_tokens[2] = rotate_across_lanes(-channels.k_mean[c] * factor);
    if (for_queries_too)
      channels.q.bits[c] =
          rotation_factor<QType>(kQNorm * __int_as_float((127 + balance_log2) << 23));
  }
};

// Each warp takes 64 channels of its tokens.
DEVICE void quantize_keys(const Params& p, const Run& run) {
  constexpr int kParts = kDim / 64;
  __shared__ KeyChannels channels;
  __shared__ Sizes<kParts> sizes, squares;
  const u32 thread = ptx::opaque(threadIdx.x) % kGroupThreads, warp = thread / 32,
            lane = thread % 32;
  const u32 part = warp % kParts, channel = 64 * part + lane % 4 * 8;
  auto key = [&](int r) { return warp / kParts * 16 + lane / 4 + 8 * r; };
  const u32 scaled_key = warp / (2 * kParts) * 32 + lane_index();

  Tokens<KType, 2> tokens(p, run, p.k, p.k_strides, p.pooled_k, channel);
  Octet<KType> raw[2][2];
  auto load = [&](u32 first_key) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const Row<KType> row = tokens.read(r, first_key + key(r));
      raw[0][r] = row.load(), raw[1][r] = row.load(32);
    }
  };
  load(run.begin);
  wait_for_statistics(p);
  channels.fill(p.channels(run.b, run.kv_head), run.begin == 0);
  __syncthreads();

  ROLLED
  for (u32 first_key = run.begin; first_key < run.end; first_key += kGroupKeys) {
    float x[32];
    UNROLL
    for (int i = 0; i < 32; ++i)
      x[i] = channels.offsets[2 * part + i / 16][i / 4 % 4][lane % 4][i % 4];
    UNROLL
    for (int block = 0; block < 2; ++block)
      rotate(raw[block], channels.factors + channel + 32 * block, x + 16 * block, lane);
    if (first_key + kGroupKeys < run.end) load(first_key + kGroupKeys);
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float size = sizes.part(first_key, key(r), part) = token_size(x, r);
      if (kLinear) squares.part(first_key, key(r), part) = token_square(x, r, size);
    }
    __syncthreads();

    auto size_of = [&](int i) {
      return KeySize{sizes.whole(first_key, i), !run.is_unmasked(first_key + i)};
    };
    const KeyScale scale(size_of, scaled_key, kQkLimit, kQkScaleFloor);
    const float inverse = ptx::flushed_reciprocal(ptx::to_float(scale.stored()));
    const int tile = run.first_tile + first_key / kCtaK, place = first_key % kCtaK;
    UNROLL
    for (int r = 0; r < 2; ++r)
      store_channels(p.tile(tile).k, place + key(r), 64 * part, x, r,
                     __shfl_sync(kWholeWarp, inverse, key(r)));
    if (warp % (2 * kParts)) continue;
    const bool masked = kMaskOfKeys && !run.is_unmasked(first_key + scaled_key);
    TileScales::Group& group = p.scales(tile).groups[place / kGroupKeys];
    group.k.of_key(scaled_key) = scale.stored().bits | masked * TileScales::kSign;
    if (threadIdx.x == 0) {
      group.shared.k = ptx::to_float(scale.stored());
      group.shared.parts().k_flags = !scale.even * GroupScales::kByKey;
    }
    if (kLinear && warp == 0) {
      const float norm = fminf(ptx::sqrt(squares.largest_sum(first_key)), 0x1p126f);  // not NaN
      group.shared.parts().k_norm.bits = (__float_as_uint(norm) + 0xffff) >> 16;
    }
  }
}

// A thread's channels of a query: eight of every 32.
DEVICE Row<QType> query_row(const Params& p, const Rows& rows, int row) {
  return {rows.query(p, row), p.q_strides.channel, 4 * first_column(), rows.width(p, row)};
}

// What taking out K's mean removes from a row's logits. Its whole quad calls this.
DEVICE float logit_of_mean(const Params& p, const Rows& rows, int row) {
  const Row<QType> source = query_row(p, rows, row);
  float sum = 0, mean[8];
  UNROLL_BY(2)
  for (int first = 0; first < kDim; first += 32) {
    const Octet<QType> q = source.load<false>(first);
    load_floats(mean, rows.channels(p).k_mean + 4 * first_column() + first);
    UNROLL
    for (int i = 0; i < 8; ++i) sum += q[i] * mean[i];
  }
  return across_lanes<Sum, 4>(sum) * p.scale;
}

// The LSE starts as that.
DEVICE void start_lse(const Params& p, const Rows& rows, int row) {
  if (!p.lse) return;
  ROLLED
  for (int r = 0; r < 2; ++r) {
    const int own = row + row_in_fragment(r);
    const float shift = logit_of_mean(p, rows, own);
    if (first_column() == 0 && own < rows.count()) rows.lse(p, rows.first_query + own) = shift;
  }
}

// The attention kernels quantize Q themselves, so that it crosses memory once. This is a warp's 16
// rows from `row`. Where registers allow they are loaded at once, and other work can hide the wait.
struct QueryRows {
  static constexpr int kBlocks = kDim / 32;
  // How many are loaded at once. Hopper's widest kernel with biases has no registers for all.
  static constexpr int kAtOnce = !kAligned || sizeof(QType) != 2 ? 0
                                 : kDim == 256 && !kBoolMask     ? 6
                                                                 : kBlocks;
  Row<QType> sources[2];
  Octet<QType> raw[kBlocks][2];
  float norm = 0;  // for the linear softmax: the larger of the two rows', as a factor of logits

  DEVICE QueryRows(const Params& p, const Rows& rows, int row)
      : sources{query_row(p, rows, row + row_in_fragment(0)),
                query_row(p, rows, row + row_in_fragment(1))} {
    UNROLL
    for (int block = 0; block < kAtOnce; ++block) load(block);
  }
  DEVICE void load(int block) {
    UNROLL
    for (int r = 0; r < 2; ++r) raw[block][r] = sources[r].load(32 * block);
  }

  // Each thread gets, for its two rows, the factor from scores to log2 logits, but for K's scale.
  DEVICE void quantize(const QueryFactors& factors, float sm_scale, QTile& image, int row,
                       float (&scales)[2]) {
    const u32 lane = ptx::opaque(threadIdx.x) % 32;
    float x[kDim / 2] = {};
    UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= kAtOnce) load(block);
      rotate(raw[block], factors.bits + 32 * block + 4 * first_column(), x + 16 * block, lane);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float size = token_size(x, r);
      // An infinite size gives NaN.
      const float scale = ptx::max_nan(size * (1 / kQkLimit), kQkScaleFloor) + 0 * size;
      const float factor = copysignf(ptx::reciprocal(scale), sm_scale);
      UNROLL
      for (int first = 0; first < kDim; first += 64)
        store_channels(image, row + row_in_fragment(r), first, x + first / 2, r, factor);
      scales[r] = scale * (fabsf(sm_scale) * kLog2E);
      if (kLinear)
        norm = ptx::max_nan(norm, ptx::sqrt(token_square(x, r, size)) * (fabsf(sm_scale) * kLog2E));
    }
  }
};
