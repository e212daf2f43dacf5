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
// adds the rotated channels 8t + 2j + e of its token r to x[4j + 2r + e].
template <class T>
DEVICE void rotate(const Octet<T> (&tokens)[2], const u16* factors, float* x, u32 lane) {
  // The matrix's sign has a part that depends on the lane, and one that is known here.
  const u32 g = lane / 4, t = lane % 4;
  auto sign = [](u32 channel, u32 column) { return u32(__popc(channel & column)) << 31; };
  const u32 own_signs = sign(2 * t, g) >> 16 | sign(2 * t + 1, g);
  const uint4 loaded = *reinterpret_cast<const uint4*>(factors);
  const u32 scaled[4] = {loaded.x, loaded.y, loaded.z, loaded.w};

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
        a[i] = ptx::copy(words[i / 2]);
      }
    }
    const ptx::Operand16<typename RotatedAs<T>::Type> halves[2] = {{a}, {a + 4}};
    UNROLL
    for (int j = 0; j < 4; ++j) {
      u32 b[4];
      UNROLL
      for (int w = 0; w < 4; ++w)
        b[w] = scaled[w] ^ own_signs ^ (0b0110 >> (w & j) & 1 ? 0x80008000 : 0);
      halves[0].multiply(x + 4 * j, b);
      halves[1].multiply(x + 4 * j, b + 2);
    }
  }
}

// Rotates one token whose 32 channels lie in a warp's lanes.
DEVICE float rotate_across_lanes(float x) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2)
    x = __shfl_xor_sync(kWholeWarp, x, bit) + (lane_index() & bit ? -x : x);
  return x;
}
