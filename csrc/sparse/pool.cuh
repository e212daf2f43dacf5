// One key and one value for each 32 positions.
#pragma once
#include "sparse/block.cuh"

constexpr int kPoolThreads = POOL_THREADS;

// A lane gives a token of the pool and its weight. It gets eight channels of the weighted sum, from
// lane % kOctets * 8 on.
template <class T>
DEVICE void weighted_sum(float (&sum)[8], const Head& head, const T* x, const Strides& strides,
                         int token, float weight) {
  constexpr int kAtOnce = 32 / kOctets, kBatch = 16 / sizeof(T);  // tokens a load, loads in flight
  UNROLL
  for (int i = 0; i < 8; ++i) sum[i] = 0;
  ROLLED
  for (int step = 0; step < kOctets; step += kBatch) {
    auto source = [&](int j) { return (step + j) * kAtOnce + lane_index() / kOctets; };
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
    }
  }
  UNROLL
  for (int i = 0; i < 8; ++i) {
    sum[i] = across_lanes<Sum, 32, kOctets>(sum[i]);
    sum[i] = fmaf(0, sum[i], sum[i]);  // infinity becomes NaN, which storing does not clamp
  }
}

// The weighted mean of the lanes' features, and the variance about it.
struct Moments {
  Vector mean;
  float variance;

  DEVICE Moments(const Vector& features, float weight) {
    UNROLL
    for (int i = 0; i < kDirections; ++i) mean[i] = weight * features[i];
    sum_across_warp(mean);
    variance = fmaxf(across_lanes<Sum>(weight * dot(features, features)) - dot(mean, mean), 0);
  }
};

// Stores a pooled key for `estimate`, with the queries' channel scales in it. Returns its slope.
DEVICE float store_for_estimate(const Head& head, int pool, const float (&key)[8]) {
  const Sample &q = head.q_sample(), &k = head.k_sample();
  const int channel = lane_index() % kOctets * 8;
  float x[8], offset[8], size = 0x1p-60f;
  load_floats(x, q.deviation + channel);
  load_floats(offset, k.offset + channel);
  UNROLL
  for (int i = 0; i < 8; ++i) {
    x[i] *= fmaf(key[i], ptx::reciprocal(k.spread), offset[i]);
    size = fmaxf(size, fabsf(x[i]));
  }
  const float step = across_lanes<Max, kOctets>(size) / 127;
  const uint2 words = to_int8([&](int i) { return x[i] * ptx::reciprocal(step); });
  u32* const to = head.p.pooled_int8 + head.padded_pool(0) * (kDim / 4);
  if (lane_index() < kOctets) {
    to[operand_word<kDim / 4>(pool, channel / 4)] = words.x;
    to[operand_word<kDim / 4>(pool, channel / 4 + 1)] = words.y;
  }
  return step / kStepsADeviation * (q.spread * k.spread * head.p.scale_log2);
}

// A warp for each pool, and for the empty ones that pad them.
extern "C" __global__ void __launch_bounds__(kPoolThreads)
    pool(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  const Side keys = head.keys();
  const int lane = lane_index(), index = head.block * (kPoolThreads / 32) + warp_index();
  const int position = index * kPool + lane, channel = lane % kOctets * 8;

  int token = position < p.keys ? keys.order[position] : -1;
  Vector features;
  to_vector(features, token < 0 ? uint4{} : keys.features[token]);
  const float of_mean_query = token < 0 ? -infinity() : head.logits()[token];
  const bool unmasked = token >= 0 && !head.masked(token);
  if (!unmasked) token = -1;
  const u32 present = __ballot_sync(kWholeWarp, unmasked);

  // One query's softmax over the pool. With its entropy as a bias, pooling is exact for that query.
  const float unit_log2 = keys.directions->unit_log2;
  const Moments even(features, unmasked * ptx::reciprocal(max(__popc(present), 1)));
  const float tilt = dot(features, even.mean) * rsqrtf(fmaxf(dot(even.mean, even.mean), 1e-24f));
  const float logit = of_mean_query + kTilt * unit_log2 * tilt;
  const float shifted = logit - across_lanes<Max>(logit);
  const float exponential = unmasked ? ptx::exp2(shifted) : 0;
  const float total = across_lanes<Sum>(exponential);
  const float weight = unmasked ? exponential * ptx::reciprocal(total) : 0;
  auto average = [&](float x) { return across_lanes<Sum>(unmasked ? weight * x : 0); };
  const float of_logits =
      Moments(features, weight).variance * (unit_log2 * kLn2) * (unit_log2 * kLn2);
  const float lift = fminf(kLiftShare * of_logits, kLiftLimit);
  const float bias_log2 = ptx::log2(total) - average(shifted) + lift * kLog2E;
  const float variance =
      fminf(fmaxf(even.variance / keys.directions->variance, kVarianceFloor), kVarianceLimit);
  PoolTerms terms = {0, average(of_mean_query) + bias_log2,
                     ptx::exp2(kVariancePower * ptx::log2(variance))};

  float sum[8];
  weighted_sum(sum, head, head.k(), p.k_strides, token, weight);
  terms.slope = store_for_estimate(head, index, sum);
  const i64 padded = head.padded_pool(index), place = head.index * p.pools + index;
  if (lane == 0) p.pool_terms[padded] = terms, p.unmasked_positions[padded] = present;
  if (index >= p.pools) return;
  if (p.max_error) p.weights[padded * kPool + lane] = weight;
  if (lane == 0) p.pooled_bias[place] = bias_log2 * kLn2;
  if (lane < kOctets) store_octet(p.pooled_k + place * p.head_dim, channel, p.head_dim, sum);
  weighted_sum(sum, head, head.v(), p.v_strides, token, weight);
  if (lane < kOctets) store_octet(p.pooled_v + place * p.head_dim, channel, p.head_dim, sum);

  for (int i = lane; index == 0 && i < p.heads_per_kv_head * kBins; i += 32)
    head.histogram(0)[i] = 0;  // for `estimate`, which comes next
}
