// Reductions and a sort over a block of any power of two of warps. Floats are summed in a fixed
// order, and only integers atomically, so results repeat bit for bit.
#pragma once
#include "sparse/params.cuh"

constexpr int kMostThreads = 512;

DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE int warp_count() { return blockDim.x / 32; }

template <class Op>
DEVICE float across_block(float x) {
  __shared__ float of_warp[kMostThreads / 32];
  x = across_lanes<Op>(x);
  if (warp_count() == 1) return x;
  if (lane_index() == 0) of_warp[warp_index()] = x;
  __syncthreads();
  x = of_warp[lane_index() & (warp_count() - 1)];
  __syncthreads();
  ROLLED
  for (int bit = 1; bit < warp_count(); bit *= 2) x = Op()(x, __shfl_xor_sync(kWholeWarp, x, bit));
  return x;
}

using Vector = float[kDirections];

DEVICE void sum_across_block(Vector& x) {
  __shared__ float of_warp[kMostThreads];
  float own = scatter_across_lanes<Sum>(x);  // of element lane % 16, over half a warp
  if (warp_count() > 1) {
    of_warp[threadIdx.x] = own;
    __syncthreads();
    own = 0;
    UNROLL_BY(2)
    for (int i = lane_index(); i < blockDim.x; i += 32) own += of_warp[i];
    __syncthreads();
  }
  own = across_lanes<Sum, 32, kDirections>(own);
  UNROLL
  for (int i = 0; i < kDirections; ++i) x[i] = __shfl_sync(kWholeWarp, own, i);
}

// A lane's run of a histogram, with the total of all earlier bins for each.
struct LaneBins {
  static constexpr int kCount = kBins / 32;
  alignas(16) int count[kCount];
  int before[kCount];

  static DEVICE int first() { return lane_index() * kCount; }

  DEVICE explicit LaneBins(const int* histogram) {
    int own = 0;
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i % 4 == 0) *as_four(count + i) = *as_four(histogram + first() + i);
      before[i] = own, own += count[i];
    }
    int through = own;
    UNROLL
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, through, step);
      if (lane_index() >= step) through += earlier;
    }
    UNROLL
    for (int i = 0; i < kCount; ++i) before[i] += through - own;
  }

  static DEVICE int4* as_four(const int* x) { return reinterpret_cast<int4*>(const_cast<int*>(x)); }
};

// The block's histogram, then one for each warp.
extern __shared__ __align__(16) int sort_counts[];

// The lanes that are `present` and have this lane's bin.
DEVICE u32 lanes_with_same(u32 bin, bool present) {
  u32 lanes = __ballot_sync(kWholeWarp, present);
  UNROLL
  for (int bit = 1; bit < kBins; bit *= 2) {
    const u32 set = __ballot_sync(kWholeWarp, bin & bit);
    lanes &= bin & bit ? set : ~set;
  }
  return lanes;
}

// A stable counting sort of a part's tokens into the head's order. Each warp takes a run of them.
template <class TokenAt, class BinOf>
DEVICE void sort_by_bin(const Head& head, Part part, TokenAt token_at, BinOf bin_of) {
  constexpr int kBatch = 4;  // loads in flight
  const int lane = lane_index(), run = 32 * ceil_div(part.end - part.start, blockDim.x);
  const int start = part.start + warp_index() * run, end = min(start + run, part.end);
  int* const own = sort_counts + (1 + warp_index()) * kBins;
  u32* const staging = head.staging();  // a token, and its bin in the low byte

  UNROLL
  for (int i = 0; i < kBins; i += 32) own[i + lane] = 0;
  __syncwarp();
  ROLLED
  for (int first = start; first < end; first += 32 * kBatch) {
    u32 entry[kBatch];
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int token = token_at(min(first + 32 * i + lane, end - 1));
      entry[i] = token * kBins + bin_of(token);
    }
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + 32 * i + lane >= end) continue;
      staging[first + 32 * i + lane] = entry[i];
      atomicAdd(own + entry[i] % kBins, 1);
    }
  }
  __syncthreads();

  // Each warp's counts become the positions where its tokens go.
  for (int bin = threadIdx.x; bin < kBins; bin += blockDim.x) {
    int total = 0;
    ROLLED
    for (int warp = 1; warp <= warp_count(); ++warp) {
      const int count = sort_counts[warp * kBins + bin];
      sort_counts[warp * kBins + bin] = total, total += count;
    }
    sort_counts[bin] = total;
  }
  __syncthreads();
  const LaneBins bins(sort_counts);
  UNROLL
  for (int i = 0; i < bins.kCount; ++i) own[bins.first() + i] += part.start + bins.before[i];
  __syncwarp();

  ROLLED
  for (int first = start; first < end; first += 32 * kBatch) {
    u32 entry[kBatch];
    UNROLL
    for (int i = 0; i < kBatch; ++i) entry[i] = staging[min(first + 32 * i + lane, end - 1)];
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + 32 * i >= end) break;
      const bool present = first + 32 * i + lane < end;
      const u32 bin = entry[i] % kBins, same = lanes_with_same(bin, present);
      const int position = own[bin] + __popc(same & ((1u << lane) - 1));
      if (present) head.order()[position] = entry[i] / kBins;
      __syncwarp();
      if (same >> lane == 1) own[bin] = position + 1;  // the last of them
      __syncwarp();
    }
  }
}
