// The pools that each block of queries takes in full: those above one priority for the head.
#pragma once
#include "sparse/estimate.cuh"

constexpr int kChooseThreads = CHOOSE_THREADS;

// A block takes a head, and a thread one bin.
extern "C" __global__ void __launch_bounds__(kBins)
    threshold(const __grid_constant__ SelectionArguments p) {
  __shared__ alignas(16) int below[kBins];  // the pools in lower bins
  const Head head(p);
  const int member = head.block, own = threadIdx.x;
  const i64 query_head = head.query_head(member);
  if (warp_index() == 0) LaneBins(head.histogram(member)).store_before(below);
  __syncthreads();
  const Grid grid(head);

  if (p.density) {
    // Filling a block's last tile chooses some more, which are taken off here.
    const float of_block = (1 - p.density) * grid.contested_pools();
    const float pooled =
        (of_block + fminf((p.tile_pools - 1) / 2.f, of_block)) * grid.contested_blocks();
    if (own != __syncthreads_count(own != kNever && below[own] <= pooled)) return;
    const int count = head.histogram(member)[own];
    const float share = own == kAlways ? 1 : (below[own] + count - pooled) / max(count, 1);
    p.thresholds[query_head] = {own, share};
    return;
  }

  float squared = 0, size = 0x1p-126f;
  UNROLL_BY(32)
  for (int probe = 0; probe < kProbes; ++probe) {
    const ProbeErrors& errors = p.errors[query_head * kProbes + probe];
    squared += errors.below[own], size += errors.size;
  }
  const float error = sqrtf(squared / size + kRoundingFloor * kRoundingFloor);
  const bool exceeds = own != kNever && !(error <= p.max_error);
  int bin = -across_block<Max>(exceeds ? -own : -kBins) - 1;
  if (below[bin] <= (1 - kDenseAbove) * p.query_blocks * grid.end_pool) bin = kNever + 1;
  if (own != bin) return;
  p.thresholds[query_head] = {bin, 1};
  if (p.found) p.found[2 * query_head + 1] = error;
}

// A warp takes a block of queries. It lists the groups of pooled keys, then the pools from the
// threshold up, with the next best until the last tile is full.
extern "C" __global__ void __launch_bounds__(kChooseThreads, 1)
    choose(const __grid_constant__ SelectionArguments p) {
  __shared__ alignas(16) int histograms[kChooseThreads / 32][kBins];
  const Head head(p);
  const int lane = lane_index(), index = head.block * (kChooseThreads / 32) + warp_index();
  const int member = index / p.query_blocks, block = index % p.query_blocks;
  if (member >= p.heads_per_kv_head) return;
  Threshold& threshold = p.thresholds[head.query_head(member)];
  const u8* const bins = head.bins(member, block);

  int* const histogram = histograms[warp_index()];  // by rank, which is kAlways less the bin
  for (int i = lane; i < kBins; i += 32) histogram[i] = 0;
  __syncwarp();
  const int lowest = threshold.bin;
  u32 above = 0, within = 0;
  UNROLL_BY(8)
  for (int pool = lane; pool < p.padded_pools; pool += 32) {
    const int bin = bins[pool];
    atomicAdd(histogram + kAlways - bin, 1);
    above += bin > lowest, within += bin == lowest;
  }
  __syncwarp();
  const int wanted = ptx::warp_sum(above) + __float2int_rn(threshold.share * ptx::warp_sum(within));
  const int tiles = ceil_div(wanted, p.tile_pools);
  const Cut cut = LaneBins(histogram).cut_after(tiles * p.tile_pools);

  const i64 row = head.row(member, block);
  const int own_groups = p.own_tiles * p.tile_pools, pooled_groups = p.padded_pools / 32;
  u16* const list = p.lists + row * (own_groups + pooled_groups);
  for (int i = lane; i < pooled_groups; i += 32) list[i] = own_groups + i;
  int listed = pooled_groups, tied = 0, pooled = 0;
  UNROLL_BY(4)
  for (int group = 0; group < pooled_groups; ++group) {
    const int bin = bins[32 * group + lane], rank = kAlways - bin;
    const u32 ties = __ballot_sync(kWholeWarp, rank == cut.divided);
    const bool chosen =
        rank < cut.divided || (rank == cut.divided && tied + count_before(ties) < cut.places);
    const u32 all_chosen = __ballot_sync(kWholeWarp, chosen);
    const u32 stand_ins = __ballot_sync(kWholeWarp, !chosen && bin != kNever);
    if (chosen) list[listed + count_before(all_chosen)] = 32 * group + lane;
    if (lane == 0) p.stand_ins[row * pooled_groups + group] = stand_ins;
    listed += __popc(all_chosen), tied += __popc(ties), pooled += __popc(stand_ins);
  }
  if (lane) return;
  const int pooled_tiles = pooled_groups / p.tile_pools;
  p.list_ranges[row] = {pooled ? 0 : pooled_tiles, pooled_tiles + tiles};

  // The tally counts blocks in its high half and their pooled pools in the low one, so the last
  // block to add to it knows the head's density.
  if (!p.found || p.density) return;
  const u64 own = 1ull << 32 | pooled, tally = atomicAdd(&threshold.tally, own) + own;
  if (tally >> 32 == p.query_blocks)
    p.found[2 * head.query_head(member)] =
        1 - u32(tally) / fmaxf(float(p.query_blocks) * Grid(head).end_pool, 1);
}
