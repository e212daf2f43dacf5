// Each channel's mean and spread, from a sample of tokens. A block takes Q, K or V of one KV head.
#pragma once
#include "params.cuh"
#include "ptx/sync.cuh"
#include "rows.cuh"

namespace stats {

constexpr int kThreads = STATISTICS_THREADS, kWarps = kThreads / 32;
constexpr int kLanes = kDim / 8;  // a row
constexpr int kRowsAtOnce = kThreads / kLanes, kRows = kSamples / kRowsAtOnce;
static_assert(kThreads >= kSamples && kThreads >= kDim, "a thread for each sample and channel");

enum class Centring { none, all, off_zero };

struct Shared {
  i64 offset[kSamples];  // of each sampled token
  float size_log2[kSamples];
  int unmasked_before[kThreads], warp_total[kWarps];
  alignas(16) float by_warp[kWarps][kDim];
  alignas(16) float by_channel[kDim];
};

// Which of `count` tokens fills a slot.
DEVICE i64 sampled_rank(int slot, i64 count) {
  if (count <= kSamples) return slot;
  return (slot * count + slot * kSampleJitter % kSamples * count / kSamples) / kSamples;
}

// This thread's sample among the unmasked keys, and how many of those there are.
DEVICE int sample_unmasked_key(Shared& shared, const u32* unmasked, int keys, int& count) {
  const int words = ceil_div(keys, 32), share = ceil_div(words, kThreads), warp = threadIdx.x / 32;
  int own = 0;
  for (int i = threadIdx.x * share; i < min(words, (threadIdx.x + 1) * share); ++i)
    own += __popc(unmasked[i]);
  int through = own;
  UNROLL
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, through, step);
    if (lane_index() >= step) through += earlier;
  }
  if (lane_index() == 31) shared.warp_total[warp] = through;
  __syncthreads();
  const int total = lane_index() < kWarps ? shared.warp_total[lane_index()] : 0;
  count = ptx::warp_sum(total);
  shared.unmasked_before[threadIdx.x] =
      through - own + ptx::warp_sum(lane_index() < warp ? total : 0);
  __syncthreads();
  if (threadIdx.x >= min(count, kSamples)) return 0;

  int rank = sampled_rank(threadIdx.x, count), owner = 0;
  for (int step = kThreads / 2; step; step /= 2)
    if (shared.unmasked_before[owner + step] <= rank) owner += step;
  rank -= shared.unmasked_before[owner];
  int word = owner * share;
  while (rank >= __popc(unmasked[word])) rank -= __popc(unmasked[word++]);
  u32 bits = unmasked[word];
  while (rank--) bits &= bits - 1;
  return word * 32 + __ffs(bits) - 1;
}

// Combines all threads' eight channels, in a fixed order. Thread c < kDim gets channel c.
template <class Op>
DEVICE float across_rows(Shared& shared, float (&x)[8]) {
  UNROLL
  for (int i = 0; i < 8; ++i) x[i] = across_lanes<Op, 32, kLanes>(x[i]);
  __syncthreads();
  if (lane_index() < kLanes) store_floats(&shared.by_warp[threadIdx.x / 32][lane_index() * 8], x);
  __syncthreads();
  if (threadIdx.x >= kDim) return 0;
  float result = shared.by_warp[0][threadIdx.x];
  UNROLL
  for (int warp = 1; warp < kWarps; ++warp)
    result = Op()(result, shared.by_warp[warp][threadIdx.x]);
  return result;
}

DEVICE void publish(Shared& shared, float x) {
  __syncthreads();
  if (threadIdx.x < kDim) shared.by_channel[threadIdx.x] = x;
  __syncthreads();
}

struct Channel {
  float mean;
  float level, excess_log2;  // the spread: the mean of all channels', and this one's over that
};

// The statistics of channel threadIdx.x, over the first `samples` tokens in shared.offset.
template <Centring kCentring, class T>
DEVICE Channel measure(Shared& shared, const T* x, i64 stride, int head_dim, int samples,
                       float floor) {
  if (samples == 0) return {0, 1, 0};
  const int channel = threadIdx.x % kLanes * 8;
  auto slot = [&](int row) { return row * kRowsAtOnce + threadIdx.x / kLanes; };

  // Tokens that are not finite, or far larger than the typical one, are left out.
  __syncthreads();
  Octet<T> rows[kRows];
  UNROLL
  for (int row = 0; row < kRows; ++row)
    rows[row] = Row<T>(x + shared.offset[min(slot(row), samples - 1)], stride, channel, head_dim)
                    .template load<false>();
  UNROLL
  for (int row = 0; row < kRows; ++row) {
    float size = 0;
    UNROLL
    for (int i = 0; i < 8; ++i) size = ptx::max_nan(size, fabsf(rows[row][i]));
    size = ptx::log2(across_lanes<MaxNan, kLanes>(size));
    if (channel == 0) shared.size_log2[slot(row)] = size;
  }
  __syncthreads();
  float sum = 0, count = 0;
  for (int i = lane_index(); i < samples; i += 32)
    if (fabsf(shared.size_log2[i]) < infinity()) sum += shared.size_log2[i], ++count;
  const float typical =
      across_lanes<Sum>(sum) * ptx::reciprocal(fmaxf(across_lanes<Sum>(count), 1));
  const float largest = typical + kOutlierLog2;
  count = 0;
  for (int i = lane_index(); i < samples; i += 32) count += shared.size_log2[i] <= largest;
  const float share = ptx::reciprocal(fmaxf(across_lanes<Sum>(count), 1));
  auto each_kept_value = [&](auto visit) {
    UNROLL
    for (int row = 0; row < kRows; ++row)
      if (slot(row) < samples && shared.size_log2[slot(row)] <= largest) UNROLL
    for (int i = 0; i < 8; ++i) visit(i, rows[row][i], shared.size_log2[slot(row)]);
  };

  float mean = 0, means[8] = {};
  if constexpr (kCentring != Centring::none) {
    each_kept_value([&](int i, float value, float) { means[i] += value * share; });
    mean = across_rows<Sum>(shared, means);
    if constexpr (kCentring == Centring::off_zero) {
      // Each token counts alike here, or a few large ones would pass for a mean.
      float sums[8] = {}, magnitudes[8] = {};
      each_kept_value([&](int i, float value, float size_log2) {
        const float relative = value * ptx::exp2(-ptx::clamp(size_log2, 120));
        sums[i] += relative, magnitudes[i] += fabsf(relative);
      });
      const float sum = across_rows<Sum>(shared, sums);
      if (fabsf(sum) < kVCentring * across_rows<Sum>(shared, magnitudes)) mean = 0;
    }
    publish(shared, mean / 2);
    load_floats(means, shared.by_channel + channel);
  }

  // Halves and absolute values, since differences and squares can overflow.
  float deviations[8] = {}, peak[8] = {};
  each_kept_value([&](int i, float value, float size_log2) {
    const float deviation = fabsf(value * 0.5f - means[i]);
    const float shrink = ptx::exp2(fminf(typical + kPeakLog2 - size_log2, 0));
    deviations[i] += deviation * share;
    peak[i] = fmaxf(peak[i], deviation * shrink);
  });
  const float mean_deviation = across_rows<Sum>(shared, deviations);
  const float spread = fmaxf(mean_deviation, across_rows<Max>(shared, peak) * 0.2f);
  publish(shared, spread * ptx::reciprocal(head_dim));
  float level = 0;
  UNROLL
  for (int i = 0; i < kDim; i += 32) level += shared.by_channel[i + lane_index()];
  level = across_lanes<Sum>(level);
  if (!(level > kQkScaleFloor)) return {mean, 1, 0};
  const float excess = ptx::log2(fmaxf(spread * ptx::reciprocal(level), floor));
  return {mean, level, copysignf(fmaxf(fabsf(excess) - kSpreadNoiseLog2, 0), excess)};
}

}  // namespace stats

extern "C" __global__ void __launch_bounds__(stats::kThreads, 1)
    statistics(const __grid_constant__ Params p) {
  using namespace stats;
  __shared__ Shared shared;
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) p.counters() = {};
  if (threadIdx.x == 0) p.runs_done(blockIdx.x / 3) = 0;

  const int b = blockIdx.x / 3 / p.kv_heads, kv_head = blockIdx.x / 3 % p.kv_heads, c = threadIdx.x;
  const Sequence sequence = p.sequence(b);
  Channels& channels = p.channels(b, kv_head);

  if (blockIdx.x % 3 == 0) {
    const int sharing = p.heads_per_kv_head;
    const i64 count = i64(sharing) * sequence.queries;
    const int samples = min(count, i64(kSamples));
    if (c < samples) {
      const i64 rank = sampled_rank(c, count);
      shared.offset[c] = p.q_strides.of(b, kv_head * sharing + rank / sequence.queries,
                                        sequence.query_start + rank % sequence.queries);
    }
    const Channel q = measure<Centring::none>(shared, p.q, p.q_strides.channel, p.head_dim, samples,
                                              kQkSpreadFloor);
    if (c < kDim) channels.q_excess_log2[c] = q.excess_log2;
    return;
  }

  int count = 0, key;
  if (kHidesKeys) key = sample_unmasked_key(shared, p.unmasked(b, kv_head), sequence.keys, count);
  // If all keys are behind a finite bias they still get the weight, so then any is sampled.
  if (count == 0) count = sequence.keys, key = sampled_rank(c, count);
  const int samples = min(count, kSamples), token = sequence.key_start + p.token(b, kv_head, key);
  if (blockIdx.x % 3 == 1) {
    if (c < samples) shared.offset[c] = p.k_strides.of(b, kv_head, token);
    const Channel k = measure<Centring::all>(shared, p.k, p.k_strides.channel, p.head_dim, samples,
                                             kQkSpreadFloor);
    if (c < kDim) channels.k_mean[c] = k.mean, channels.k_excess_log2[c] = k.excess_log2;
  } else {
    if (c < samples) shared.offset[c] = p.v_strides.of(b, kv_head, token);
    const Channel v = measure<Centring::off_zero>(shared, p.v, p.v_strides.channel, p.head_dim,
                                                  samples, kVSpreadFloor);
    if (c >= kDim) return;
    // The floor keeps the offset finite, and its rounding error below what V itself resolves.
    const float spread = fmaxf(v.level * ptx::exp2(v.excess_log2), fabsf(v.mean) * 0x1p-20f);
    const float factor = ptx::reciprocal(spread);
    channels.v.mean[c] = v.mean, channels.v.spread[c] = spread;
    channels.v_factor[c] = factor, channels.v_offset[c] = -v.mean * factor;
  }
}
