// Running the attention kernel beside the rest of the pre-pass.
//
// On the whole GPU, quantizing is bound by memory. On a few SMs it is not, and takes far less of
// the GPU's time. So where `late_runs` is set, the whole GPU quantizes only the first `early_heads`
// KV heads. The blocks on `prepass_sms` SMs then draw the runs of the others, while attention
// starts on the rest. `early_runs` and `late_runs` count one KV head's. The pre-pass never waits
// for attention, so the result is the same where kernels cannot overlap.
#pragma once
#include "params.cuh"
#include "ptx/math.cuh"
#include "ptx/sync.cuh"

// Where a block of quantize_kv started. It is read once, since a preempted block may move.
__shared__ u32 first_sm;

DEVICE void note_sm() {
  if (threadIdx.x == 0) first_sm = ptx::sm_index() % Counters::kSms;
}

// Every block of quantize_kv calls this, so attention starts only once the statistics stand.
DEVICE void wait_for_statistics(const Params& p) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (p.late_runs && threadIdx.x == 0)
    atomicOr(&p.counters().sms[first_sm / 32], 1u << first_sm % 32);
}

// Whether this is among the first `prepass_sms` SMs with a block of quantize_kv. Other
// streams may occupy some, so the index alone does not tell. The very first always stays.
DEVICE bool sm_stays_on_prepass(const Params& p) {
  static_assert(Counters::kSms == 32 * 32, "a lane counts one word");
  const int before = first_sm - 32 * lane_index();
  const u32 word = __ldcg(&p.counters().sms[lane_index()]);
  const u32 earlier = before <= 0 ? 0 : before >= 32 ? word : word << (32 - before);
  return ptx::warp_sum(__popc(earlier)) < p.prepass_sms;
}

// Reports a block's run as done. Returns the index of its next among the late ones, or -1.
DEVICE int finish_run(const Params& p, int batch_head) {
  if (!p.late_runs) return -1;
  __shared__ int next;
  __syncthreads();
  if (threadIdx.x == 32) ptx::add_releasing(p.runs_done(batch_head), 1);
  if (threadIdx.x < 32) {
    const bool stays = sm_stays_on_prepass(p);
    if (threadIdx.x == 0) next = stays ? atomicAdd(&p.counters().runs_drawn, 1) : -1;
  }
  __syncthreads();
  return next;
}

// After this, the caller's bulk copies see all that the pre-pass writes for these rows.
DEVICE void wait_for_tiles(const Params& p, const Rows& rows) {
  if (!p.late_runs) return ptx::wait_for_previous_kernel();
  const int batch_head = rows.b * p.kv_heads + rows.kv_head;
  const int runs = 2 * (batch_head < p.early_heads ? p.early_runs : p.late_runs);
  ptx::wait_for_sum(p.runs_done(batch_head), runs);
}
