// How the work is cut into work tiles.
//
// A block of queries of one head is one work tile. Those from `unsplit_work_tiles` on, which would
// leave most of the GPU idle in the last wave, are each cut into `kv_splits` KV splits.
//
// Heads go one after the other, so that their keys stay in the L2 cache. In each, the longest work
// tiles go first: a causal mask's later queries, or a sparse call's dense ones. The last
// `interleaved_heads` alternate block by block, so that the call ends on short work tiles.
#pragma once
#include "params.cuh"

// What the softmax must know about a tile besides its scores.
struct TilePlace {
  int first_key;
  bool on_edge;  // some of its keys lie beyond the last one, or the causal diagonal
  bool reads_mask;
  bool one_group;  // the keys end in its first group

  DEVICE bool masked() const { return on_edge || reads_mask; }
  DEVICE bool adds_bias() const { return !kBoolMask && reads_mask; }
};

struct WorkTile {
  int split;  // among all KV splits; negative for a whole work tile
  Rows rows;

  WorkTile() = default;
  DEVICE WorkTile(const Params& p, int index)
      : split(index - p.unsplit_work_tiles),
        rows(p, split < 0 ? index : p.unsplit_work_tiles + u32(split) / p.kv_splits) {}
};

// The tiles of keys that a work tile attends to. Under kPooled they count along its list, which
// starts with the pooled keys.
struct TileRange {
  int begin, end;
  int inner;   // tiles before this one are on no edge; under kPooled, of pooled keys
  int stored;  // where tile 0 lies in the workspace
  const Coverage* coverage;
  const ListedTile* list;

  TileRange() = default;
  DEVICE TileRange(const Params& p, const WorkTile& work) {
    const Rows& rows = work.rows;
    const int keys = rows.sequence.keys;
    begin = 0;
    end = ceil_div(p.causal ? min(keys, rows.first_query + kCtaQ) : keys, kCtaK);
    inner = (p.causal ? min(keys, rows.first_query + 1) : keys) / kCtaK;
    if (kPooled) {
      const int2 listed = p.list_ranges[rows.index(p)];
      begin = listed.x, end = listed.y, inner = p.pooled_tiles, list = rows.list(p);
    }
    if (work.split >= 0) {
      const u32 part = u32(work.split) % p.kv_splits,
                share = u32(end - begin + p.kv_splits - 1) / p.kv_splits;
      begin += part * share, end = min(end, int(begin + share));
    }
    stored = p.first_tile(rows.b, rows.kv_head, rows.sequence);
    if (kHasMask) coverage = p.coverage(rows.b, rows.head, rows.first_query / kCtaQ);
  }

  // The first tile from this one on that is not empty; at least `end` if there is none. The whole
  // warp calls it.
  DEVICE int skip_empty(int tile) const {
    for (; kHasMask && tile < end; tile += 32) {
      const int own = tile + ptx::opaque(threadIdx.x) % 32;
      const u32 found = __ballot_sync(kWholeWarp, own < end && coverage[own] != Coverage::empty);
      if (found) return tile + __ffs(found) - 1;
    }
    return tile;
  }
  DEVICE TilePlace place(int tile, const Rows& rows) const {
    const int first_key = tile * kCtaK, keys = rows.sequence.keys;
    if (kPooled) return {first_key, false, tile < inner, false};
    return {first_key, tile >= inner, kReadsMask && coverage[tile] == Coverage::mixed,
            first_key + kGroupKeys >= keys};
  }
};
