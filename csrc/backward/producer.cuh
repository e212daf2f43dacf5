// A pass's operands in Hopper's shared memory, and the warp that brings them.
#pragma once
#include "backward/schedule.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

using HalfTile = Swizzled<kTileTokens / 2, kDim>;  // a warpgroup's rows

// In the kernel for dk and dv, a block of the cluster has this half of the rows.
DEVICE u32 own_half() { return blockIdx.x % 2; }

// The rows stay, and the columns' operands pass through a ring of slots.
template <Pass kPass>
struct Stream {
  using Block = RowBlock<kPass>;
  static constexpr bool kInCluster = kPass != Pass::dq;
  static constexpr int kFirst = kPass == Pass::dk;  // it is handed P, and so skips the scores
  static constexpr int kOperands = Block::kOperands - kFirst;
  static constexpr int kHalves = kInCluster ? 1 : 2, kSlots = kInCluster ? kStages / 2 : kStages;
  static_assert(kSlots <= kOperands + 1, "a tile's terms would be overwritten while in use");

  ptx::MBarrier rows_full, full[kSlots], empty[kSlots];
  Block block;       // here because the main loop has no registers for it
  TileInfo info[2];  // these alternate from tile to tile, and come with its first operand
  TileTerms terms[2], row_terms;
  alignas(1024) HalfTile rows[kOperands - 1][kHalves];  // the swizzle repeats every 1024 bytes
  KTile slots[kSlots];

  // One thread calls this. A slot is read by two warpgroups, of one block or of two.
  DEVICE void init(const Params& p) {
    block = {p, kInCluster ? blockIdx.x / 2 : blockIdx.x};
    rows_full.init(1);
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) full[slot].init(1), empty[slot].init(8);
  }

  // Each warp that has read a slot calls this.
  DEVICE void release(u32 slot) {
    __syncwarp();
    if (!ptx::elect_one()) return;
    if (kInCluster) ptx::arrive_in_both(empty[slot]);
    else empty[slot].arrive();
  }

  // A whole warp runs this.
  DEVICE void produce(const BackwardParams& p) {
    if (ptx::elect_one()) send_rows(block.rows(p, block.first_tile));
    Ring<kSlots> ring;
    u32 buffer = 0;
    ROLLED
    for (Column column = block.first(p); column.exists(); column = block.next(p, column)) {
      UNROLL
      for (int i = 0; i < kOperands; ++i, ring.advance()) {
        ptx::MBarrier& done = full[ring.stage];
        empty[ring.stage].wait(ring.parity ^ 1);
        if (!ptx::elect_one()) continue;
        const Side columns = block.columns(p, column);
        const KTile& operand = Block::operand(columns, kFirst + i);
        if (i == 0) info[buffer] = block.info(p.qk, 0, column);
        done.arrive_expecting(sizeof(KTile) + (i == 0) * sizeof(TileTerms));
        if (i == 0) ptx::bulk_copy(terms[buffer], columns.terms, done);
        if (kInCluster) ptx::multicast(slots[ring.stage], operand, done, own_half());
        else ptx::bulk_copy(slots[ring.stage], operand, done);
      }
      buffer ^= 1;
    }
    // A block must not end while the other one can still release a slot.
    UNROLL
    for (int i = 0; i < kSlots; ++i, ring.advance()) {
      empty[ring.stage].wait(ring.parity ^ 1);
      if (i == 0 && ptx::elect_one()) info[buffer].column.stored = -1, full[ring.stage].arrive();
    }
  }

 private:
  DEVICE void send_rows(const Side& side) {
    using Slab = Swizzled<kTileTokens / 2, KTile::kWidth>;
    rows_full.arrive_expecting(sizeof(rows) + sizeof(TileTerms));
    ptx::bulk_copy(row_terms, side.terms, rows_full);
    UNROLL
    for (int i = 0; i < kOperands - 1; ++i) {
      const Slab* from = reinterpret_cast<const Slab*>(&Block::operand(side, kFirst + i));
      UNROLL
      for (int half = 0; half < kHalves; ++half) UNROLL
      for (int slab = 0; slab < kDim / KTile::kWidth; ++slab)
        ptx::bulk_copy(reinterpret_cast<Slab*>(&rows[i][half])[slab],
                       from[2 * slab + (kInCluster ? own_half() : half)], rows_full);
    }
  }
};
