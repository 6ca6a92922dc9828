// How the decoding kernels are shaped, and how they share out the keys of all items.
//
// The rows of a key head are the pairs of a query and one of its query heads. A unit is one tile of
// an item's rows, and a step is one tile of its keys. The steps of all units, by their actual
// lengths, are cut into equal shares. A team takes one share, with a block for each key head, so
// that its blocks read adjacent memory. A second kernel merges the units that several teams share.
#pragma once

#include "portable/arguments.h"

namespace fused_mha::decode {

inline constexpr int kThreads = 128;
/// A tile of so few rows is one warp's. On tensor cores, the warps then share its keys.
inline constexpr int kNarrowRows = 16;

struct Tiling : fused_mha::Tiling {
  int slots;   ///< For a tile of K or V each.
  int blocks;  ///< That a multiprocessor has registers for.

  constexpr int shared_bytes(int family) const {
    const int element = is_split || family == 50 ? 4 : 2, padding = family == 50 ? 16 : 0;
    const int weights = family == 50 ? rows * (columns * element + padding) : 0;
    return (rows + slots * columns) * (head_size * element + padding) + weights + 512;
  }

  Kernel describe(const char* name, int family, Code code) const {
    code.shared_bytes = shared_bytes(family);
    return {name, family, *this, kThreads, code, false, false, Method::kDecode, blocks};
  }
};

/// A unit that a block began and did not finish, if it has `parts`.
struct alignas(16) Handover {
  int block, item, first_row, parts;
};

struct Decode {
  Mask mask;
  Pages pages;
  cutlass::FastDivmod page_size, group, kv_heads;
  int teams = 0;
  int64_t steps_per_item = 0, share = 0;  ///< Or 0, if only the GPU knows the lengths.

  /// A block may go on with one unit, and begin another. Each row of those has a line: its output
  /// so far, and then its peak and sum.
  float* partials = nullptr;
  int partial_rows = 0, line = 0;
  /// One for each key head and team, or else item, if those are fewer and have one unit each.
  /// None if all shares are whole units.
  Handover* handovers = nullptr;
  int handover_count = 0;
  bool hands_over_by_item = false;
  int rehearsals = 0;  ///< See `merge_kernel`.

  static constexpr int kLineTail = 8;

  CUTLASS_HOST_DEVICE float* partial(int block, bool begins, int row) const {
    return partials + ((int64_t{block} * 2 + begins) * partial_rows + row) * line;
  }
};

/// The work of one item, in tiles of `rows x columns`.
struct ItemWork {
  Work work;  ///< It owns queries.
  Span keys;  ///< That some query sees.
  int units, steps_each;

  ItemWork() = default;

  /// After packed queries comes one more item, which is all padding.
  CUTLASS_HOST_DEVICE static int count(const Scheduler& scheduler) {
    return scheduler.sequences.queries.items + scheduler.sequences.queries.is_packed();
  }

  CUTLASS_HOST_DEVICE ItemWork(const Scheduler& scheduler, int item, int rows, int columns) {
    const Side& queries = scheduler.sequences.queries;
    scheduler.describe(Owner::kQueries, cutlass::const_min(item, queries.items - 1), 0, 0, work);
    if (item == queries.items) {
      work.row_offset += work.stored_rows;
      work.stored_rows = queries.total - work.row_offset;
      work.visibility.rows = 0;
    }
    keys = work.visibility.seen_by_any(0, work.visibility.rows);
    units = cutlass::ceil_div(work.stored_rows * scheduler.repeats(Owner::kKeys), rows);
    // Rows that see nothing take a step too, for their zeros.
    steps_each = keys.end > keys.begin ? cutlass::ceil_div(keys.end - keys.begin, columns) : 1;
  }

  CUTLASS_HOST_DEVICE int64_t steps() const { return int64_t{units} * steps_each; }
};

}  // namespace fused_mha::decode
