// Reads the masks once. It tells which tiles are empty, full or mixed and which keys are unmasked,
// and leaves a bool mask as bits.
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

  u32 unmasked = 0;     // a bit for each key that is True, or above kMaskedBias, in some row
  bool counts = false;  // some entry is True, or above kSkippedBias
  bool finite = false;  // some bias is not -inf
  bool neutral = true;  // every entry is True, or zero

  // Returns a bit for each key that is True, or so far above kSkippedBias as to drown those below.
  DEVICE u32 add(const Row& row) {
    u32 seen = 0;
    if constexpr (kSame<T, bool>) {
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 nonzero = ((row.words[i] & 0x7f7f7f7f) + 0x7f7f7f7f | row.words[i]) & 0x80808080;
        seen |= nonzero * 0x00204081 >> 28 << 4 * i;  // gathers the four top bits
      }
      unmasked |= seen, counts = unmasked, neutral &= seen == 0xffff;
    } else {
      UNROLL
      for (int i = 0; i < kKeys; ++i) {
        const float bias = ptx::to_float(row.keys[i]);
        if (!(bias <= kMaskedBias)) unmasked |= 1 << i;
        if (bias > kSkippedBias / 2) seen |= 1 << i;
        counts |= !(bias <= kSkippedBias), finite |= bias != -infinity(), neutral &= bias == 0;
      }
    }
    return seen;
  }
};

// One block of queries, of one head of the masks.
struct Classifier {
  const Params& p;
  const int b, head, block;
  const Sequence sequence = p.sequence(b);
  const int tiles = ceil_div(sequence.keys, kCtaK);
  Coverage* const coverage = p.coverage(b, head, block);
  u32* const unmasked = p.unmasked(b, p.kv_head(head));

  DEVICE bool block_mask_keeps(u32 tile) const {
    const Strides& strides = p.block_strides;
    return !kHasBlockMask || p.block_mask[strides.of(b, head, u32(block) / p.blocks_per_mask_row) +
                                          tile / p.tiles_per_mask_column * strides.channel];
  }

  // With a block mask alone. A thread takes a tile.
  DEVICE void classify_by_blocks() const {
    for (int tile = threadIdx.x; tile < tiles; tile += kClassifyThreads) {
      const bool kept = block_mask_keeps(tile);
      coverage[tile] = kept ? Coverage::full : Coverage::empty;
      for (int key = tile * kCtaK; kept && key < (tile + 1) * kCtaK; key += 32)
        unmasked[key / 32] = lowest_bits(sequence.keys - key);  // as every writer of it does
    }
  }

  // A warp takes a tile.
  DEVICE void classify_by_entries() const {
    __shared__ int row_sees_key[kCtaQ];
    const int rows = min(sequence.queries - block * kCtaQ, p.mask_rows);
    if (threadIdx.x < kCtaQ) row_sees_key[threadIdx.x] = threadIdx.x >= rows;
    __syncthreads();
    for (int tile = threadIdx.x / 32; tile < tiles; tile += kClassifyThreads / 32) {
      const Coverage verdict =
          block_mask_keeps(tile) ? scan(tile, rows, row_sees_key) : Coverage::empty;
      if (lane_index() == 0) coverage[tile] = verdict;
    }

    // A tile of the lowest float counts only for a row that has nothing better, as in torch.
    if constexpr (!kBoolMask) {
      __syncthreads();
      const bool skip = __syncthreads_and(row_sees_key[threadIdx.x % kCtaQ]) && !p.causal;
      for (int tile = threadIdx.x; tile < tiles; tile += kClassifyThreads)
        if (coverage[tile] == Coverage::negligible)
          coverage[tile] = skip ? Coverage::empty : Coverage::mixed;
    }
  }

  DEVICE Coverage scan(int tile, int rows, int* row_sees_key) const {
    using MaskStrip = Strip<MaskType>;
    constexpr int kLanes = kCtaK / MaskStrip::kKeys, kRowsAtOnce = 32 / kLanes;
    const Strides& strides = p.mask_strides;
    const MaskType* mask = p.mask + strides.of(b, head, block * kCtaQ);
    const int lane = lane_index(), column = lane % kLanes * MaskStrip::kKeys;
    const int key = tile * kCtaK + column;
    KeyBits* const bits = &p.mask_bits(b, head, block, tile, 0);
    MaskStrip strip;

    // Rows and keys beyond the edge repeat the last one, which changes no verdict.
    auto read = [&](auto vector, auto load) {
      constexpr int kInFlight = vector.value ? 8 : 2;
      ROLLED
      for (int first = 0; first < rows; first += kRowsAtOnce * kInFlight) {
        MaskStrip::Row loaded[kInFlight];
        auto row = [&](int i) { return min(first + i * kRowsAtOnce + lane / kLanes, rows - 1); };
        UNROLL
        for (int i = 0; i < kInFlight; ++i) load(loaded[i], mask + row(i) * strides.token);
        UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const u32 seen = strip.add(loaded[i]);
          if constexpr (!kBoolMask) {
            const bool any = __ballot_sync(kWholeWarp, seen) >> lane & lowest_bits(kLanes);
            if (lane % kLanes == 0 && any) atomicOr(&row_sees_key[row(i)], 1);
          } else if (!kMaskOfKeys) {
            reinterpret_cast<u16*>(bits + row(i))[lane % kLanes] = seen;
          }
        }
      }
    };
    const bool aligned = (u64(mask) | strides.token * sizeof(MaskType)) % 16 == 0;
    if (kMaskContiguous && aligned && (tile + 1) * kCtaK <= sequence.keys) {
      read(Flag<true>(), [&](MaskStrip::Row& to, const MaskType* row) {
        to.vector = __ldg(reinterpret_cast<const uint4*>(row + key));
      });
    } else {
      read(Flag<false>(), [&](MaskStrip::Row& to, const MaskType* row) {
        UNROLL
        for (int i = 0; i < MaskStrip::kKeys; ++i)
          to.keys[i] =
              row[min(key + i, sequence.keys - 1) * (kMaskContiguous ? 1 : strides.channel)];
      });
    }

    const u32 own = (strip.unmasked & lowest_bits(sequence.keys - key)) << column % 32;
    UNROLL
    for (int word = 0; word < kCtaK / 32; ++word) {
      const u32 all = ptx::warp_or(column / 32 == word ? own : 0);
      u32* const to = unmasked + tile * (kCtaK / 32) + word;
      if (lane == 0 && !p.unmasked_cleared) *to = all;
      else if (lane == 0 && all) atomicOr(to, all);
    }
    if (__all_sync(kWholeWarp, strip.neutral)) return Coverage::full;
    if (__any_sync(kWholeWarp, strip.counts)) return kMaskOfKeys ? Coverage::full : Coverage::mixed;
    return __any_sync(kWholeWarp, strip.finite) ? Coverage::negligible : Coverage::empty;
  }
};

extern "C" __global__ void __launch_bounds__(kClassifyThreads, 1)
    classify_mask(const __grid_constant__ Params p) {
  ptx::allow_next_kernel();
  const int block = blockIdx.x % p.mask_blocks, batch_head = blockIdx.x / p.mask_blocks;
  const Classifier classifier = {p, batch_head / p.mask_heads, batch_head % p.mask_heads, block};
  if (block * kCtaQ >= classifier.sequence.queries) return;
  if (kHasAttnMask) classifier.classify_by_entries();
  else classifier.classify_by_blocks();
}
