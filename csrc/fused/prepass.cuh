// The kernels that run before attention: classify_mask, statistics and quantize_kv.
#pragma once
#include "fused/quantize_qk.cuh"
#include "fused/statistics.cuh"
#include "fused/transpose_pad_permute.cuh"
#if HAS_MASK
#include "fused/classify_mask.cuh"
#endif

// Hopper's memory needs 1024 threads' loads in flight, which leaves each 64 registers.
constexpr bool kLean = __CUDA_ARCH__ == 900 && kAligned && sizeof(KType) == 2 && sizeof(VType) == 2;

// K and V share a launch: a block takes one group of either.
extern "C" __global__ void __launch_bounds__(kGroupThreads, kLean ? 1024 / kGroupThreads : 1)
    quantize_kv(const __grid_constant__ Params p) {
  ptx::allow_next_kernel();
  const Group group(p, blockIdx.x / 2);
  if (group.first_key / kCtaK * kCtaK >= group.sequence.keys) ptx::wait_for_previous_kernel();
  else if (blockIdx.x % 2 == 0) quantize_keys(p, group);
  else transpose_pad_permute(p, group);
}
