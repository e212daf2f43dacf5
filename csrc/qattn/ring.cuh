// A place in a ring of buffers in shared memory, and the phase of its barriers there.
#pragma once
#include "types.cuh"

template <int kLength>
struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == kLength) stage = 0, parity ^= 1;
  }
};
