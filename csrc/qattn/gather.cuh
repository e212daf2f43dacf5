// Under kPooled, a tile in shared memory is put together from groups that lie apart.
#pragma once
#include "params.cuh"

template <int kBytes>
struct alignas(16) Piece {
  u8 bytes[kBytes];

  // The piece of an image at this offset.
  template <class Image>
  static DEVICE Piece& of(Image& image, u32 offset) {
    return *reinterpret_cast<Piece*>(image.bytes + offset);
  }
};

// Brings a KV head's group to a place in a tile. `first_tile` is the head's first in the workspace.
// Both `copy_k` and `copy_rest` take a destination and a source.
template <class CopyK, class CopyRest>
DEVICE void gather_group(const Params& p, int first_tile, u32 group, Tile& to, TileScales& scales,
                         u32 place, CopyK copy_k, CopyRest copy_rest) {
  using Keys = Piece<kGroupKeys * KTile::kWidth>;
  using Values = Piece<kGroupKeys * kDim * kPvBytes>;
  const u32 stored = first_tile + group / kGroups, slot = group % kGroups;
  Tile& from = p.tile(stored);
  UNROLL
  for (int byte = 0; byte < kDim; byte += KTile::kWidth)
    copy_k(Keys::of(to.k, KTile::unswizzled(place * kGroupKeys, byte)),
           Keys::of(from.k, KTile::unswizzled(slot * kGroupKeys, byte)));
  copy_rest(Values::of(to.v, place * sizeof(Values)), Values::of(from.v, slot * sizeof(Values)));
  copy_rest(scales.groups[place], p.scales(stored).groups[slot]);
}
