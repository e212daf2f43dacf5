// Applies the sequence's end, the causal diagonal and the caller's mask to a fragment of logits.
#pragma once
#include "ptx/convert.cuh"
#include "fragment.cuh"
#include "qattn/schedule.cuh"

template <class T>
DEVICE float masked_logit(float logit, T entry) {
  if constexpr (kSame<T, bool>) {
    return entry ? logit : -infinity();
  } else {
    // The lowest float times log2(e) would overflow, and it must stay apart from -inf.
    const float bias = ptx::to_float(entry);
    return bias == -infinity() ? bias : ptx::max_nan(bias * kLog2E + logit, -kFloatMax);
  }
}

// `row` is the fragment's first within the block. Hidden logits are replaced, never added to, so
// that nothing a hidden key holds can reach the result.
template <bool kMayAdd>
DEVICE void apply_mask(const Params& p, const Rows& rows, int row, const TilePlace& place,
                       float (&logits)[kScores]) {
  const int key = place.first_key + first_column();
  UNROLL for (int r = 0; r < 2; ++r) {
    const int query = min(rows.first_query + row + row_in_fragment(r), rows.sequence.queries - 1);
    const int visible = (p.causal ? min(rows.sequence.keys, query + 1) : rows.sequence.keys) - key;
    if (kHasMask && (kMayAdd || kSame<MaskType, bool>) && place.reads_mask) {
      const i64 stride = kMaskContiguous ? 1 : p.mask_strides.channel;
      const MaskType* mask = p.mask + p.mask_strides.of(rows.b, rows.head, query) + key * stride;
      UNROLL for (int i = 0; i < kScores; ++i) {
        if (row_of(i) != r) continue;
        MaskType entry = {};
        if (column_of(i) < visible) entry = mask[column_of(i) * stride];
        logits[i] = masked_logit(logits[i], entry);
      }
    }
    if (place.on_edge) {
      UNROLL for (int i = 0; i < kScores; ++i)
        if (row_of(i) == r && column_of(i) >= visible) logits[i] = -infinity();
    }
  }
}
