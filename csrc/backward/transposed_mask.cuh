// TileMask for the passes whose rows are keys and whose columns are queries.
#pragma once
#include "qattn/mask.cuh"

struct TransposedMask {
  const Params& p;
  const Rows& queries;
  const int first_row;  // the fragment's, within the tile of keys
  const TilePlace place;
  u32 visible[2] = {};  // a bit for each score of a row

  // A lane reads the fragment's 16 keys for one of every 32 queries, and shuffles transpose those.
  DEVICE TransposedMask(const Params& p, const Rows& queries, int first_row, const TilePlace& place)
      : p(p), queries(queries), first_row(first_row), place(place) {
    u32 keys[kCtaQ / 32];
    UNROLL
    for (int w = 0; w < kCtaQ / 32; ++w) {
      const int own = query(32 * w + lane_index());
      keys[w] = ~0u;
      if (kBoolMask && place.reads_mask)
        keys[w] = p.mask_bits(queries.b, queries.head, queries.first_query / kCtaQ,
                              place.first_key / kCtaK, own)
                      .words[first_row / 32] >>
                  first_row % 32;
      if (p.causal)
        keys[w] &= lowest_bits(queries.first_query + own + 1 - place.first_key - first_row);
    }
    UNROLL
    for (int i = 0; i < kScores; ++i) {
      if (row_of(i)) continue;
      const u32 own =
          __shfl_sync(kWholeWarp, keys[column_of(i) / 32], column_of(i) % 32 + first_column()) >>
          row_in_fragment(0);
      visible[0] |= (own & 1) << bit(i), visible[1] |= (own >> 8 & 1) << bit(i);
    }
    // The shuffles' results would otherwise wait in registers while the biases are added.
    if (!kBoolMask) ptx::pin(visible[0]), ptx::pin(visible[1]), ptx::arithmetic_fence();
  }

  // Queries beyond the end repeat the last one.
  DEVICE int query(int column) const { return min(column, queries.count() - 1); }
  static DEVICE constexpr int bit(int i) { return i / 4 * 2 + i % 2; }

  template <class Logit>
  DEVICE void apply(Logit (&logits)[kScores]) const {
    if constexpr (!kBoolMask && kSame<Logit, float>)
      if (place.adds_bias()) add_biases<MaskType>(logits);
    UNROLL
    for (int i = 0; i < kScores; ++i)
      if (!(visible[row_of(i)] & 1u << bit(i))) mask_out(logits[i]);
  }

  template <class T>
  DEVICE void add_biases(float (&logits)[kScores]) const {
    const Strides& strides = p.mask_strides;
    auto key = [&](int r) {
      return min(place.first_key + first_row + row_in_fragment(r), queries.sequence.keys - 1);
    };
    const T* const mask = reinterpret_cast<const T*>(p.mask) + key(0) * strides.channel +
                          strides.of(queries.b, queries.head, queries.first_query);
    const i64 second_row = (key(1) - key(0)) * (kMaskContiguous ? 1 : strides.channel);
    constexpr int kAtOnce = kDim == 256 ? 8 : 16;  // as registers allow
    UNROLL
    for (int first = 0; first < kScores; first += kAtOnce) {
      const int column = ptx::opaque(first_column());
      UNROLL
      for (int i = first; i < first + kAtOnce; ++i) {
        const T* const own = mask + query(column + column_of(i)) * strides.token;
        add_bias(logits[i], ptx::to_float(own[row_of(i) * second_row]));
      }
      UNROLL
      for (int i = first; i < first + kAtOnce; ++i) ptx::pin(logits[i]);
      ptx::arithmetic_fence();
    }
  }
};
