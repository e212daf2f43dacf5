// Asynchronous copies from global to shared memory.
#pragma once
#include "ptx/sync.cuh"
#include "ptx/target.cuh"

namespace ptx {

template <class T>
DEVICE void bulk_copy(T& to, const T& from, MBarrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(&from), "n"(sizeof(T)), "r"(shared_address(&done))
      : "memory");
}

DEVICE void prefetch_to_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

#if TURING
// Without cp.async, a copy passes through registers, and is done when it returns.
DEVICE void copy_16_bytes(u32 to, const void* from, bool wanted) {
  if (wanted)
    *static_cast<uint4*>(__cvta_shared_to_generic(to)) = __ldg(static_cast<const uint4*>(from));
}

DEVICE void commit_copies() {}

template <int kPending>
DEVICE void wait_for_copies() {}
#else
DEVICE void copy_16_bytes(u32 to, const void* from, bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0;\n"
               "@wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
               "l"(from), "r"(u32(wanted))
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
#endif

}  // namespace ptx
