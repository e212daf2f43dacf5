// Applies the sequence's end, the causal diagonal and the caller's mask to a fragment of logits.
#pragma once
#include "fragment.cuh"
#include "ptx/convert.cuh"
#include "qattn/schedule.cuh"

DEVICE void mask_out(float& logit) { logit = -infinity(); }
DEVICE void mask_out(u32& score) { score = __float_as_uint(-infinity()); }

template <class Logit, class T>
DEVICE void apply_entry(Logit& logit, T entry) {
  if constexpr (kSame<T, bool>) {
    if (!entry) mask_out(logit);
  } else {
    // The lowest float times log2(e) would overflow, and it must stay apart from -inf.
    const float bias = ptx::to_float(entry);
    logit = bias == -infinity() ? bias : ptx::max_nan(bias * kLog2E + logit, -kFloatMax);
  }
}

// `row` is the fragment's first within the block. For a tile that adds no bias, `logits` may be raw
// scores. Masked ones are replaced, never added to, so that nothing a masked key holds gets
// through.
template <class Logit>
DEVICE void apply_mask(const Params& p, const Rows& rows, int row, const TilePlace& place,
                       Logit (&logits)[kScores]) {
  constexpr bool kAdditive = !kSame<MaskType, bool>;
  const int key = place.first_key + first_column();
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int query = min(rows.first_query + row + row_in_fragment(r), rows.sequence.queries - 1);
    const int visible = (p.causal ? min(rows.sequence.keys, query + 1) : rows.sequence.keys) - key;
    if (kReadsMask && (!kAdditive || kSame<Logit, float>) && place.reads_mask) {
      const i64 stride = kMaskContiguous ? 1 : p.mask_strides.channel;
      const MaskType* mask = p.mask + p.mask_strides.of(rows.b, rows.head, query) + key * stride;
      // Few biases at a time, for want of registers. The first span the row, so the rest hit L1.
      UNROLL
      for (int first = 0; first < 8; ++first) {
        if (row_of(first) != r) continue;
        UNROLL
        for (int i = first; i < kScores; i += 8) {
          MaskType entry = {};
          if (column_of(i) < visible) entry = mask[column_of(i) * stride];
          apply_entry(logits[i], entry);
        }
        if constexpr (kAdditive && kSame<Logit, float>) {
          UNROLL
          for (int i = first; i < kScores; i += 8) ptx::pin(logits[i]);
          ptx::schedule_fence();
        }
      }
    }
    if (place.on_edge) {
      UNROLL
      for (int i = 0; i < kScores; ++i)
        if (row_of(i) == r && column_of(i) >= visible) mask_out(logits[i]);
    }
  }
}
