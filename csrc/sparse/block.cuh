// Reductions and a partition over a block of any power of two of warps. Floats are summed in a
// fixed order, and only integers atomically, so results repeat bit for bit.
#pragma once
#include "sparse/params.cuh"

constexpr int kMostThreads = MOST_THREADS;

DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE int warp_count() { return blockDim.x / 32; }
// How many of the lanes before this one are among those of a ballot.
DEVICE int count_before(u32 lanes) { return __popc(lanes & lowest_bits(lane_index())); }

template <class ValueAt>
DEVICE uint2 to_int8(ValueAt x) {
  return make_uint2(ptx::pack4<Format::int8>(x(0), x(1), x(2), x(3)),
                    ptx::pack4<Format::int8>(x(4), x(5), x(6), x(7)));
}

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

DEVICE void to_vector(Vector& x, uint4 features) {
  const u32 words[] = {features.x, features.y, features.z, features.w};
  UNROLL
  for (int i = 0; i < kDirections; ++i) x[i] = static_cast<signed char>(words[i / 4] >> i % 4 * 8);
}

DEVICE float dot(const Vector& a, const Vector& b) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < kDirections; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// The warp's sum of element lane % 16, and the whole vector from those.
DEVICE float sum_of_own_element(const Vector& x) {
  return across_lanes<Sum, 32, kDirections>(scatter_across_lanes<Sum>(x));
}
DEVICE void share_elements(Vector& x, float own) {
  UNROLL
  for (int i = 0; i < kDirections; ++i) x[i] = __shfl_sync(kWholeWarp, own, i);
}

DEVICE void sum_across_warp(Vector& x) { share_elements(x, sum_of_own_element(x)); }

DEVICE void sum_across_block(Vector& x) {
  __shared__ float of_warp[kMostThreads / 32 * kDirections];
  float own = sum_of_own_element(x);
  if (warp_count() > 1) {
    if (lane_index() < kDirections) of_warp[warp_index() * kDirections + lane_index()] = own;
    __syncthreads();
    own = 0;
    UNROLL_BY(4)
    for (int i = lane_index(); i < warp_count() * kDirections; i += 32) own += of_warp[i];
    __syncthreads();
    own = across_lanes<Sum, 32, kDirections>(own);
  }
  share_elements(x, own);
}

DEVICE int4* as_four(int* x) { return reinterpret_cast<int4*>(x); }

// The entries that come first in a histogram: all below one bin, and so many of that bin's.
struct Cut {
  int divided, places;
};

// A lane's run of a histogram, with the total of all earlier bins for each.
struct LaneBins {
  static constexpr int kCount = kBins / 32;
  alignas(16) int count[kCount];
  int before[kCount];

  static DEVICE int first() { return lane_index() * kCount; }

  DEVICE explicit LaneBins(int* histogram) {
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

  DEVICE void store_before(int* to) const {
    UNROLL
    for (int i = 0; i < kCount; ++i) to[first() + i] = before[i];
  }

  DEVICE Cut cut_after(int entries) const {
    u32 whole_bins = 0, in_whole_bins = 0;
    UNROLL
    for (int i = 0; i < kCount; ++i)
      if (before[i] + count[i] < entries) whole_bins += 1, in_whole_bins += count[i];
    return {int(ptx::warp_sum(whole_bins)), entries - int(ptx::warp_sum(in_whole_bins))};
  }
};

// The block's histogram, then one for each warp.
extern __shared__ __align__(16) int bin_counts[];

// A stable partition of a part's tokens by their bins, into their side's order. Each warp takes a
// run of them. Unlike a sort, it keeps tokens rising, so the next level's loads stay close
// together.
class Partition {
 public:
  template <class TokenAt, class BinOf>
  DEVICE Partition(const Side& side, Part part, TokenAt token_at, BinOf bin_of)
      : order(side.order), staging(side.staging), part(part) {
    const int length = 32 * ceil_div(part.end - part.start, blockDim.x);
    run.start = part.start + warp_index() * length, run.end = min(run.start + length, part.end);
    for (int i = 0; i < kBins; i += 128) *as_four(own() + i + 4 * lane_index()) = {};
    __syncwarp();
    for_each_entry(
        [&](int position) {
          const int token = token_at(position);
          return token * kBins + bin_of(token);
        },
        [&](int position, u32 entry) {
          if (position >= run.end) return;
          staging[position] = entry;
          atomicAdd(own() + entry % kBins, 1);
        });
    __syncthreads();
    // Each warp's counts become those of all the warps before it.
    ROLLED
    for (int bin = 4 * threadIdx.x; bin < kBins; bin += 4 * blockDim.x) {
      int4 total = {};
      ROLLED
      for (int warp = 1; warp <= warp_count(); ++warp) {
        int4& counts = *as_four(bin_counts + warp * kBins + bin);
        const int4 x = counts;
        counts = total;
        total = {total.x + x.x, total.y + x.y, total.z + x.z, total.w + x.w};
      }
      *as_four(bin_counts + bin) = total;
    }
    __syncthreads();
  }

  DEVICE int count(int bin) const { return bin_counts[bin]; }

  // The tokens of the lowest bins go before `cut`. In the bin that it divides, the first ones do.
  DEVICE void split_at(int cut) const {
    const Cut found = LaneBins(bin_counts).cut_after(cut - part.start);
    const int divided = found.divided, places = found.places;
    u32 earlier = 0;
    UNROLL
    for (int bin = lane_index(); bin < kBins; bin += 32) earlier += bin < divided ? own()[bin] : 0;
    int lower = ptx::warp_sum(earlier), equal = own()[divided];  // tokens so far

    for_each_entry([&](int position) { return staging[position]; },
                   [&](int position, u32 entry) {
                     const int bin = entry % kBins;
                     const u32 lower_lanes = __ballot_sync(kWholeWarp, bin < divided);
                     const u32 equal_lanes = __ballot_sync(kWholeWarp, bin == divided);
                     const int rank = equal + count_before(equal_lanes);
                     const int left = lower + count_before(lower_lanes) + min(rank, places);
                     const bool goes_left = bin < divided || (bin == divided && rank < places);
                     const int to =
                         goes_left ? part.start + left : cut + position - part.start - left;
                     if (position < run.end) order[to] = entry / kBins;
                     lower += __popc(lower_lanes), equal += __popc(equal_lanes);
                   });
  }

 private:
  int* order;
  u32* staging;  // an entry is a token, with its bin in the low byte
  Part part, run;

  static DEVICE int* own() { return bin_counts + (1 + warp_index()) * kBins; }

  // The whole warp visits together, so the last positions may lie beyond its run.
  template <class Load, class Visit>
  DEVICE void for_each_entry(Load load, Visit visit) const {
    constexpr int kBatch = 4;  // loads in flight
    ROLLED
    for (int first = run.start; first < run.end; first += 32 * kBatch) {
      u32 entry[kBatch];
      UNROLL
      for (int i = 0; i < kBatch; ++i)
        entry[i] = load(min(first + 32 * i + lane_index(), run.end - 1));
      UNROLL
      for (int i = 0; i < kBatch; ++i) visit(first + 32 * i + lane_index(), entry[i]);
    }
  }
};
