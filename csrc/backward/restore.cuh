// From rotated and balanced channels back to the caller's.
#pragma once
#include "fragment.cuh"
#include "fused/rotate.cuh"
#include "workspace.cuh"

// The factors of Q, and with them those of K: each channel's two multiply to 1 / 32, which undoes
// rotating twice. So either side is restored by the other's.
enum class Restore { queries, keys };

// Takes a thread's eight of the 32 channels from `first` on, of both its rows, and gives the same.
template <Restore kSide>
DEVICE void restore(const Octet<bfloat16> (&rotated)[2], const QueryFactors& factors, int first,
                    float (&x)[2][8]) {
  constexpr u32 kOnes = 0x3f803f80;
  const uint4 ones = make_uint4(kOnes, kOnes, kOnes, kOnes);
  float y[16] = {};
  rotate(rotated, reinterpret_cast<const u16*>(&ones), y, lane_index());

  const uint4 own = *reinterpret_cast<const uint4*>(factors.bits + first + 4 * first_column());
  const Octet<RotatedAs<QType>::Type> of_queries = {{own.x, own.y, own.z, own.w}};
  UNROLL
  for (int i = 0; i < 8; ++i) {
    // The factors of Q and of K are powers of two.
    const float of_keys = __uint_as_float((254 - 5 << 23) - __float_as_uint(of_queries[i]));
    UNROLL
    for (int r = 0; r < 2; ++r)
      x[r][i] = y[octet_index(r, i)] * (kSide == Restore::keys ? of_queries[i] : of_keys);
  }
}
