// The rows of each item, and the visibility that follows from them and from the options.
#pragma once

#include <algorithm>

#include "core/visibility.h"
#include "fused_mha/attention.h"

namespace fused_mha {

CUTLASS_HOST_DEVICE int64_t index_at(const Indices& indices, int item) {
  return indices.is_int64 ? static_cast<const int64_t*>(indices.data)[item]
                          : static_cast<const int32_t*>(indices.data)[item];
}

template <class T>
CUTLASS_HOST_DEVICE int clamp_to_int(T value, int low, int high) {
  return value < low ? low : value > high ? high : static_cast<int>(value);
}

/// An item has `stored` rows from `offset` on. Those from `length` on are padding.
struct Extent {
  int offset, length, stored;
};

/// The queries or the keys. If they are packed, the rows after the last item count as one more
/// item, which is all padding.
struct Side {
  Indices lengths, offsets;
  int size = 0;   ///< No item has more rows.
  int total = 0;  ///< Of all packed items.
  int items = 0;

  Side() = default;

  Side(const Problem& problem, Indices lengths, Indices offsets, int64_t size, int64_t packed)
      : lengths(lengths),
        offsets(offsets),
        size(static_cast<int>(size)),
        total(clamp_to_int(packed ? packed : 1.0 * size * problem.batch, 0, kMaxLength)),
        items(static_cast<int>(problem.outer * problem.batch)) {}

  CUTLASS_HOST_DEVICE bool is_packed() const { return offsets.data; }
  CUTLASS_HOST_DEVICE bool is_ragged() const { return lengths.data || offsets.data; }

  /// Clamped, so that a bad index touches no foreign memory before its assertion is seen.
  CUTLASS_HOST_DEVICE Extent extent(int item) const {
    Extent extent{0, size, size};
    if (is_packed()) {
      extent.offset = offset(item);
      if (item == items) return {extent.offset, 0, total - extent.offset};
      extent.length = extent.stored = clamp_to_int(offset(item + 1) - extent.offset, 0, size);
    }
    if (lengths.data) extent.length = clamp_to_int(index_at(lengths, item), 0, extent.stored);
    return extent;
  }

  // Packed items are cut into slots of `rows` each. One spare slot per item makes up for rounding,
  // so that an item's first slot follows from its offset alone.

  CUTLASS_HOST_DEVICE int slots(int rows) const { return total / rows + items + 1; }
  CUTLASS_HOST_DEVICE int first_slot(int item, int rows) const {
    return offset(item) / rows + item;
  }

  CUTLASS_HOST_DEVICE int item_of_slot(int slot, int rows) const {
    int low = 0, high = items;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_slot(middle, rows) <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

 private:
  CUTLASS_HOST_DEVICE int offset(int item) const {
    return clamp_to_int(index_at(offsets, item), 0, total);
  }
};

class Sequences {
 public:
  Side queries, keys;

  Sequences() = default;

  explicit Sequences(const Params& params) : Sequences(params, params.problem) {}

  CUTLASS_HOST_DEVICE Visibility visibility(int query_count, int key_count) const {
    const int by = shift(query_count, key_count);
    return {query_count, key_count, clamp_to_int(lower_ + by, -kFarDiagonal, kFarDiagonal),
            clamp_to_int(upper_ + by, -kFarDiagonal, kFarDiagonal)};
  }

  /// The key that the first query lines up with.
  CUTLASS_HOST_DEVICE int diagonal(int query_count, int key_count) const {
    return middle_ + shift(query_count, key_count);
  }

 private:
  /// Still out of every tile's reach after any shift.
  static constexpr int kOpen = kFarDiagonal + kMaxLength / 2;

  Sequences(const Params& params, const Problem& problem)
      : queries(problem, params.q_lengths, params.q_offsets, problem.queries,
                problem.packed_queries),
        keys(problem, params.kv_lengths, params.kv_offsets, problem.keys, problem.packed_keys) {
    const __int128 offset = __int128{problem.query_position} - problem.key_position;
    const auto beside = [&](int64_t side) { return clamp_to_int(offset + side, -kOpen, kOpen); };
    const int64_t right = problem.causal == Causal::kNone ? problem.window_right : 0;
    lower_ = problem.window_left < 0 ? -kOpen : beside(-problem.window_left);
    middle_ = beside(0);
    upper_ = right < 0 ? kOpen : beside(right);
    const bool top_left = problem.causal == Causal::kTopLeft;
    min_shift_ = top_left || (keys.is_ragged() && !queries.is_ragged()) ? 0 : -kMaxLength;
    max_shift_ = top_left ? 0 : kMaxLength;
  }

  CUTLASS_HOST_DEVICE int shift(int query_count, int key_count) const {
    return clamp_to_int(key_count - query_count, min_shift_, max_shift_);
  }

  int lower_ = 0, middle_ = 0, upper_ = 0;  // Diagonals before the shift.
  int min_shift_ = 0, max_shift_ = 0;
};

}  // namespace fused_mha
