// What the pre-pass leaves for the attention kernel.
#pragma once
#include "scales.cuh"

// A matrix as the tensor cores want it in shared memory: slabs of at most 128 bytes a row, whose
// 16-byte chunks are XOR-swizzled against bank conflicts. Global memory holds the same image, so
// loading a tile is a plain copy.
template <int kRows, int kRowBytes, int kSlabBytes = kRowBytes>
struct Swizzled {
  static constexpr int kWidth = kSlabBytes < 128 ? kSlabBytes : 128;
  alignas(16) u8 bytes[kRows * kRowBytes];

  static DEVICE constexpr u32 unswizzled(u32 row, u32 byte) {
    return byte / kWidth * (kRows * kWidth) + row * kWidth + byte % kWidth;
  }
  static DEVICE constexpr u32 offset(u32 row, u32 byte) {
    return unswizzled(row, byte) ^ (row * kWidth >> 3 & (kWidth - 16));
  }
  // The swizzle repeats every eight rows, so a multiple of those `further` down costs no
  // arithmetic.
  template <class T>
  DEVICE T& at(u32 row, u32 byte, int further = 0) {
    return *reinterpret_cast<T*>(bytes + offset(row, byte) + further * kWidth);
  }
};

using QTile = Swizzled<kCtaQ, kDim>;
using KTile = Swizzled<kCtaK, kDim>;
// Transposed. Where groups are gathered, each is a slab.
using VTile = Swizzled<kDim, kCtaK * kPvBytes, (kPooled ? kGroupKeys : kCtaK) * kPvBytes>;

struct Tile {
  KTile k;
  VTile v;
};

// Under kPooled, the groups that a block of queries gathers into one tile. They are numbered
// through a KV head's tiles in the workspace.
struct alignas(2 * kGroups) ListedTile {
  u16 groups[kGroups];

  DEVICE int stored_key(u32 key) const {
    return groups[key / kGroupKeys] * kGroupKeys + key % kGroupKeys;
  }
};

struct alignas(16) QueryFactors {
  u16 bits[kDim];  // they balance Q; in the type that it is rotated in
};

struct alignas(16) ValueSpreads {
  float mean[kDim], spread[kDim];
};

// The statistics of one KV head, and of the query heads that share it.
struct alignas(16) Channels {
  float q_excess_log2[kDim], k_excess_log2[kDim];  // the spreads, over their means
  QueryFactors q;
  float k_mean[kDim];
  ValueSpreads v;
  float v_factor[kDim], v_offset[kDim];  // (v - mean) / spread as one multiply-add
};

// What a mask does to a block of queries and a tile of keys.
// Only classify_mask knows `negligible`: all biases are at most kSkippedBias, but not all -inf.
enum class Coverage : u8 { empty, full, mixed, negligible };

// One query's part of a mixed tile: a bit for each key that it attends to.
struct alignas(kCtaK / 8) KeyBits {
  u32 words[kCtaK / 32];
};

// One row's attention over a part of the keys.
struct alignas(16) Partial {
  float mean[kDim];
  float row_max, row_sum, uncentred_sum;
};

// The statistics kernel clears these.
struct Counters {
  static constexpr int kSms = 1024;
  int work_tiles_drawn, runs_drawn;
  u32 sms[kSms / 32];  // a bit for each that runs quantize_kv
};
