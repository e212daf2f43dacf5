// After the 8-bit passes, finds the KV heads whose gradients they could not give.
// core/recipe.py explains the limits, and backward/fallback.cuh does those heads again.
#pragma once
#include "backward/params.cuh"
#include "ptx/sync.cuh"

constexpr int kJudgeThreads = JUDGE_THREADS;

// What one KV head's tokens show.
struct Findings {
  float q_scale, k_scale, d_out_scale, v_scale;  // the largest
  double excess, dq;                             // sums of squares, which floats could not hold

  DEVICE void add(const Findings& other) {
    q_scale = fmaxf(q_scale, other.q_scale), k_scale = fmaxf(k_scale, other.k_scale);
    d_out_scale = fmaxf(d_out_scale, other.d_out_scale), v_scale = fmaxf(v_scale, other.v_scale);
    excess += other.excess, dq += other.dq;
  }

  DEVICE bool need_fallback() const {
    const bool coarse = q_scale * k_scale > kCoarseScale;
    const float of_weights = d_out_scale * fminf(v_scale * fminf(q_scale, k_scale), 1);
    const bool underflows = d_out_scale > 0 && of_weights < kSmallestGradientScale;
    // A row's excess goes into its dQ along its keys. An overflow makes this comparison false too.
    const double key_over_limit = double(k_scale) * (kQkLimit / kLargestDqError);
    return coarse || underflows ||
           !(excess * key_over_limit * key_over_limit <= dq && dq < infinity());
  }
};

// A block takes one KV head.
extern "C" __global__ void __launch_bounds__(kJudgeThreads)
    judge_heads(const __grid_constant__ BackwardParams both) {
  __shared__ Findings of_thread[kJudgeThreads];
  const Params& p = both.qk;
  const int b = blockIdx.x / p.kv_heads, kv_head = blockIdx.x % p.kv_heads;
  const Sequence sequence = p.sequence(b);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  Findings own = {};
  for (int sharer = 0; sequence.keys && sharer < p.heads_per_kv_head; ++sharer) {
    const QueryRecord* records = both.records(b, kv_head * p.heads_per_kv_head + sharer, sequence);
    UNROLL_BY(4)
    for (int query = threadIdx.x; query < sequence.queries; query += kJudgeThreads) {
      const QueryRecord::ForJudge row = records[query].for_judge;
      const double excess = row.excess, dq = row.dq_size;
      own.add({row.q_scale, 0, row.d_out_scale, 0, excess * excess, dq * dq});
    }
  }
  const int first_tile = p.first_tile(b, kv_head, sequence);
  UNROLL_BY(4)
  for (u32 key = threadIdx.x; sequence.queries && key < sequence.keys; key += kJudgeThreads) {
    // A key behind a bias counts all the same, since a large logit could outweigh that.
    if (kHasMask && kBoolMask && !(p.unmasked(b, kv_head)[key / 32] >> key % 32 & 1)) continue;
    auto scale = [&](const Params& pair) {
      return pair.scales(first_tile + key / kCtaK).k_of_key(key % kCtaK);
    };
    own.add({0, scale(both.qk), 0, scale(both.ov), 0, 0});
  }

  for (int active = kJudgeThreads / 2; active; active /= 2) {
    if (threadIdx.x / active == 1) of_thread[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < active) own.add(of_thread[threadIdx.x + active]);
  }
  const int forced = both.gradients.forced_fallback;
  if (threadIdx.x == 0) both.falls_back(b, kv_head) = forced < 0 ? own.need_fallback() : forced;
}
