// The group of keys that one block of the pre-pass quantizes, and the scales that it gets.
#pragma once
#include "params.cuh"
#include "ptx/math.cuh"

constexpr int kGroupThreads = kGroupKeys * kDim / 32;  // 32 values a thread

struct Group {
  int b, kv_head, first_key;
  Sequence sequence;

  DEVICE Group(const Params& p, u32 index) {
    const u32 groups = p.key_tiles * kGroups, plane = index / groups;
    b = plane / p.kv_heads, kv_head = plane % p.kv_heads, first_key = index % groups * kGroupKeys;
    sequence = p.sequence(b);
  }

  // Keys beyond the end repeat the last one. The attention kernel masks them.
  DEVICE int token(int key) const {
    return sequence.key_start + min(first_key + key, sequence.keys - 1);
  }
  DEVICE int tile(const Params& p) const {
    return p.first_tile(b, kv_head, sequence) + first_key / kCtaK;
  }
  DEVICE int place_in_tile() const { return first_key % kCtaK; }
  DEVICE bool is_live(const Params& p, int key) const {
    return p.live(b, kv_head)[(first_key + key) / 32] >> key % 32 & 1;
  }
  DEVICE bool all_live(const Params& p) const {
    u32 live = kWholeWarp;
    UNROLL
    for (int word = 0; kHasMask && word < kGroupKeys / 32; ++word)
      live &= p.live(b, kv_head)[first_key / 32 + word];
    return live == kWholeWarp;
  }
};

// Reads each key's largest magnitude, given in kParts parts, and decides on the scales.
template <int kParts>
struct GroupScaler {
  using Sizes = float[kParts][kGroupKeys];
  const Sizes& sizes;
  float limit, floor, largest;
  bool even;

  DEVICE GroupScaler(const Sizes& sizes, bool all_live, float limit, float floor)
      : sizes(sizes), limit(limit), floor(floor) {
    u32 most = 0, least = kWholeWarp;  // magnitudes order like their bits
    float mean = 0;
    UNROLL
    for (int first = 0; first < kGroupKeys; first += 32) {
      const float size = size_of(first + lane_index());
      most = max(most, __float_as_uint(size)), least = min(least, __float_as_uint(size));
      mean += size * (1.f / kGroupKeys);
    }
    largest = __uint_as_float(__reduce_max_sync(kWholeWarp, most));
    const float smallest = __uint_as_float(__reduce_min_sync(kWholeWarp, least));
    mean = across_lanes<Sum>(mean);
    even = all_live && largest > 0 && largest < infinity() && largest <= kUnevenOverMean * mean &&
           largest <= kUnevenOverMin * smallest;
  }

  DEVICE float size_of(int key) const {
    float size = sizes[0][key];
    UNROLL
    for (int part = 1; part < kParts; ++part) size = ptx::max_nan(size, sizes[part][key]);
    return size;
  }

  // Rounded up to a bfloat16, as it is stored. NaN for a token that is not finite.
  DEVICE bfloat16 scale(int key, bool zero_stays = false) const {
    const float size = even ? largest : size_of(key);
    if (size == 0 && zero_stays) return {0};
    const u32 bits = __float_as_uint(fmaxf(size * (1 / limit), floor));
    return {u16(size < infinity() ? (bits + 0xffff) >> 16 : 0x7fc0)};
  }
};
