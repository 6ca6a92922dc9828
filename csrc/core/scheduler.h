// Cuts a problem into work items, and orders them.
//
// A unit is one (item, head, split); a work item is one tile of a unit's rows. Units run one after
// another, so that blocks in flight share their streamed operands in L2. Only a tail is ordered by
// length, so that all blocks finish together.
//
// Where lengths follow from the options, the tail is the last units: first the longer half of each
// one's tiles, then the next quarter, and so on. Within such a band, tiles still share operands.
// Where they follow from data, it is the last heads of all items, in an order made on the GPU.
#pragma once

#include <cuda/std/bit>

#include "core/buffers.h"
#include "core/sequences.h"

namespace fused_mha {

/// The side of the score matrix whose rows a block owns. It streams the other side.
enum class Owner { kQueries, kKeys };

struct Work {
  static constexpr int kRunOut = -1, kSpareSlot = -2;

  int item;  ///< Or one of the above.
  int outer, batch;
  int head;         ///< Of the owned rows.
  int column_head;  ///< Of the streamed rows; add `walk.repeat`.
  int split;
  int first_row;
  int row_offset, column_offset;  ///< Of the item, if it is packed.
  int stored_rows;
  int statistics_row;  ///< Of the item's first query, in backward's statistics and sums.
  int diagonal;        ///< The column that row 0 lines up with.
  Visibility visibility;
  TileWalk walk;
  const int* steps;  ///< With `Lists`, the walk counts through these instead of through columns.
  uint32_t seed[2];  ///< Of dropout.

  CUTLASS_HOST_DEVICE bool exists() const { return item >= 0; }
};

/// For each tile of rows, a count and then that many `Step`s, by rising column.
struct Lists {
  int* data = nullptr;
  int64_t item_stride = 0, head_stride = 0;  ///< 0 where lists are shared.
  int tile_stride = 0;

  CUTLASS_HOST_DEVICE int* at(int item, int head, int tile) const {
    return data + item * item_stride + head * head_stride + int64_t{tile} * tile_stride;
  }
};

/// How one kernel's work is cut and ordered. A slot is one tile of one item, for all heads. The
/// slots of packed items are dealt out in groups of `tiles`, which then take the place of items.
struct Partition {
  int tiles = 1;   ///< Row tiles per unit.
  int groups = 0;  ///< Items, or groups of slots.
  int heads = 0;   ///< Of the owned rows.
  int splits = 1;  ///< Work items that share the walk of one row tile.
  bool last_tile_first = false;
  bool items_first = false;  ///< Units of one head are neighbours, so that they share its bias.

  /// With `order`, the tail has so many of each group's units; and else so many in all.
  int tail_units = 1;
  int* order = nullptr;       ///< Slots, longest first.
  int* slot_items = nullptr;  ///< The item of each packed slot.
  Lists lists;

  int slots() const { return tiles * groups; }
  int work_items() const { return slots() * heads * splits; }
};

class Scheduler {
 public:
  Sequences sequences;

  Scheduler() = default;

  /// Blocks claim work from `counter`, which starts at 0; without one they take equal turns.
  Scheduler(const Params& params, const Partition& partition, int* counter)
      : sequences(params),
        partition_(partition),
        counter_(counter),
        work_items_(partition.work_items()),
        item_units_(sequences.queries.is_packed() ? 0 : static_cast<int>(params.problem.heads)),
        tiles_(partition.tiles),
        tail_units_(partition.tail_units),
        splits_(partition.splits),
        group_(static_cast<int>(params.problem.heads / params.problem.kv_heads)),
        batch_(static_cast<int>(params.problem.batch)) {
    lead_shares_ =
        partition.heads * partition.splits - (partition.order ? partition.tail_units : 0);
    lead_units_ = partition.groups * lead_shares_ - (partition.order ? 0 : partition.tail_units);
    inner_ = std::max(partition.items_first ? partition.groups : lead_shares_, 1);
  }

  CUTLASS_HOST_DEVICE const Partition& partition() const { return partition_; }

  /// How many heads stream past one block of owned rows.
  CUTLASS_HOST_DEVICE int repeats(Owner owner) const {
    return owner == Owner::kKeys ? group_.divisor : 1;
  }

  /// The index of a query head in backward's statistics and in the sums of dQ.
  CUTLASS_HOST_DEVICE int query_unit(int item, int head) const { return item * item_units_ + head; }

  /// Fills in all but the split, the walk and the seed.
  CUTLASS_HOST_DEVICE void describe(Owner owner, int item, int head, int first_row,
                                    Work& work) const {
    const bool owns_keys = owner == Owner::kKeys;
    work.item = cutlass::const_min(item, sequences.queries.items - 1);
    work.outer = batch_.divmod(work.batch, work.item);
    work.head = head;
    work.column_head = owns_keys ? head * group_.divisor : group_.div(head);
    work.first_row = first_row;
    work.steps = nullptr;

    const Extent queries = sequences.queries.extent(item), keys = sequences.keys.extent(item);
    constexpr int kRows = PartialSums::kBlockRows;
    work.statistics_row =
        sequences.queries.is_packed() ? (queries.offset / kRows + item) * kRows : 0;
    work.row_offset = owns_keys ? keys.offset : queries.offset;
    work.column_offset = owns_keys ? queries.offset : keys.offset;
    work.stored_rows = owns_keys ? keys.stored : queries.stored;
    work.diagonal = sequences.diagonal(queries.length, keys.length) * (owns_keys ? -1 : 1);
    const Visibility by_query = sequences.visibility(queries.length, keys.length);
    work.visibility = owns_keys ? by_query.transposed() : by_query;
  }

  /// The whole walk of one slot and head, with tiles of `rows x columns`.
  CUTLASS_HOST_DEVICE void describe_slot(Owner owner, int rows, int columns, int group, int tile,
                                         int head, Work& work) const {
    int item = group;
    if (partition_.slot_items) {
      const int slot = group * tiles_.divisor + tile;
      item = partition_.slot_items[slot];
      tile = slot -
             (owner == Owner::kKeys ? sequences.keys : sequences.queries).first_slot(item, rows);
    }
    describe(owner, item, head, tile * rows, work);
    if (work.first_row >= work.stored_rows) work.item = Work::kSpareSlot;
    if (partition_.lists.data) {
      const int* const list = partition_.lists.at(item, head, tile);
      work.steps = list + 1;
      work.walk = {cutlass::const_max(*list - 1, 0) * columns, 0, *list * repeats(owner)};
    } else {
      work.walk = work.visibility.walk(work.first_row, rows, columns, repeats(owner));
    }
  }

  template <Owner kOwner, int kRows, int kColumns>
  CUTLASS_HOST_DEVICE void find(int index, Work& work) const {
    if (index >= work_items_) {
      work.item = Work::kRunOut;
      return;
    }
    const Place place = place_of(index);
    const int head = splits_.divmod(work.split, place.share);
    describe_slot(kOwner, kRows, kColumns, place.group, place.tile, head, work);
    if (splits_.divisor > 1) {
      work.walk = work.walk.share(work.split, splits_.divisor, kColumns, repeats(kOwner));
    }
  }

#ifdef __CUDACC__
  /// The index of this block's next work item. Its first is `blockIdx.x`.
  CUTLASS_DEVICE int claim_after(int index) const {
    return gridDim.x + (counter_ ? atomicAdd(counter_, 1) : index);
  }

  /// Passes over spare slots.
  template <Owner kOwner, int kRows, int kColumns>
  CUTLASS_DEVICE void find_from(int& index, Work& work) const {
    while (find<kOwner, kRows, kColumns>(index, work), work.item == Work::kSpareSlot) {
      index = claim_after(index);
    }
  }
#endif

 private:
  /// A share is a head and a split.
  struct Place {
    int group, share, tile;
  };

  CUTLASS_HOST_DEVICE Place place_of(int index) const {
    Place place;
    int unit, tile;
    const int tail_index = index - lead_units_ * tiles_.divisor;
    if (tail_index < 0) {
      unit = tiles_.divmod(tile, index);
    } else if (partition_.order) {
      const int slot = partition_.order[tail_units_.divmod(place.share, tail_index)];
      place.share += lead_shares_;
      place.group = tiles_.divmod(place.tile, slot);
      return place;
    } else {
      // Counted from a unit's shortest tile, bands end at the powers of two.
      const int tiles_left = tiles_.divisor - tail_units_.div(tail_index);
      const int band_top = cuda::std::bit_ceil(static_cast<unsigned>(tiles_left));
      const int from_end = cutlass::const_min(band_top, tiles_.divisor);
      const int first_tile = tiles_.divisor - from_end, band_tiles = from_end - band_top / 2;
      const int in_band = tail_index - first_tile * tail_units_.divisor;
      unit = lead_units_ + in_band / band_tiles;
      tile = first_tile + in_band % band_tiles;
    }
    int inner;
    const int outer = inner_.divmod(inner, unit);
    return {partition_.items_first ? inner : outer, partition_.items_first ? outer : inner,
            partition_.last_tile_first ? tiles_.divisor - 1 - tile : tile};
  }

  Partition partition_;
  int* counter_ = nullptr;
  int work_items_ = 0, item_units_ = 0, lead_units_ = 0, lead_shares_ = 0;
  cutlass::FastDivmod tiles_, tail_units_, splits_, group_, batch_, inner_;
};

}  // namespace fused_mha
