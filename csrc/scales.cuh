// The scales of one tile of K and V, as the pre-pass writes and the softmax reads them.
#pragma once
#include "fragment.cuh"
#include "ptx/convert.cuh"

// What a group of keys shares, unless its flags send the softmax down another path.
struct alignas(16) GroupScales {
  static constexpr u32 kByKey = 1, kByValue = 2, kUncentred = 4;
  float k, v_log2, v_inverse;
  u32 packed;  // as Parts, which two blocks of the pre-pass write. Readers take it as one word.
  struct Parts {
    u8 k_flags, v_flags;
    bfloat16 k_norm;  // the largest, rounded up; for the linear softmax
  };

  DEVICE Parts& parts() { return reinterpret_cast<Parts&>(packed); }
  DEVICE GroupScales load() const {  // in one piece
    const uint4 words = *reinterpret_cast<const uint4*>(this);
    return reinterpret_cast<const GroupScales&>(words);
  }
  DEVICE u32 flags() const { return packed & 0xffff; }
  DEVICE float largest_norm() const { return __uint_as_float(packed); }  // the flags add under 1%
};

// A number for each of kKeys keys, ordered so that a thread loads four of its scores' at once.
// Eight would need so many aligned registers that the softmax spills.
template <class T, int kKeys>
struct alignas(16) ByKey {
  struct alignas(4 * sizeof(T)) Four {
    T values[4];
  } fours[kKeys / 4];

  DEVICE T& of_key(u32 key) {
    return fours[key / 16 * 4 + key % 8 / 2].values[key % 16 / 8 * 2 + key % 2];
  }
  DEVICE T of_key(u32 key) const { return const_cast<ByKey*>(this)->of_key(key); }
  DEVICE const Four& around(int i) const { return fours[i / 8 * 4 + lane_index() % 4]; }
};

constexpr float kLog2Lift = 192;  // makes the logarithms below positive

// A 16-bit number for each key.
template <int kKeys>
struct PerKey : ByKey<u16, kKeys> {
  // For a thread's score i: the word with its key's bits in half i % 2, and those as a bfloat16.
  DEVICE u32 pair(int i) const {
    const uint2 words = reinterpret_cast<const uint2&>(this->around(i));
    return i / 4 % 2 ? words.y : words.x;
  }
  DEVICE float operator[](int i) const { return ptx::unpack<bfloat16>(pair(i), i % 2); }
  DEVICE float get(u32 key) const { return ptx::to_float(bfloat16{this->of_key(key)}); }
  DEVICE void set(u32 key, bfloat16 x) { this->of_key(key) = x.bits; }

  // A key's number may be a logarithm within +-64 instead, in steps of 1/256. One byte permutation
  // makes it a float that is kLog2Lift too high.
  DEVICE void set_log2(u32 key, float x) { this->of_key(key) = __float2int_rn((x + 64) * 256); }
  DEVICE float lifted_log2(int i) const {
    return __uint_as_float(__byte_perm(pair(i), 0x43000000, i % 2 ? 0x7324 : 0x7104));
  }
};

// PerKey with floats, which saves unpacking them.
struct WidePerKey : ByKey<float, kGroupKeys> {
  DEVICE float operator[](int i) const { return Four(around(i)).values[i / 4 % 2 * 2 + i % 2]; }
  DEVICE void set(u32 key, bfloat16 x) { of_key(key) = ptx::to_float(x); }
  DEVICE void set_log2(u32 key, float x) { of_key(key) = x + kLog2Lift; }
  DEVICE float lifted_log2(int i) const { return (*this)[i]; }
};

#if WIDE_SCALES
using PerValue = WidePerKey;
#else
using PerValue = PerKey<kGroupKeys>;
#endif

constexpr int kGroupScores = kScores / kGroups;

struct TileScales {
  static constexpr u16 kSign = 0x8000;
  static constexpr u16 kOfZeros = 0x7f00;  // as v_inverse, this leaves a value of zeros out of P
  static constexpr float kLargestLog2 = 56;

  // A group's scales lie together, so that one copy gathers them. k and v_inverse are NaN for a
  // token that is not finite.
  struct Group {
    GroupScales shared;
    PerKey<kGroupKeys> k;  // negative for a masked key, under kMaskOfKeys
    PerValue v_inverse;    // negative for an uncentred one
    PerValue v_log2;       // bounded_log2(v_inverse), plus a pooled key's bias
  } groups[kGroups];

  DEVICE GroupScales shared(int group) const { return groups[group].shared.load(); }
  DEVICE float k_of_key(u32 key) const { return groups[key / kGroupKeys].k.get(key % kGroupKeys); }

  // Of the key of a thread's score i.
  DEVICE float k(int i) const { return groups[i / kGroupScores].k[i % kGroupScores]; }
  DEVICE float v_inverse(int i) const {
    return groups[i / kGroupScores].v_inverse[i % kGroupScores];
  }
  DEVICE float lifted_v_log2(int i) const {
    return groups[i / kGroupScores].v_log2.lifted_log2(i % kGroupScores);
  }
  DEVICE float pooled_bias(int i) const {
    return lifted_v_log2(i) - kLog2Lift - bounded_log2(v_inverse(i));
  }

  static DEVICE float bounded_log2(float v_inverse) {
    return fminf(fmaxf(-ptx::log2(fabsf(v_inverse)), -kLargestLog2), kLargestLog2);
  }
};
