// The order of the tokens: dense ones first, masked ones last, and similar ones together.
#pragma once
#include "sparse/block.cuh"

// With a mask, one block takes a side of a KV head. Without, any number of them only count.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    arrange(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  const bool of_queries = head.block % p.sides, has_mask = p.mask && !of_queries;
  const Side side = head.side(of_queries);
  const int block = head.block / p.sides, first = side.first_dense, dense = side.dense;
  auto token_at = [&](int i) { return i < dense ? first + i : i < first + dense ? i - dense : i; };
  const int counted = has_mask ? dense : side.tokens, step = head.blocks / p.sides * blockDim.x;
  for (int i = block * blockDim.x + threadIdx.x; i < counted; i += step)
    side.order[i] = token_at(i);

  Part unmasked = {dense, side.tokens};
  if (has_mask) {
    const Partition partition(side, unmasked, token_at, [&](int t) { return head.masked(t); });
    unmasked.end -= partition.count(1);
    partition.split_at(unmasked.end);
  }
  if (block == 0 && threadIdx.x == 0) side.parts[1] = unmasked;
}

// Where a part is cut, or its end if it lies within a pool.
DEVICE int middle(Part part) {
  constexpr u32 kUnits[] = {kCtaQ, kPool};
  UNROLL
  for (const u32 unit : kUnits) {
    const u32 first = part.start / unit, last = (part.end + unit - 1) / unit;
    if (last - first > 1) return (first + last) / 2 * unit;
  }
  return part.end;
}

DEVICE int dot(uint4 a, uint4 b) {
  const int half = __dp4a(int(a.x), int(b.x), __dp4a(int(a.y), int(b.y), 0));
  return __dp4a(int(a.z), int(b.z), __dp4a(int(a.w), int(b.w), half));
}

// From one cluster's centre to the other's, by 2-means. Each thread brings two samples.
DEVICE uint4 two_means_direction(const uint4 (&samples)[2]) {
  Vector x[2], direction;
  auto mix = [&](float first, float second) {
    UNROLL
    for (int i = 0; i < kDirections; ++i) direction[i] = first * x[0][i] + second * x[1][i];
    sum_across_block(direction);
  };
  to_vector(x[0], samples[0]), to_vector(x[1], samples[1]);
  const float share = ptx::reciprocal(2 * blockDim.x);
  mix(share, share);
  UNROLL
  for (int i = 0; i < kDirections; ++i) x[0][i] -= direction[i], x[1][i] -= direction[i];

  mix(threadIdx.x == 0, 0);
  ROLLED
  for (int round = 0; round < kHalvingRounds; ++round)
    mix(dot(x[0], direction) > 0, dot(x[1], direction) > 0);

  float largest = 1e-24f;
  UNROLL
  for (int i = 0; i < kDirections; ++i) largest = fmaxf(largest, fabsf(direction[i]));
  const float scale = 127 * ptx::reciprocal(largest);
  auto word = [&](int i) {
    const float* d = direction + 4 * i;
    return ptx::pack4<Format::int8>(d[0] * scale, d[1] * scale, d[2] * scale, d[3] * scale);
  };
  return make_uint4(word(0), word(1), word(2), word(3));
}

// One level of halving. A block cuts a part in two, between its clusters.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    halve(const __grid_constant__ SelectionArguments p) {
  const Head head(p);
  const Side side = head.side(head.block % p.sides);
  const int node = (head.blocks + head.block) / p.sides;
  const Part part = side.parts[node];
  const int cut = middle(part);
  if (threadIdx.x < 2)
    side.parts[2 * node + threadIdx.x] = threadIdx.x ? Part{cut, part.end} : Part{part.start, cut};
  if (cut == part.end) return;

  const int* const order = side.order;
  const uint4* const features = side.features;
  auto sample = [&](int s) {
    return features[order[spaced(part, 2 * threadIdx.x + s, 2 * blockDim.x)]];
  };
  const uint4 samples[] = {sample(0), sample(1)}, direction = two_means_direction(samples);
  const float a = dot(samples[0], direction), b = dot(samples[1], direction);
  const float low = -across_block<Max>(-fminf(a, b)), high = across_block<Max>(fmaxf(a, b));
  const float scale = kBins * ptx::reciprocal(high - low + 1);
  auto bin_of = [&](int token) {
    return min(max(int((dot(features[token], direction) - low) * scale), 0), kBins - 1);
  };
  Partition(side, part, [&](int position) { return order[position]; }, bin_of).split_at(cut);
}
