// Deals the 16-row blocks of all heads out to the threads of a small kernel.
#pragma once

#include "core/sequences.h"
#include "core/store.cuh"

namespace fused_mha {

struct RowBlocks {
  static constexpr int kThreads = 256;

  struct Block {
    int item, unit;
    int first_row;  ///< Within the item.
    int slot_row;   ///< Within the unit.
    Extent extent;
    Corner corner;
  };

  int count;
  cutlass::FastDivmod batch, heads, per_head;
  Side side;

  RowBlocks() = default;

  RowBlocks(const Side& side, int units, int batch, int heads, int per_head)
      : count(units * per_head), batch(batch), heads(heads), per_head(per_head), side(side) {}

  /// Those of a table laid out as `RowStatistics` are.
  static RowBlocks padded(const Problem& problem, const Side& side, int heads, int padded_rows) {
    return {side, heads * (side.is_packed() ? 1 : side.items), static_cast<int>(problem.batch),
            heads, padded_rows / kWarpRows};
  }

  /// A block of rows is dealt to so many `lanes`.
  int grid(int lanes = 32) const { return cutlass::ceil_div(count, kThreads / lanes); }

  /// Negative past the end. It runs backwards: the attention kernel before this one left its last
  /// items in L2, and the one after wants its first items there.
  CUTLASS_DEVICE int index(int lanes = 32) const {
    return count - 1 - (blockIdx.x * (kThreads / lanes) + threadIdx.x / lanes);
  }

  /// Heads vary fastest, as they do in most tensors.
  CUTLASS_DEVICE Block at(int index) const {
    int head, slot;
    int item = per_head.divmod(slot, heads.divmod(head, index));
    if (side.is_packed()) {
      item = side.item_of_slot(slot, kWarpRows);
      slot -= side.first_slot(item, kWarpRows);
    }
    return of(item, head, slot);
  }

  /// Block `index` of one item and head.
  CUTLASS_DEVICE Block of(int item, int head, int index) const {
    const int stored_item = side.is_packed() ? 0 : item;
    Block block{item, stored_item * heads.divisor + head, index * kWarpRows, index * kWarpRows,
                side.extent(item)};
    if (side.is_packed()) block.slot_row += side.first_slot(item, kWarpRows) * kWarpRows;
    Corner& corner = block.corner;
    corner.outer = batch.divmod(corner.batch, stored_item);
    corner.head = head;
    corner.row = block.extent.offset + block.first_row;
    corner.end_row = block.extent.offset + block.extent.stored;
    return block;
  }
};

}  // namespace fused_mha
