// The groups of keys that one block of the pre-pass quantizes, and the scales that they get.
#pragma once
#include "params.cuh"
#include "ptx/convert.cuh"
#include "rows.cuh"

constexpr int kGroupThreads = QUANTIZE_THREADS;
static_assert(32 * kGroupThreads == kGroupKeys * kDim, "a thread takes 32 values of a group");

// Neighbouring groups of one KV head: run `index` of `runs` equal ones.
struct Run {
  int b, kv_head, first_tile;
  u32 begin, end;  // in keys, as far as the sequence has tiles
  Sequence sequence;
  const u32* unmasked;

  DEVICE Run(const Params& p, u32 batch_head, u32 index, u32 runs) {
    b = batch_head / p.kv_heads, kv_head = batch_head % p.kv_heads;
    sequence = p.sequence(b);
    first_tile = p.first_tile(b, kv_head, sequence);
    if (kHasMask) unmasked = ptx::opaque(p.unmasked(b, kv_head));
    const u32 groups = ceil_div(sequence.keys, kCtaK) * kGroups;
    const u32 share = groups / runs, longer = groups % runs;
    begin = (index * share + min(index, longer)) * kGroupKeys;
    end = begin + (share + (index < longer)) * kGroupKeys;
  }

  DEVICE bool is_unmasked(u32 key) const { return !kHasMask || unmasked[key / 32] >> key % 32 & 1; }
};

// Reads a thread's channels of K or V.
template <class T>
struct Tokens {
  Row<T> first;
  u64 stride;  // in bytes
  u32 last;

  DEVICE Tokens(const T* x, const Strides& strides, const Run& run, int channel, int head_dim)
      : first(x + strides.of(run.b, run.kv_head, run.sequence.key_start), strides.channel, channel,
              head_dim),
        stride(strides.token * sizeof(T)),
        last(run.sequence.keys - 1) {
    first.start = ptx::opaque(first.start);
  }

  // Keys beyond the end repeat the last one. The attention kernel masks them.
  DEVICE Row<T> operator[](u32 key) const {
    Row<T> row = first;
    const u8* token = reinterpret_cast<const u8*>(first.start) + min(key, last) * stride;
    row.start = reinterpret_cast<const T*>(ptx::opaque(token));
    return row;
  }
};

// Each key's largest magnitude, in kParts parts. Two groups fit, so that one barrier a group does.
template <int kParts>
struct alignas(16) Sizes {
  static constexpr int kAtOnce = kParts < 4 ? kParts : 4;  // side by side, for one load
  float parts[2][kParts / kAtOnce][kGroupKeys][kAtOnce];

  DEVICE float& part(u32 first_key, int key, int part) {
    return parts[first_key / kGroupKeys % 2][part / kAtOnce][key][part % kAtOnce];
  }
  // As bits, which order like the magnitudes, with NaN on top.
  DEVICE u32 whole(u32 first_key, int key) {
    u32 size = 0;
    UNROLL
    for (int i = 0; i < kParts; ++i) size = max(size, __float_as_uint(part(first_key, key, i)));
    return size;
  }
};

// The scale of one key of a group. The lanes of a warp take the 32 keys that its own lie among.
struct KeyScale {
  bool even;       // the whole group has this scale
  bfloat16 value;  // rounded up; NaN for a token that is not finite
  float inverse;

  template <int kParts>
  DEVICE KeyScale(const Run& run, Sizes<kParts>& sizes, u32 first_key, int key, float limit,
                  float floor, bool zero_stays) {
    u32 most = 0, least = kWholeWarp;
    float mean = 0;
    UNROLL
    for (int word = 0; word < kGroupKeys / 32; ++word) {
      const int i = 32 * word + lane_index();
      const u32 size = sizes.whole(first_key, i);
      most = max(most, size), least = min(least, run.is_unmasked(first_key + i) ? size : 0);
      mean += __uint_as_float(size) * (1.f / kGroupKeys);
    }
    const float largest = __uint_as_float(ptx::warp_max(most));
    const float smallest = __uint_as_float(ptx::warp_min(least));
    constexpr float kOne = 1 << 20;  // integers have a reduction of one instruction
    const u32 share = __float2uint_rn(mean * ptx::reciprocal(largest) * kOne);
    even = (largest > 0) & (largest < infinity()) &
           (ptx::warp_sum(share) >= u32(kOne / kUnevenOverMean)) &
           (largest <= kUnevenOverMin * smallest);

    const float size = even ? largest : __uint_as_float(sizes.whole(first_key, key));
    const u32 exact = __float_as_uint(fmaxf(size * (1 / limit), floor));
    value = {u16(zero_stays && size == 0 ? 0
                 : size < infinity()     ? (exact + 0xffff) >> 16
                                         : 0x7fc0)};
    inverse = ptx::reciprocal(ptx::to_float(value));
  }

  DEVICE float inverse_of(int key) const { return __shfl_sync(kWholeWarp, inverse, key); }
};
