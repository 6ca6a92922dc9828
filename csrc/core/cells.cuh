// How a warp finishes one cell of a `TileMap`.
#pragma once

#include "core/fragment.cuh"
#include "core/masks.h"

namespace fused_mha {

/// From whether `any` and whether `all` of each lane's scores are visible.
CUTLASS_DEVICE int cell_state(bool any, bool all, int if_partial) {
  return !__any_sync(kWholeWarp, any)  ? TileMap::kEmpty
         : __all_sync(kWholeWarp, all) ? TileMap::kFull
                                       : if_partial;
}

/// Bit `j` of a row is key `j`. Past `count` rows, the last one stands in.
CUTLASS_DEVICE void write_bitmap(const uint64_t* rows, int count, uint32_t* bitmap) {
  const auto row_bits = [&](int row) { return rows[min(row, count - 1)]; };
  uint32_t* const words = bitmap + lane_index();
  uint32_t by_query[kCell / kWarpRows] = {}, by_key[kCell / kWarpRows] = {};
  unroll<kCell / 8>([&](int eighth) {
    const int block = eighth / 2, half = eighth % 2 * 16;
    const uint64_t own = row_bits(8 * eighth + lane_row(0)) >> 2 * quad_lane();
    unroll<kCell / 8>(
        [&](int i) { by_query[block] |= (uint32_t(own >> 8 * i) & 3) << (half + 2 * i); });
    unroll<2>([&](int odd) {
      const uint64_t other = row_bits(8 * eighth + 2 * quad_lane() + odd) >> lane_row(0);
      unroll<kCell / 8>([&](int i) {
        by_key[i / 2] |= (uint32_t(other >> 8 * i) & 1) << (i % 2 * 16 + 2 * eighth + odd);
      });
    });
  });
  unroll<kCell / kWarpRows>([&](int block) {
    words[32 * block] = by_query[block];
    words[kBitmapWords + 32 * block] = by_key[block];
  });
}

}  // namespace fused_mha
