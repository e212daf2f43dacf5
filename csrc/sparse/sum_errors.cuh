// A probe's error at every threshold, from its records.
#pragma once
#include "sparse/probes.cuh"

// A block takes a probe. What pooling changes is summed by bin in fixed point, which repeats bit
// for bit in any order. Then a thread takes a bin.
extern "C" __global__ void __launch_bounds__(kBins)
    sum_errors(const __grid_constant__ SelectionArguments p) {
  __shared__ alignas(16) int changes[kDirections][kBins];
  const Head head(p, false);
  const int member = head.block / kProbes, probe = head.block % kProbes;
  const i64 index = head.query_head(member) * kProbes + probe;
  const ProbeRecord* const records = p.records + index * p.pools;

  float largest = -kFloatMax;
  UNROLL_BY(4)
  for (int pool = threadIdx.x; pool < p.pools; pool += kBins)
    largest = fmaxf(largest, records[pool].largest_logit);
  for (auto& of_direction : changes) of_direction[threadIdx.x] = 0;
  largest = across_block<Max>(largest);
  auto for_each_pool = [&](auto visit) {
    ROLLED
    for (int pool = threadIdx.x; pool < p.pools; pool += kBins) {
      const ProbeRecord record = records[pool];
      const PooledSketch pooled = p.pooled_sketches[head.padded_pool(pool)];
      const float weight = ptx::exp2(record.largest_logit - largest);
      const float pooled_weight = ptx::exp2(record.pooled_logit - largest);
      Vector exact, change;
      UNROLL
      for (int i = 0; i < kDirections; ++i) {
        exact[i] = weight * ptx::to_float(record.sums[i]);
        change[i] = pooled_weight * ptx::to_float(pooled.of[i]) - exact[i];
      }
      visit(pool, record, weight, exact, change);
    }
  };

  Vector total = {};
  float squared_weights = 0, squared_terms = 0, bound = 0x1p-60f;
  for_each_pool([&](int, const ProbeRecord& record, float weight, Vector& exact, Vector& change) {
    squared_weights += weight * weight * record.squared_weights;
    squared_terms += weight * weight * record.squared_terms;
    float most = 0;
    UNROLL
    for (int i = 0; i < kDirections; ++i)
      total[i] += exact[i], most = fmaxf(most, fabsf(change[i]));
    bound += most;
  });
  sum_across_block(total);
  const float step = across_block<Sum>(bound) * 0x1p-30f, steps = ptx::reciprocal(step);
  const u8* const bins = head.bins(member, position_of_probe(head, probe) / kCtaQ);
  for_each_pool([&](int pool, const ProbeRecord&, float, Vector&, Vector& change) {
    const int bin = bins[pool];
    UNROLL
    for (int i = 0; i < kDirections; ++i)
      atomicAdd(changes[i] + bin, __float2int_rn(change[i] * steps));
  });
  __syncthreads();
  for (int i = warp_index(); i < kDirections; i += kBins / 32)
    LaneBins(changes[i]).store_before(changes[i]);
  __syncthreads();

  auto sparse = [&](int i) { return fmaf(changes[i][threadIdx.x], step, total[i]); };
  const float sum = fmaxf(total[kOnes], 1), inverse = ptx::reciprocal(sum);
  const float sparse_inverse = ptx::reciprocal(fmaxf(sparse(kOnes), 1e-6f * sum));
  float squared = 0, size = 0;
  UNROLL
  for (int i = 0; i < kOnes; ++i) {
    const float out = total[i] * inverse, error = sparse(i) * sparse_inverse - out;
    squared += error * error, size += out * out;
  }
  // Rounding gives each term its own noise. A logit's cancels where one key has all the weight.
  const float unpeaked = 1 - across_block<Sum>(squared_weights) * inverse * inverse;
  const float logit_noise = p.sketches[head.index].logit_noise;
  squared += across_block<Sum>(squared_terms) * inverse * inverse *
             (p.term_noise * p.term_noise + logit_noise * logit_noise * unpeaked);
  p.errors[index].below[threadIdx.x] = squared;
  if (threadIdx.x == 0) p.errors[index].size = size;
}
