// The kernels that run before attention: classify_mask, statistics and quantize_kv.
#pragma once
#include "fused/quantize_qk.cuh"
#include "fused/statistics.cuh"
#include "fused/transpose_pad_permute.cuh"
#if HAS_ATTN_MASK || HAS_BLOCK_MASK
#include "fused/classify_mask.cuh"
#endif

// K and V share a launch: a block takes one run of either, and more only beside attention.
extern "C" __global__ void __launch_bounds__(kGroupThreads, QUANTIZE_BLOCKS)
    quantize_kv(const __grid_constant__ Params p) {
  note_sm();
  int index = blockIdx.x;
  for (bool late = false; index >= 0; late = true) {
    const u32 runs = late ? p.late_runs : p.early_runs, pair = index / 2;
    const u32 batch_head = (late ? p.early_heads : 0) + pair / runs;
    if (batch_head >= p.batch * p.kv_heads) return;
    const Run run(p, batch_head, pair % runs, runs);
    if (run.begin == run.end) wait_for_statistics(p);
    else if (index % 2 == 0) quantize_keys(p, run);
    else transpose_pad_permute(p, run);
    index = finish_run(p, batch_head);
  }
}
