// One key, value and query for each 32 positions.
#pragma once
#include "sparse/block.cuh"
#include "sparse/product.cuh"

constexpr int kPoolThreads = POOL_THREADS;

// A lane gives a token of the pool and its weight, of which every kStride-th counts. It gets eight
// channels of the weighted sum, from lane % kOctets * 8 on. `visit` sees a share of the terms, each
// with the lane that gave it.
template <int kStride, class T, class Visit>
DEVICE void weighted_sum(float (&sum)[8], const Head& head, const T* x, const Strides& strides,
                         int token, float weight, Visit visit) {
  constexpr int kAtOnce = 32 / kOctets, kSteps = kOctets / kStride;
  constexpr int kBatch = kSteps < 16 / sizeof(T) ? kSteps : 16 / sizeof(T);  // loads in flight
  UNROLL
  for (int i = 0; i < 8; ++i) sum[i] = 0;
  ROLLED
  for (int step = 0; step < kSteps; step += kBatch) {
    auto source = [&](int j) { return ((step + j) * kAtOnce + lane_index() / kOctets) * kStride; };
    Octet<T> terms[kBatch];
    UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const int channel = lane_index() % kOctets * 8;
      terms[j] = head.load(x, strides, __shfl_sync(kWholeWarp, token, source(j)), channel);
    }
    UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const float own_weight = __shfl_sync(kWholeWarp, weight, source(j));
      UNROLL
      for (int i = 0; i < 8; ++i) sum[i] = fmaf(own_weight, terms[j][i], sum[i]);
      visit(source(j), terms[j]);
    }
  }
  UNROLL
  for (int i = 0; i < 8; ++i) {
    sum[i] = across_lanes<Sum, 32, kOctets>(sum[i]);
    sum[i] = fmaf(0, sum[i], sum[i]);  // infinity becomes NaN, which storing does not clamp
  }
}

// A warp for each pool, and for the empty ones that pad them.
extern "C" __global__ void __launch_bounds__(kPoolThreads)
    pool(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  const int lane = lane_index(), index = head.block * (kPoolThreads / 32) + warp_index();
  const i64 place = head.index * p.pools + index;
  const int position = index * kPool + lane, channel = lane % kOctets * 8;
  const bool stores = lane < kOctets;

  // The mean query's softmax over the pool. With its entropy as a bias, pooling is exact for it.
  int token = position < p.tokens ? head.order()[position] : -1;
  const float logit = token < 0 ? -infinity() : head.logits()[token];
  const bool unmasked = logit != -infinity();
  if (!unmasked) token = -1;
  const float shifted = logit - across_lanes<Max>(logit);
  const float exponential = unmasked ? ptx::exp2(shifted) : 0;
  const float total = across_lanes<Sum>(exponential);
  const float weight = unmasked ? exponential * ptx::reciprocal(total) : 0;
  const float bias_log2 = ptx::log2(total) - across_lanes<Sum>(unmasked ? weight * shifted : 0);

  const u32 present = __ballot_sync(kWholeWarp, unmasked);
  const float even = ptx::reciprocal(max(__popc(present), 1));
  const float spread = head.keys().spread, inverse = ptx::reciprocal(spread);
  float sum[8], offset[8], mean[8] = {}, squares = 0;
  load_floats(offset, head.keys().offset + channel);
  weighted_sum<1>(sum, head, head.k(), p.k_strides, token, weight, [&](int source, const auto& k) {
    if (!(present >> source & 1)) return;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const float centred = fmaf(k[i], inverse, offset[i]);
      mean[i] += centred, squares = fmaf(centred, centred, squares);
    }
  });
  if (stores) {
    store_halves(head.pooled_centred(index, channel),
                 to_halves([&](int i) { return fmaf(sum[i], inverse, offset[i]); }));
  }
  UNROLL
  for (int i = 0; i < 8; ++i) {
    const float total = across_lanes<Sum, 32, kOctets>(mean[i]);
    if (stores) squares -= total * even * total;
  }
  const float variance = fmaxf(fminf(across_lanes<Sum>(squares) * even, kVarianceLimit), 0);
  if (lane == 0)
    head.pool_weight(index) = {bias_log2, ptx::exp2(kVariancePower * ptx::log2(variance))};
  if (index >= p.pools) return;
  if (lane == 0) p.pooled_bias[place] = bias_log2 * kLn2;
  if (stores) store_octet(p.pooled_k + place * p.head_dim, channel, p.head_dim, sum);

  auto ignore = [](int, const auto&) {};
  weighted_sum<1>(sum, head, head.v(), p.v_strides, token, weight, ignore);
  if (stores) store_octet(p.pooled_v + place * p.head_dim, channel, p.head_dim, sum);

  const u32 queries = __ballot_sync(kWholeWarp, unmasked && lane % kQueryStride == 0);
  const float query_weight = ptx::reciprocal(max(__popc(queries), 1));
  for (int member = 0; member < p.heads_per_kv_head; ++member) {
    weighted_sum<kQueryStride>(sum, head, head.q(member), p.q_strides, token, query_weight, ignore);
    if (stores) {
      store_halves(head.pooled_q(member, index) + channel,
                   to_halves([&](int i) { return sum[i] * (p.scale_log2 * spread); }));
    }
    if (index == 0)  // for `estimate`, which comes next
      for (int bin = lane; bin < kBins; bin += 32) head.histogram(member)[bin] = 0;
  }
}
