// The kernels that run before attention: classify_mask, statistics and quantize_kv.
#pragma once
#include "fused/quantize_qk.cuh"
#include "fused/statistics.cuh"
#include "fused/transpose_pad_permute.cuh"
#if HAS_MASK
#include "fused/classify_mask.cuh"
#endif

// K and V share a launch: a block takes one group of either.
extern "C" __global__ void __launch_bounds__(kGroupThreads, kAligned ? 1024 / kGroupThreads : 1)
quantize_kv(const __grid_constant__ Params p) {
  ptx::allow_next_kernel();
  const u32 groups = p.key_tiles * kGroups, index = blockIdx.x / 2, plane = index / groups;
  const int b = plane / p.kv_heads;
  const Group group = {b, int(plane % p.kv_heads), int(index % groups * kGroupKeys), p.sequence(b)};
  if (group.first_key / kCtaK * kCtaK >= group.sequence.keys) ptx::wait_for_previous_kernel();
  else if (blockIdx.x % 2 == 0) quantize_keys(p, group);
  else transpose_pad_permute(p, group);
}
