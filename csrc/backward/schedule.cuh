// How a pass is cut into blocks of rows, and which tiles of columns each of them takes in.
#pragma once
#include "backward/params.cuh"
#include "ptx/sync.cuh"
#include "qattn/ring.cuh"
#include "qattn/schedule.cuh"

constexpr int kRowTiles = ROW_TILES;  // a block

// A tile of columns. For dk and dv, those of all query heads that share the KV head follow in turn.
struct Column {
  int head, tile;
  int stored;     // its place in the workspace; negative after the last
  u32 coverages;  // a byte for each of the block's tiles of rows

  DEVICE bool exists() const { return stored >= 0; }
  DEVICE Column plus(int tiles, u32 theirs = 0) const {
    return {head, tile + tiles, stored + tiles, theirs};
  }
};

// Where a tile of rows meets one of columns. It comes with the columns' first operand.
struct TileInfo {
  Column column;
  TilePlace place;
  bool empty;  // for these rows, though not for all of the block
};

template <Pass kPass>
struct RowBlock {
  static constexpr bool kOfQueries = kPass == Pass::dq;
  // For each tile of columns: the operands of the scores, of dP if that is needed, and of the sum.
  static constexpr int kOperands = kPass == Pass::dv ? 2 : 3;

  int b, first_head, end_head, kv_head;
  Sequence sequence;
  int first_tile, tiles;  // of rows: this block's first, and all that the sequence has
  int begin, end;         // tiles of columns

  static DEVICE u32 blocks_a_head(const Params& p) {
    return ceil_div(kOfQueries ? p.query_blocks : p.key_tiles, kRowTiles);
  }
  static DEVICE int count(const Params& p) {
    return p.batch * (kOfQueries ? p.heads : p.kv_heads) * blocks_a_head(p);
  }

  RowBlock() = default;
  // Heads go one after the other, to stay in the L2 cache, and a causal mask's long blocks first.
  DEVICE RowBlock(const Params& p, u32 index) {
    const u32 blocks = blocks_a_head(p);
    const u32 heads = kOfQueries ? p.heads : p.kv_heads, head = index / blocks % heads;
    b = index / blocks / heads, sequence = p.sequence(b);
    const int query_tiles = ceil_div(sequence.queries, kCtaQ);
    const int key_tiles = ceil_div(sequence.keys, kCtaK);
    if constexpr (kOfQueries) {
      first_head = head, end_head = head + 1, kv_head = p.kv_head(head);
      first_tile = (blocks - 1 - index % blocks) * kRowTiles, tiles = query_tiles;
      begin = 0, end = p.causal ? min(key_tiles, first_tile + kRowTiles) : key_tiles;
    } else {
      first_head = head * p.heads_per_kv_head, end_head = first_head + p.heads_per_kv_head;
      kv_head = head, first_tile = index % blocks * kRowTiles, tiles = key_tiles;
      begin = p.causal ? first_tile : 0, end = query_tiles;
    }
  }
  // The host clears the gradients of packed sequences, which may have no keys.
  DEVICE bool exists() const { return first_tile < tiles && sequence.keys; }

  // A tile beyond the end repeats the last one.
  DEVICE Side rows(const BackwardParams& p, int row_tile) const {
    const int stored = first_stored(p, kOfQueries, first_head) + min(row_tile, tiles - 1);
    return kOfQueries ? p.queries(stored, kPass) : p.keys(stored);
  }
  static DEVICE Side columns(const BackwardParams& p, Column column) {
    return kOfQueries ? p.keys(column.stored) : p.queries(column.stored, kPass);
  }
  static DEVICE const KTile& operand(const Side& columns, int which) {
    if (which + 1 < kOperands) return which ? columns.dp.k : columns.scores.k;
    return reinterpret_cast<const KTile&>(kPass == Pass::dv ? columns.dp.v : columns.scores.v);
  }

  // Where a tile of columns meets the block's tile of rows `own`.
  DEVICE TileInfo info(const Params& p, int own, Column column) const {
    const int row_tile = first_tile + own;
    const auto covered = Coverage(column.coverages >> 8 * own);
    TilePlace place = {};
    place.first_key = (kOfQueries ? column.tile : row_tile) * kCtaK;
    place.reads_mask = kReadsMask && covered == Coverage::mixed;
    // The terms mask the ends of the sequence. They count as an edge only where the mask is read.
    place.on_edge = (p.causal && row_tile == column.tile) ||
                    (place.reads_mask && place.first_key + kCtaK > sequence.keys);
    return {column, place, covered == Coverage::empty};
  }

  // A whole warp calls these. They skip the tiles that are empty for all rows.
  DEVICE Column first(const BackwardParams& p) const { return seek(p, first_of(p, first_head)); }
  DEVICE Column next(const BackwardParams& p, Column column) const {
    return seek(p, column.plus(1));
  }

 private:
  DEVICE int first_stored(const BackwardParams& p, bool of_queries, int head) const {
    return of_queries ? p.first_query_tile(b, head, sequence)
                      : p.qk.first_tile(b, kv_head, sequence);
  }
  DEVICE Column first_of(const BackwardParams& p, int head) const {
    return Column{head, 0, first_stored(p, !kOfQueries, head)}.plus(begin);
  }

  DEVICE Coverage coverage(const Params& p, int row_tile, Column column) const {
    const int query = kOfQueries ? row_tile : column.tile,
              key = kOfQueries ? column.tile : row_tile;
    if (kRowTiles > 1 && (row_tile >= tiles || (p.causal && key > query))) return Coverage::empty;
    return kHasMask ? p.coverage(b, column.head, query)[key] : Coverage::full;
  }

  DEVICE Column seek(const BackwardParams& p, Column column) const {
    static_assert(int(Coverage::empty) == 0, "so that no bit is set for a tile that is skipped");
    ROLLED
    for (;; column = first_of(p, column.head + 1)) {
      ROLLED
      for (; column.tile < end; column = column.plus(32)) {
        Column own = column.plus(kHasMask ? lane_index() : 0);
        UNROLL
        for (int i = 0; i < kRowTiles; ++i)
          if (own.tile < end) own.coverages |= u32(coverage(p.qk, first_tile + i, own)) << 8 * i;
        if (!kHasMask) return own;
        if (const int lane = __ffs(__ballot_sync(kWholeWarp, own.coverages)) - 1; lane >= 0)
          return column.plus(lane, __shfl_sync(kWholeWarp, own.coverages, lane));
      }
      if (kOfQueries || column.head + 1 == end_head) return {column.head, column.tile, -1};
    }
  }
};
