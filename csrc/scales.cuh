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

// 16 bits for each key. Of every 32 keys, the eight that a thread holds scores of lie together.
struct alignas(16) PerKey {
  u16 bits[kCtaK];

  DEVICE u16& of_key(u32 key) {
    return bits[key / 32 * 32 + key % 8 / 2 * 8 + key % 32 / 8 * 2 + key % 2];
  }
  // For a thread's score i: the word with its key's bits in half i % 2, and those as a bfloat16.
  DEVICE u32 pair(int i) const {
    const uint4 own = reinterpret_cast<const uint4*>(bits)[i / 16 * 4 + lane_index() % 4];
    const u32 words[4] = {own.x, own.y, own.z, own.w};
    return words[i / 4 % 4];
  }
  DEVICE float operator[](int i) const { return ptx::unpack<bfloat16>(pair(i), i % 2); }

  // A logarithm within +-64, in steps of 1/256. One byte permutation makes it a float that is kLift
  // too high, and so positive.
  static constexpr float kLift = 192;
  static DEVICE u16 from_log2(float x) { return __float2int_rn((x + 64) * 256); }
  static DEVICE float lifted_log2(u32 pair, int half) {
    return __uint_as_float(__byte_perm(pair, 0x43000000, half ? 0x7324 : 0x7104));
  }
};

struct TileScales {
  static constexpr u16 kSign = 0x8000;
  static constexpr u16 kOfZeros = 0x7f00;  // as v_inverse, this leaves a value of zeros out of P
  static constexpr float kLargestLog2 = 56;

  GroupScales group[kGroups];
  // Both NaN for a token that is not finite.
  PerKey k;          // negative for a masked key, under kMaskOfKeys
  PerKey v_inverse;  // negative for an uncentred one
  PerKey v_log2;     // bounded_log2(v_inverse), plus a pooled key's bias

  static DEVICE float bounded_log2(float v_inverse) {
    return fminf(fmaxf(-ptx::log2(fabsf(v_inverse)), -kLargestLog2), kLargestLog2);
  }
  DEVICE float pooled_bias(int i) const {
    return PerKey::lifted_log2(v_log2.pair(i), i % 2) - PerKey::kLift - bounded_log2(v_inverse[i]);
  }
};
