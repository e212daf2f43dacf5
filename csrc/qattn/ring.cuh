// A place in a ring of buffers in shared memory, and the phase of its barriers there.
#pragma once
#include "types.cuh"

template <int kLength>
struct Ring {
  u32 stage = 0, parity = 0;
  u32 position = 0;  // over two laps; the only one of these that needs a register for long

  DEVICE void advance() {
    position = position == 2 * kLength - 1 ? 0 : position + 1;
    parity = position >= kLength, stage = position - parity * kLength;
  }
};
