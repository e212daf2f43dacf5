// Reads a mask once, to tell which tiles it hides or leaves alone and which keys are unmasked.
#pragma once
#include "params.cuh"
#include "ptx/convert.cuh"
#include "ptx/sync.cuh"

constexpr int kClassifyThreads = CLASSIFY_THREADS;

// A lane's share of a tile: 16 bytes of keys, in some of the rows.
template <class T>
struct Strip {
  static constexpr int kKeys = 16 / sizeof(T);
  union Row {
    uint4 vector;
    u32 words[4];
    T keys[kKeys];
  };

  u32 seen[4] = {};     // bool: the OR of the rows
  u32 unmasked = 0;     // additive: a bit for each key above kMaskedBias
  bool finite = false;  // additive: some entry is not -inf
  bool neutral = true;  // every entry is True, or zero

  // Returns whether this row has a key far enough above kMaskedBias to drown those below it.
  DEVICE bool add(const Row& row) {
    bool sees_key = false;
    if constexpr (kSame<T, bool>) {
      UNROLL
      for (int i = 0; i < 4; ++i) seen[i] |= row.words[i];
      neutral &= (row.words[0] & row.words[1] & row.words[2] & row.words[3]) == 0x01010101;
    } else {
      UNROLL
      for (int i = 0; i < kKeys; ++i) {
        const float bias = ptx::to_float(row.keys[i]);
        if (!(bias <= kMaskedBias)) unmasked |= 1 << i;
        finite |= bias != -infinity();
        neutral &= bias == 0;
        sees_key |= bias > kMaskedBias / 2;
      }
    }
    return sees_key;
  }

  DEVICE u32 unmasked_keys() const {
    u32 bits = unmasked;
    UNROLL
    for (int i = 0; i < 16; ++i) bits |= u32((seen[i / 4] >> i % 4 * 8 & 0xff) != 0) << i;
    return bits;
  }
};

// A block takes one block of queries, and each of its warps one tile of keys at a time.
extern "C" __global__ void __launch_bounds__(kClassifyThreads, 1)
    classify_mask(const __grid_constant__ Params p) {
  using MaskStrip = Strip<MaskType>;
  constexpr int kLanes = kCtaK / MaskStrip::kKeys, kRowsAtOnce = 32 / kLanes;
  __shared__ int row_sees_key[kCtaQ];
  ptx::allow_next_kernel();

  const int block = blockIdx.x % p.mask_blocks, batch_head = blockIdx.x / p.mask_blocks;
  const int head = batch_head % p.mask_heads, b = batch_head / p.mask_heads, lane = lane_index();
  const Sequence sequence = p.sequence(b);
  const Strides& strides = p.mask_strides;
  const int rows = min(sequence.queries - block * kCtaQ, strides.token ? kCtaQ : 1);
  if (rows <= 0) return;
  const MaskType* mask = p.mask + strides.of(b, head, block * kCtaQ);
  const bool vectors = kMaskContiguous && (u64(mask) | strides.token * sizeof(MaskType)) % 16 == 0;
  const int tiles = ceil_div(sequence.keys, kCtaK);
  Coverage* coverage = p.coverage(b, head, block);
  u32* unmasked = p.unmasked(b, p.kv_head(head));

  if (threadIdx.x < kCtaQ) row_sees_key[threadIdx.x] = threadIdx.x >= rows;
  __syncthreads();

  for (int tile = threadIdx.x / 32; tile < tiles; tile += kClassifyThreads / 32) {
    const int column = lane % kLanes * MaskStrip::kKeys, key = tile * kCtaK + column;
    MaskStrip strip;
    // Rows and keys beyond the edge repeat the last one, which changes no verdict.
    auto scan = [&](auto vector, auto load) {
      constexpr int kInFlight = vector.value ? 8 : 2;
      ROLLED
      for (int first = 0; first < rows; first += kRowsAtOnce * kInFlight) {
        MaskStrip::Row loaded[kInFlight];
        auto row = [&](int i) { return min(first + i * kRowsAtOnce + lane / kLanes, rows - 1); };
        UNROLL
        for (int i = 0; i < kInFlight; ++i) load(loaded[i], mask + row(i) * strides.token);
        UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const u32 seeing = __ballot_sync(kWholeWarp, strip.add(loaded[i]));
          const bool any = seeing >> lane & (kWholeWarp >> (32 - kLanes));
          if (!kSame<MaskType, bool> && lane % kLanes == 0 && any)
            atomicOr(&row_sees_key[row(i)], 1);
        }
      }
    };
    if (vectors && (tile + 1) * kCtaK <= sequence.keys) {
      scan(Flag<true>(), [&](MaskStrip::Row& to, const MaskType* row) {
        to.vector = __ldg(reinterpret_cast<const uint4*>(row + key));
      });
    } else {
      scan(Flag<false>(), [&](MaskStrip::Row& to, const MaskType* row) {
        UNROLL
        for (int i = 0; i < MaskStrip::kKeys; ++i)
          to.keys[i] =
              row[min(key + i, sequence.keys - 1) * (kMaskContiguous ? 1 : strides.channel)];
      });
    }

    const u32 bits = strip.unmasked_keys() & ((1u << max(0, min(sequence.keys - key, 16))) - 1);
    UNROLL
    for (int word = 0; word < kCtaK / 32; ++word) {
      const u32 all = ptx::warp_or(column / 32 == word ? bits << column % 32 : 0);
      u32* const to = unmasked + tile * (kCtaK / 32) + word;
      if (lane == 0 && !p.unmasked_cleared) *to = all;
      else if (lane == 0 && all) atomicOr(to, all);
    }
    const Coverage verdict = __all_sync(kWholeWarp, strip.neutral)  ? Coverage::full
                             : __any_sync(kWholeWarp, bits)         ? Coverage::mixed
                             : __any_sync(kWholeWarp, strip.finite) ? Coverage::negligible
                                                                    : Coverage::empty;
    if (lane == 0) coverage[tile] = verdict;
  }

  // A tile of the lowest float counts only for a row that has nothing better, as in torch.
  if constexpr (!kSame<MaskType, bool>) {
    __syncthreads();
    const bool all_see_a_key = __syncthreads_and(row_sees_key[threadIdx.x % kCtaQ]) && !p.causal;
    for (int tile = threadIdx.x; tile < tiles; tile += kClassifyThreads)
      if (coverage[tile] == Coverage::negligible)
        coverage[tile] = all_see_a_key ? Coverage::empty : Coverage::mixed;
  }
}
