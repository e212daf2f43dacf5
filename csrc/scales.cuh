// The scales of one tile of K and V, as the pre-pass writes and the softmax reads them.
#pragma once
#include "fragment.cuh"
#include "ptx/convert.cuh"

// What a group of keys shares, unless its flags send the softmax down another path.
struct alignas(16) GroupScales {
  static constexpr u32 kByKey = 1, kByValue = 2, kUncentred = 4;
  float k, v_log2, v_inverse;
  u16 k_flags, v_flags;

  DEVICE GroupScales load() const {  // in one piece
    const uint4 words = *reinterpret_cast<const uint4*>(this);
    return reinterpret_cast<const GroupScales&>(words);
  }
  DEVICE u32 flags() const { return reinterpret_cast<const u32&>(k_flags); }
};

// A number for each key, ordered so that a thread loads four of its scores' at once. Eight would
// need so many aligned registers that the softmax spills.
template <class T>
struct alignas(16) ByKey {
  struct alignas(4 * sizeof(T)) Four {
    T values[4];
  } fours[kCtaK / 4];

  DEVICE T& of_key(u32 key) {
    return fours[key / 16 * 4 + key % 8 / 2].values[key % 16 / 8 * 2 + key % 2];
  }
  DEVICE T of_key(u32 key) const { return const_cast<ByKey*>(this)->of_key(key); }
  DEVICE const Four& around(int i) const { return fours[i / 8 * 4 + lane_index() % 4]; }
};

// A 16-bit number for each key.
struct PerKey : ByKey<u16> {
  // For a thread's score i: the word with its key's bits in half i % 2, and those as a bfloat16.
  DEVICE u32 pair(int i) const {
    const uint2 words = reinterpret_cast<const uint2&>(around(i));
    return i / 4 % 2 ? words.y : words.x;
  }
  DEVICE float operator[](int i) const { return ptx::unpack<bfloat16>(pair(i), i % 2); }
  DEVICE float get(u32 key) const { return ptx::to_float(bfloat16{of_key(key)}); }
  DEVICE void set(u32 key, bfloat16 x) { of_key(key) = x.bits; }

  // A key's number may be a logarithm within +-64 instead, in steps of 1/256. One byte permutation
  // makes it a float that is kLift too high, and so positive.
  static constexpr float kLift = 192;
  DEVICE void set_log2(u32 key, float x) { of_key(key) = __float2int_rn((x + 64) * 256); }
  DEVICE float lifted_log2(int i) const {
    return __uint_as_float(__byte_perm(pair(i), 0x43000000, i % 2 ? 0x7324 : 0x7104));
  }
};

// PerKey with floats, which saves unpacking them.
struct WidePerKey : ByKey<float> {
  DEVICE float operator[](int i) const { return Four(around(i)).values[i / 4 % 2 * 2 + i % 2]; }
  DEVICE void set(u32 key, bfloat16 x) { of_key(key) = ptx::to_float(x); }
  DEVICE void set_log2(u32 key, float x) { of_key(key) = x + PerKey::kLift; }
  DEVICE float lifted_log2(int i) const { return (*this)[i]; }
};

#if WIDE_SCALES
using PerValue = WidePerKey;
#else
using PerValue = PerKey;
#endif

struct TileScales {
  static constexpr u16 kSign = 0x8000;
  static constexpr u16 kOfZeros = 0x7f00;  // as v_inverse, this leaves a value of zeros out of P
  static constexpr float kLargestLog2 = 56;

  GroupScales group[kGroups];
#if LINEAR_SOFTMAX
  alignas(16) float k_norm[4];  // the largest in each group
#endif
  // k and v_inverse are NaN for a token that is not finite.
  PerKey k;            // negative for a masked key, under kMaskOfKeys
  PerValue v_inverse;  // negative for an uncentred one
  PerValue v_log2;     // bounded_log2(v_inverse), plus a pooled key's bias

  static DEVICE float bounded_log2(float v_inverse) {
    return fminf(fmaxf(-ptx::log2(fabsf(v_inverse)), -kLargestLog2), kLargestLog2);
  }
  DEVICE float pooled_bias(int i) const {
    return v_log2.lifted_log2(i) - PerKey::kLift - bounded_log2(v_inverse[i]);
  }
};
