// A cluster of two blocks on Hopper, which share their loads from global memory.
#pragma once
#include "ptx/sync.cuh"

namespace ptx {

// A shared address without its upper bits, which name the block. wgmma would misread those.
DEVICE u32 address_in_block(const void* pointer) { return shared_address(pointer) & 0x3ffff; }

// A barrier for all threads of both blocks. Each block may then use the other's new MBarriers.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void arrive_in_both(MBarrier& barrier) {
  UNROLL
  for (int rank = 0; rank < 2; ++rank)
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(&barrier)),
        "r"(rank)
        : "memory");
}

// A bulk copy to both blocks, of which each makes its `half`.
template <class T>
DEVICE void multicast(T& to, const T& from, MBarrier& done, u32 half) {
  constexpr u32 kBytes = sizeof(T) / 2;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(&to) + half * kBytes),
      "l"(reinterpret_cast<const u8*>(&from) + half * kBytes), "n"(kBytes),
      "r"(shared_address(&done)), "h"(u16(0b11))
      : "memory");
}

}  // namespace ptx
