// Barriers, fences, and the overlap of consecutive kernels.
#pragma once
#include "types.cuh"

namespace ptx {

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch: the next kernel may start once every block has allowed it, and
// must wait before it reads what this one wrote. Older GPUs run kernels one after the other.
DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// barrier_sync for warps that reach the barrier at different instructions.
DEVICE void barrier_sync_anywhere(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes ordinary writes to shared memory visible to wgmma and bulk copies.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Whoever acquires the sum sees what was written before each addition.
DEVICE void add_releasing(int& sum, int x) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(&sum), "r"(x) : "memory");
}

DEVICE int load_acquiring(const int& sum) {
  int x;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(x) : "l"(&sum) : "memory");
  return x;
}

// Spins until `sum` reaches `least`. The caller's bulk copies then see those writes too.
DEVICE void wait_for_sum(const int& sum, int least) {
  while (load_acquiring(sum) < least) __nanosleep(100);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

DEVICE int sm_index() {
  int index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

struct MBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// True in one lane of the warp.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
