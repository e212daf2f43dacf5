// Applies the sequence's end, the causal diagonal and the caller's mask to a fragment of logits.
#pragma once
#include "fragment.cuh"
#include "ptx/convert.cuh"
#include "qattn/schedule.cuh"

DEVICE void mask_out(float& logit) { logit = -infinity(); }
DEVICE void mask_out(u32& score) { score = __float_as_uint(-infinity()); }

DEVICE void add_bias(float& logit, float bias) {
  // The lowest float times log2(e) would overflow, and it must stay apart from -inf.
  logit = bias == -infinity() ? bias : ptx::max_nan(bias * kLog2E + logit, -kFloatMax);
}

// One tile's mask, for a thread's scores. It can be made while those are being multiplied.
struct TileMask {
  const Params& p;
  const Rows& rows;
  const int first_row;  // the fragment's, within the block
  const TilePlace place;
  static constexpr int kRows = kPooled ? 1 : 2;  // that can differ
  u32 visible[kRows] = {};                       // a bit for each score of a row

  DEVICE TileMask(const Params& p, const Rows& rows, int first_row, const TilePlace& place)
      : p(p), rows(rows), first_row(first_row), place(place) {
    if (!place.masked()) return;
    UNROLL
    for (int r = 0; r < kRows; ++r) {
      KeyBits bits;
      UNROLL
      for (u32& word : bits.words) word = ~0u;
      if (kBoolMask && place.reads_mask)
        bits = rows.mask_bits[u32(place.first_key) / kCtaK * p.mask_rows +
                              (kPooled || p.mask_rows == 1 ? 0 : row(r))];
      const int keys = rows.sequence.keys, query = rows.first_query + row(r);
      const int end =
          !place.on_edge ? kCtaK : (p.causal ? min(keys, query + 1) : keys) - place.first_key;
      UNROLL
      for (int w = 0; w < kCtaK / 32; ++w) {
        const u32 word = bits.words[w] & lowest_bits(end - 32 * w);
        visible[r] |= (word >> first_column() & 0x03030303) << 2 * w;
      }
    }
  }

  // Rows beyond the end repeat the last one.
  DEVICE int row(int r) const { return min(first_row + row_in_fragment(r), rows.count() - 1); }
  DEVICE bool is_visible(int i) const {
    return visible[row_of(i) % kRows] & 1u << (column_of(i) % 32 + column_of(i) / 32 * 2);
  }

  // For a tile that adds no bias, `logits` may be raw scores. Masked ones are replaced, never added
  // to, so that nothing a masked key holds gets through.
  template <class Logit>
  DEVICE void apply(Logit (&logits)[kScores]) const {
    if (!place.masked()) return;
    if constexpr (!kBoolMask && kSame<Logit, float>) {
      if (place.adds_bias()) add_biases<MaskType>(logits);
      if (!place.on_edge) return;
    }
    UNROLL
    for (int i = 0; i < kScores; ++i)
      if (!is_visible(i)) mask_out(logits[i]);
  }

  template <class T>
  DEVICE void add_biases(float (&logits)[kScores]) const {
    const i64 stride = kMaskContiguous ? 1 : p.mask_strides.channel;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const T* mask = reinterpret_cast<const T*>(p.mask) +
                      p.mask_strides.of(rows.b, rows.head, rows.first_query + row(r)) +
                      (place.first_key + first_column()) * stride;
      // Few biases at a time, for want of registers. The first span the row, so the rest hit L1.
      UNROLL
      for (int first = 0; first < 8; ++first) {
        if (row_of(first) != r) continue;
        UNROLL
        for (int i = first; i < kScores; i += 8) {
          T entry = {};
          if (is_visible(i)) entry = mask[column_of(i) * stride];
          add_bias(logits[i], ptx::to_float(entry));
        }
        UNROLL
        for (int i = first; i < kScores; i += 8) ptx::pin(logits[i]);
        ptx::schedule_fence();
      }
    }
  }
};
