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
  u32 first_pooled;  // under kPooled

  DEVICE Run(const Params& p, u32 batch_head, u32 index, u32 runs) {
    b = batch_head / p.kv_heads, kv_head = batch_head % p.kv_heads;
    sequence = p.sequence(b);
    first_tile = p.first_tile(b, kv_head, sequence);
    if (kHidesKeys) unmasked = ptx::opaque(p.unmasked(b, kv_head));
    const u32 tiles = ceil_div(sequence.keys, kCtaK),
              groups = (kPooled ? p.key_tiles : tiles) * kGroups;
    first_pooled = tiles * kCtaK;
    const u32 share = groups / runs, longer = groups % runs;
    begin = (index * share + min(index, longer)) * kGroupKeys;
    end = begin + (share + (index < longer)) * kGroupKeys;
  }

  DEVICE bool is_pooled(u32 key) const { return kPooled && key >= first_pooled; }
  DEVICE i64 pool(const Params& p, u32 key) const { return p.pool(b, kv_head, key - first_pooled); }
  DEVICE bool is_unmasked(u32 key) const {
    return !kHidesKeys || is_pooled(key) || unmasked[key / 32] >> key % 32 & 1;
  }
};

// Reads a thread's channels of K or V, for its kKeys keys of one group after another.
template <class T, int kKeys>
struct Tokens {
  const Params& p;
  const Run& run;
  const T* pooled;
  Row<T> first;
  u64 stride;  // in bytes
  u32 last;
  u32 ahead[kKeys];  // under kPooled, the next group's tokens, so that no load waits for another

  DEVICE Tokens(const Params& p, const Run& run, const T* x, const Strides& strides,
                const T* pooled, int channel)
      : p(p),
        run(run),
        pooled(pooled + channel),
        first(x + strides.of(run.b, run.kv_head, run.sequence.key_start), strides.channel, channel,
              p.head_dim),
        stride(strides.token * sizeof(T)),
        last(run.sequence.keys - 1) {
    first.start = ptx::opaque(first.start);
  }

  // Keys beyond the end repeat the last one. The attention kernel masks them.
  DEVICE Row<T> read(int i, u32 key) {
    Row<T> row = first;
    if (run.is_pooled(key)) {
      row.start = pooled + run.pool(p, key) * p.head_dim, row.stride = 1;
    } else {
      auto token_at = [&](u32 key) { return p.token(run.b, run.kv_head, min(key, last)); };
      const u32 token = kPooled && key >= run.begin + kGroupKeys ? ahead[i] : token_at(key);
      ahead[i] = token_at(key + kGroupKeys);
      const u8* start = reinterpret_cast<const u8*>(first.start) + token * stride;
      row.start = reinterpret_cast<const T*>(ptx::opaque(start));
    }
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
  // A key's size as bits, which order like the magnitudes, with NaN on top.
  DEVICE u32 whole(u32 first_key, int key) {
    u32 size = 0;
    UNROLL
    for (int i = 0; i < kParts; ++i) size = max(size, __float_as_uint(part(first_key, key, i)));
    return size;
  }
  // Where the parts are sums of squares: the largest key's sum. A whole warp calls this.
  DEVICE float largest_sum(u32 first_key) {
    u32 most = 0;
    ROLLED
    for (int key = 0; key < kGroupKeys; key += 32) {
      float sum = 0;
      UNROLL
      for (int i = 0; i < kParts; ++i) sum += part(first_key, key + lane_index(), i);
      most = max(most, __float_as_uint(sum));
    }
    return __uint_as_float(ptx::warp_max(most));
  }
};

struct KeySize {
  u32 bits;    // of its largest magnitude
  bool alone;  // it may share no scale
};

// The scale of one key of a group. The lanes of a warp take the 32 keys that its own lie among.
struct KeyScale {
  bool even;   // the whole group has this scale
  float size;  // that it is made for
  float value;

  template <class SizeOf>
  DEVICE KeyScale(SizeOf size_of, int key, float limit, float floor) {
    u32 most = 0, least = kWholeWarp;
    float mean = 0;
    UNROLL
    for (int word = 0; word < kGroupKeys / 32; ++word) {
      const KeySize each = size_of(32 * word + lane_index());
      most = max(most, each.bits), least = min(least, each.alone ? 0 : each.bits);
      mean += __uint_as_float(each.bits) * (1.f / kGroupKeys);
      if (kGroupKeys == 32 || word == key / 32) size = __uint_as_float(each.bits);
    }
    const float largest = __uint_as_float(ptx::warp_max(most));
    const float smallest = __uint_as_float(ptx::warp_min(least));
    constexpr float kOne = 1 << 20;  // integers have a reduction of one instruction
    const u32 share = __float2uint_rn(mean * ptx::reciprocal(largest) * kOne);
    even = (largest > 0) & (largest < infinity()) &
           (ptx::warp_sum(share) >= u32(kOne / kUnevenOverMean)) &
           (largest <= kUnevenOverMin * smallest);
    if (even) size = largest;
    value = fmaxf(size * (1 / limit), floor);
  }

  // The scale, rounded up so that no value exceeds the limit. NaN for a token that is not finite.
  DEVICE bfloat16 stored() const { return finite_or_nan(__float_as_uint(value) + 0xffff); }
  DEVICE bfloat16 stored_inverse() const {
    return finite_or_nan(__float_as_uint(ptx::flushed_reciprocal(value)));
  }

 private:
  DEVICE bfloat16 finite_or_nan(u32 bits) const {
    return {u16(size < infinity() ? bits >> 16 : 0x7fc0)};
  }
};
