// What hides single scores, and the steps in which kernels meet it.
//
// Every explicit mask is a `TileMap`. Before a kernel runs, the map, the segment ids and the cells
// of a bias are boiled down to its `Lists`: the tiles to visit, each with what it needs.
#pragma once

#include "core/scheduler.h"

namespace fused_mha {

inline constexpr int kCell = TileMap::kCellSize;
/// Of one orientation of a bitmap.
inline constexpr int kBitmapWords = kCell * kCell / 32;

CUTLASS_HOST_DEVICE int64_t head_offset(const ScoreStrides& strides, int outer, int batch,
                                        int head) {
  return outer * strides.outer + batch * strides.batch + head * strides.head;
}

CUTLASS_HOST_DEVICE int64_t offset_in_head(const ScoreStrides& strides, Owner owner, int row,
                                           int column) {
  return owner == Owner::kKeys ? row * strides.key + column * strides.query
                               : row * strides.query + column * strides.key;
}

template <class T>
CUTLASS_HOST_DEVICE const T* of_item(const PerItem<T>& values, int item) {
  return values.data + item * values.item_stride;
}

/// A tile's first column, which is a multiple of 16, plus flags.
struct Step {
  enum Flag {
    kMasked = 1,     ///< The map hides some of it.
    kSegmented = 2,  ///< Segment ids may.
    kEdge = 4,       ///< `Visibility` does. Lists leave this to the kernel.
    kBiased = 8,     ///< Its bias is not all zero.
  };
  static constexpr int kHides = kMasked | kSegmented | kEdge;

  int word;

  CUTLASS_HOST_DEVICE int column() const { return word & ~15; }
  CUTLASS_HOST_DEVICE bool is(int flags) const { return word & flags; }
};

/// A `TileMap` as kernels read it: its cells can be counted in an int.
struct CellMap {
  const int* cells = nullptr;
  const uint32_t* bitmaps = nullptr;
  int outer = 0, batch = 0, head = 0, query = 0, key = 0;  ///< Strides.
  int last_query = 0, last_key = 0;

  CellMap() = default;

  CellMap(const TileMap& map, const Problem& problem)
      : cells(map.cells),
        bitmaps(map.bitmaps),
        outer(map.strides.outer),
        batch(map.strides.batch),
        head(map.strides.head),
        query(map.strides.query),
        key(map.strides.key),
        last_query((problem.queries - 1) / kCell),
        last_key((problem.keys - 1) / kCell) {}

  /// Past an end, the last cell stands in.
  CUTLASS_HOST_DEVICE int index(const Work& work, int query_head, int query_cell,
                                int key_cell) const {
    return work.outer * outer + work.batch * batch + query_head * head +
           cutlass::const_min(query_cell, last_query) * query +
           cutlass::const_min(key_cell, last_key) * key;
  }
};

struct Masks {
  CellMap map;
  PerItem<int64_t> q_segment_ids, kv_segment_ids;
  bool has_lists = false;
  int flags = 0;  ///< Of a step that no list describes.

  template <int kColumns>
  CUTLASS_HOST_DEVICE Step step(const Work& work, const TileWalk& walk) const {
    return {has_lists ? work.steps[static_cast<unsigned>(walk.column) / kColumns]
                      : walk.column | flags};
  }
};

}  // namespace fused_mha
