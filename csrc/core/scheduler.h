// Cuts a problem into work items, and orders them.
//
// A unit is one (item, head, split); a work item is one tile of a unit's rows. Units run one after
// another, so that blocks in flight share their streamed operands in L2. Only the last
// `tail_units` are interleaved, so that all blocks finish together: first the longer half of each
// one's tiles, then the next quarter, and so on. Within such a band, tiles still share operands.
#pragma once

#include <cuda/std/bit>

#include "core/sequences.h"

namespace fused_mha {

/// The side of the score matrix whose rows a block owns. It streams the other side.
enum class Owner { kQueries, kKeys };

struct Work {
  int item;  ///< Negative once the work has run out.
  int outer, batch;
  int head;         ///< Of the owned rows.
  int column_head;  ///< Of the streamed rows; add `walk.repeat`.
  int split;
  int first_row;
  Visibility visibility;
  TileWalk walk;

  CUTLASS_HOST_DEVICE bool exists() const { return item >= 0; }
};

/// How one kernel's work is cut and ordered.
struct Partition {
  int tiles = 1;       ///< Row tiles per unit.
  int splits = 1;      ///< Work items that share the walk of one row tile.
  int units = 0;       ///< Items x owned heads x splits.
  int tail_units = 1;  ///< In `[1, units]`.
  bool last_tile_first = false;

  int work_items() const { return tiles * units; }
};

class Scheduler {
 public:
  Sequences sequences;

  Scheduler() = default;

  /// Blocks claim work from `counter`, which starts at 0; without one they take equal turns.
  Scheduler(const Problem& problem, const Sequences& sequences, Owner owner,
            const Partition& partition, int* counter)
      : sequences(sequences),
        counter_(counter),
        work_items_(partition.work_items()),
        lead_units_(partition.units - partition.tail_units),
        last_tile_first_(partition.last_tile_first),
        tiles_(partition.tiles),
        tail_units_(partition.tail_units),
        splits_(partition.splits),
        heads_(static_cast<int>(owner == Owner::kKeys ? problem.kv_heads : problem.heads)),
        group_(static_cast<int>(problem.heads / problem.kv_heads)),
        batch_(static_cast<int>(problem.batch)) {}

  CUTLASS_HOST_DEVICE int heads() const { return heads_.divisor; }
  CUTLASS_HOST_DEVICE int splits() const { return splits_.divisor; }

  /// How many heads stream past one block of owned rows.
  template <Owner kOwner>
  CUTLASS_HOST_DEVICE int repeats() const {
    return kOwner == Owner::kKeys ? group_.divisor : 1;
  }

  /// The index of a query head in backward's statistics and in the sums of dQ.
  template <Owner kOwner>
  CUTLASS_HOST_DEVICE int query_unit(int item, int head) const {
    return item * heads() * repeats<kOwner>() + head;
  }

  template <Owner kOwner, int kRows, int kColumns>
  CUTLASS_HOST_DEVICE Work work(int index) const {
    Work work{};
    work.item = -1;
    if (index >= work_items_) return work;

    int unit, tile;
    const int tail_index = index - lead_units_ * tiles_.divisor;
    if (tail_index < 0) {
      unit = tiles_.divmod(tile, index);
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
    work.first_row = (last_tile_first_ ? tiles_.divisor - 1 - tile : tile) * kRows;
    work.item = heads_.divmod(work.head, splits_.divmod(work.split, unit));
    work.outer = batch_.divmod(work.batch, work.item);

    work.visibility = sequences.visibility(work.item);
    if constexpr (kOwner == Owner::kKeys) {
      work.visibility = work.visibility.transposed();
      work.column_head = work.head * group_.divisor;
    } else {
      work.column_head = group_.div(work.head);
    }
    work.walk = work.visibility.walk(work.first_row, kRows, kColumns, repeats<kOwner>());
    if (splits() > 1)
      work.walk = work.walk.share(work.split, splits(), kColumns, repeats<kOwner>());
    return work;
  }

#ifdef __CUDACC__
  /// The index of this block's next work item. Its first is `blockIdx.x`.
  CUTLASS_DEVICE int claim_after(int index) const {
    return gridDim.x + (counter_ ? atomicAdd(counter_, 1) : index);
  }
#endif

 private:
  int* counter_ = nullptr;
  int work_items_ = 0, lead_units_ = 0;
  bool last_tile_first_ = false;
  cutlass::FastDivmod tiles_, tail_units_, splits_, heads_, group_, batch_;
};

}  // namespace fused_mha
