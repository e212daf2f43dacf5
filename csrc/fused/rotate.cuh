// Balances and rotates 16 tokens by 32 channels in one product on the tensor cores.
//
// The second operand is a Hadamard matrix whose rows are scaled by the channels' factors. Those are
// powers of two, so it is exact in 16 bits, and the first operand is the input as it was loaded.
#pragma once
#include "ptx/mma.cuh"
#include "rows.cuh"

template <class T>
struct RotatedAs {
  using Type = T;
};
template <>
struct RotatedAs<float32> {
  using Type = bfloat16;
};  // as a sum of three

template <class T>
DEVICE u16 rotation_factor(float power_of_two) {
  return ptx::pack2<typename RotatedAs<T>::Type>(power_of_two, 0);
}

// Lane 4g + t gives channels 8t to 8t + 7 of tokens g and g + 8, and those channels' factors. It
// adds the rotated channels 8j + 2t + e of its token r to x[4j + 2r + e].
template <class T>
DEVICE void rotate(const Octet<T> (&tokens)[2], const u16* factors, float* x, u32 lane) {
  const u32 g = lane / 4, t = lane % 4;
  auto sign = [](u32 channel, u32 column) { return u32(__popc(channel & column)) << 31; };
  const uint4 loaded = *reinterpret_cast<const uint4*>(factors);
  u32 scaled[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
  UNROLL
  for (int w = 0; w < 4; ++w) scaled[w] ^= sign(2 * w, g) >> 16 | sign(2 * w + 1, g);

  Octet<T> rest[2] = {tokens[0], tokens[1]};
  UNROLL
  for (int term = 0; term < (kSame<T, float32> ? 3 : 1); ++term) {
    u32 a[8];
    UNROLL
    for (int i = 0; i < 8; ++i) {
      u32* words = rest[i % 2].words;
      if constexpr (kSame<T, float32>) {
        u32 &low = words[i / 2 * 2], &high = words[i / 2 * 2 + 1];
        a[i] = low >> 16 | high & 0xffff0000;
        low = __float_as_uint(__uint_as_float(low) - ptx::unpack<bfloat16>(a[i], 0));
        high = __float_as_uint(__uint_as_float(high) - ptx::unpack<bfloat16>(a[i], 1));
      } else {
        a[i] = words[i / 2];
      }
    }
    UNROLL
    for (int j = 0; j < 4; ++j) {
      const u32 flip = sign(t, j) >> 16 | sign(t, j);
      u32 b[4], d[4];
      UNROLL
      for (int i = 0; i < 4; ++i) b[i] = scaled[i] ^ flip, d[i] = __float_as_uint(x[4 * j + i]);
      ptx::mma_16_bit<typename RotatedAs<T>::Type>(d, a, b);
      ptx::mma_16_bit<typename RotatedAs<T>::Type>(d, a + 4, b + 2);
      UNROLL
      for (int i = 0; i < 4; ++i) x[4 * j + i] = __uint_as_float(d[i]);
    }
  }
}

// The same rotation of one token whose 32 channels lie in a warp's lanes.
DEVICE float rotate_across_lanes(float x) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2)
    x = __shfl_xor_sync(kWholeWarp, x, bit) + (lane_index() & bit ? -x : x);
  return x;
}
