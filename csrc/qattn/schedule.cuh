// How the work is cut into work tiles.
//
// A block of queries of one head is one work tile. Those from `unsplit_work_tiles` on, which would
// leave most of the GPU idle in the last wave, are cut into `splits` KV splits by their keys.
//
// Heads go one after the other, so that their tiles stay in the L2 cache. In each, later queries go
// first, since under a causal mask they take longest. The last `interleaved_heads` take turns block
// by block, so that the call ends on short work tiles.
#pragma once
#include "params.cuh"

// What the softmax must know about a tile besides its scores.
struct TilePlace {
  int first_key;
  bool on_edge;  // some of its keys lie beyond the last one, or the causal diagonal
  bool reads_mask;
  bool one_group;  // the keys end in its first group

  DEVICE bool masked() const { return on_edge || reads_mask; }
  DEVICE bool adds_bias() const { return !kSame<MaskType, bool> && reads_mask; }
};

struct WorkTile {
  int split;  // negative for a whole work tile
  Rows rows;

  WorkTile() = default;
  DEVICE WorkTile(const Params& p, int index)
      : split(index - p.unsplit_work_tiles),
        rows(p, split < 0 ? index : p.unsplit_work_tiles + u32(split) / p.kv_splits) {}
};

// The tiles of keys that a work tile attends to.
struct TileRange {
  int begin, end;
  int inner;   // tiles before this one are on no edge
  int stored;  // where tile 0 lies in the workspace
  const Coverage* coverage;

  TileRange() = default;
  DEVICE TileRange(const Params& p, const WorkTile& work) {
    const Rows& rows = work.rows;
    const int keys = rows.sequence.keys;
    begin = 0;
    end = ceil_div(p.causal ? min(keys, rows.first_query + kCtaQ) : keys, kCtaK);
    inner = (p.causal ? min(keys, rows.first_query + 1) : keys) / kCtaK;
    if (work.split >= 0) {
      const u32 part = u32(work.split) % p.kv_splits,
                share = u32(end + p.kv_splits - 1) / p.kv_splits;
      begin = part * share, end = min(end, int(begin + share));
    }
    stored = p.first_tile(rows.b, rows.kv_head, rows.sequence);
    if (kHasMask) coverage = p.coverage(rows.b, rows.head, rows.first_query / kCtaQ);
  }

  // The first tile from this one on that the mask does not hide; at least `end` if there is none.
  DEVICE int skip_empty(int tile) const {
    while (kHasMask && tile < end && coverage[tile] == Coverage::empty) ++tile;
    return tile;
  }
  DEVICE TilePlace place(int tile, const Rows& rows) const {
    return {tile * kCtaK, tile >= inner, kReadsMask && coverage[tile] == Coverage::mixed,
            tile * kCtaK + kGroupKeys >= rows.sequence.keys};
  }
};
