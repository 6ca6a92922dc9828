// How the gather kernels are shaped, and how they share out the entries of a pattern.
#pragma once

#include "portable/arguments.h"

namespace fused_mha::sparse {

inline constexpr int kThreads = 128;

struct Tiling : fused_mha::Tiling {
  int blocks;  ///< That a multiprocessor is to hold.

  Kernel describe(const char* name, int family, Code code) const {
    return {name, family, *this, kThreads, code, false, false, Method::kGather, blocks};
  }
};

/// Lanes in a group of `1 << lane_bits` take one row of one head, 8 channels each in every 256.
constexpr int lane_bits_for(int channels) {
  int bits = 0;
  while (bits < 5 && 8 << bits < channels) ++bits;
  return bits;
}

/// What a lane has summed: four numbers, and its channels of one or two results.
constexpr int floats_per_lane(const fused_mha::Tiling& tiling) {
  return 4 + tiling.head_size / 32 * (tiling.pass == Pass::kDkDv ? 2 : 1);
}

/// Deals `tasks` of every item and head out to groups of lanes.
///
/// A slab is as many heads as one warp takes. They read adjacent memory, and usually have rows of
/// one length. Slabs run one after another, so that what they gather stays in L2.
struct Grid {
  int tasks = 0, blocks = 0;
  int head_bits = 0;
  cutlass::FastDivmod blocks_per_slab, slabs_per_item;

  Grid() = default;

  Grid(int items, int heads, int tasks, int lane_bits) : tasks(tasks) {
    while (lane_bits + head_bits < 5 && heads % (2 << head_bits) == 0) ++head_bits;
    const int per_slab = cutlass::ceil_div(tasks, kThreads >> (lane_bits + head_bits));
    blocks = items * (heads >> head_bits) * per_slab;
    blocks_per_slab = std::max(per_slab, 1);
    slabs_per_item = heads >> head_bits;
  }

  struct Task {
    int item, head, index;  ///< It exists if `index < tasks`.
  };

  CUTLASS_HOST_DEVICE Task task(int block, int group, int lane_bits) const {
    int slab, in_slab;
    const int item = slabs_per_item.divmod(slab, blocks_per_slab.divmod(in_slab, block));
    return {item, slab << head_bits | (group & ((1 << head_bits) - 1)),
            (in_slab * (kThreads >> lane_bits) + group) >> head_bits};
  }
};

/// One launch. That for `pieces` comes first, and leaves `partials` for that for rows.
struct Gather {
  EntryLists lists;
  Mask mask;
  BiasGradient grad_bias;
  int lane_bits = 0;
  Grid grid;
  bool is_for_pieces = false;

  int pieces = 0;  ///< For each item and query head.
  int least_piece_bits = 0;
  float* partials = nullptr;
  /// `[item, query, head]` of the LSE, its residual and minus delta, for the pass that owns keys.
  /// `RowStatistics` would cost it two more sectors for every entry and head.
  float4* by_query = nullptr;
};

/// Cuts the entries of one pattern into pieces of equal length, so that hub rows hold nothing up.
/// A row keeps its entries up to the first cut that lies a whole piece past its start.
class Cuts {
 public:
  struct Range {
    int64_t begin = 0;
    int count = 0;
  };

  /// There are `rows + 1` offsets. They are clamped, so that bad ones touch no foreign memory.
  CUTLASS_HOST_DEVICE Cuts(const Gather& gather, const int64_t* offsets, int rows)
      : offsets_(offsets), entries_(gather.lists.entries), rows_(rows), pieces_(gather.pieces) {
    first_ = offset(0);
    bits_ = pieces_ ? gather.least_piece_bits : kNeverCut;
    const int64_t total = offset(rows) - first_;
    while (pieces_ && int64_t{pieces_} << bits_ < total) ++bits_;
  }

  /// `left` are the pieces that take the rest of the row.
  CUTLASS_HOST_DEVICE Range of_row(int row, Span& left) const {
    const int64_t begin = offset(row), end = offset(row + 1);
    left = {clamp_to_int(cuts_before(begin) + 1, 0, pieces_),
            clamp_to_int(cuts_before(end), 0, pieces_)};
    return between(begin, left.begin < left.end ? start(left.begin) : end);
  }

  /// Empty if the `row` in which the piece starts keeps those entries.
  CUTLASS_HOST_DEVICE Range of_piece(int piece, int& row) const {
    row = 0;
    for (int last = rows_ - 1; row < last;) {
      const int middle = (row + last + 1) / 2;
      if (offset(middle) <= start(piece)) {
        row = middle;
      } else {
        last = middle - 1;
      }
    }
    if (piece <= cuts_before(offset(row))) return {};
    return between(start(piece), cutlass::const_min(start(piece + 1), offset(row + 1)));
  }

 private:
  static constexpr int kNeverCut = 60;

  CUTLASS_HOST_DEVICE int64_t offset(int row) const {
    const int64_t value = offsets_[row];
    return value < 0 ? 0 : value < entries_ ? value : entries_;
  }
  CUTLASS_HOST_DEVICE int64_t start(int piece) const { return first_ + (int64_t{piece} << bits_); }
  CUTLASS_HOST_DEVICE int64_t cuts_before(int64_t entry) const {
    return ((entry - first_ - 1) >> bits_) + 1;
  }
  CUTLASS_HOST_DEVICE static Range between(int64_t begin, int64_t end) {
    return {begin, clamp_to_int(end - begin, 0, kMaxLength)};
  }

  const int64_t* offsets_;
  int64_t entries_, first_;
  int rows_, pieces_, bits_;
};

}  // namespace fused_mha::sparse
