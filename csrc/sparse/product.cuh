// Products in float16 on the tensor cores. Their operands are scaled to fit it.
#pragma once
#include "ptx/mma.cuh"
#include "sparse/params.cuh"

using Halves = uint4;  // eight of them

DEVICE Halves load_halves(const float16* from) { return *reinterpret_cast<const Halves*>(from); }
DEVICE void store_halves(float16* to, Halves x) { *reinterpret_cast<Halves*>(to) = x; }

// Values beyond float16's range are clamped; NaN stays.
template <class ValueAt>
DEVICE Halves to_halves(ValueAt x) {
  return make_uint4(ptx::pack2<float16>(x(0), x(1)), ptx::pack2<float16>(x(2), x(3)),
                    ptx::pack2<float16>(x(4), x(5)), ptx::pack2<float16>(x(6), x(7)));
}

constexpr int kRowPadding = 32;  // halves, which keep a product's loads on separate banks

// A warp's product of 32 rows with kEights times 8 columns. A lane holds four neighbouring rows by
// two of every eight columns.
template <int kEights>
struct Product {
  float sums[kEights][8] = {};

  static DEVICE int row(int r) { return lane_index() / 4 * 4 + r; }
  static DEVICE int column(int eight, int c) { return 8 * eight + lane_index() % 4 * 2 + c; }
  static DEVICE int depth() { return lane_index() % 4 * 8; }  // of what the lane gives to `add`
  DEVICE float at(int r, int eight, int c) const { return sums[eight][2 * r + c]; }

  // Goes 32 deeper. The lane gives its rows from depth() on, and `column_at` the address of any
  // column's 32 halves. Both operands are permuted alike, which a sum does not notice.
  template <class ColumnAt>
  DEVICE void add(const Halves (&rows)[4], ColumnAt column_at) {
    UNROLL
    for (int eight = 0; eight < kEights; ++eight) {
      const Halves column = load_halves(column_at(8 * eight + lane_index() / 4) + depth());
      const u32 b[4] = {column.x, column.y, column.z, column.w};
      UNROLL
      for (int r = 0; r < 4; r += 2) {
        const Halves &upper = rows[r], &lower = rows[r + 1];
        const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
        ptx::mma_16_bit<float16>(sums[eight] + 2 * r, a, b);
        ptx::mma_16_bit<float16>(sums[eight] + 2 * r, a + 4, b + 2);
      }
    }
  }
};
