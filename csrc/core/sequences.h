// The lengths of each item, and the visibility that follows from them and from the options.
#pragma once

#include "core/visibility.h"
#include "fused_mha/attention.h"

namespace fused_mha {

CUTLASS_HOST_DEVICE int64_t length_at(const Lengths& lengths, int item) {
  return lengths.is_int64 ? static_cast<const int64_t*>(lengths.data)[item]
                          : static_cast<const int32_t*>(lengths.data)[item];
}

class Sequences {
 public:
  Lengths q_lengths, kv_lengths;
  int queries = 0, keys = 0;

  Sequences() = default;

  explicit Sequences(const Problem& problem, Lengths q_lengths = {}, Lengths kv_lengths = {})
      : q_lengths(q_lengths),
        kv_lengths(kv_lengths),
        queries(static_cast<int>(problem.queries)),
        keys(static_cast<int>(problem.keys)) {
    const int64_t offset = problem.query_position - problem.key_position;
    const int64_t right = problem.causal == Causal::kNone ? problem.window_right : 0;
    lower_ = problem.window_left < 0 ? -kOpen : diagonal(offset, -problem.window_left);
    upper_ = right < 0 ? kOpen : diagonal(offset, right);
    const bool top_left = problem.causal == Causal::kTopLeft;
    min_shift_ = top_left || (kv_lengths.data && !q_lengths.data) ? 0 : -kMaxLength;
    max_shift_ = top_left ? 0 : kMaxLength;
  }

  CUTLASS_HOST_DEVICE int query_count(int item) const { return length(q_lengths, item, queries); }
  CUTLASS_HOST_DEVICE int key_count(int item) const { return length(kv_lengths, item, keys); }

  CUTLASS_HOST_DEVICE Visibility visibility(int item) const {
    const int rows = query_count(item), columns = key_count(item);
    const int shift = clamp(columns - rows, min_shift_, max_shift_);
    return {rows, columns, clamp(lower_ + shift, -kFarDiagonal, kFarDiagonal),
            clamp(upper_ + shift, -kFarDiagonal, kFarDiagonal)};
  }

 private:
  /// Still out of every tile's reach after any shift.
  static constexpr int kOpen = kFarDiagonal + kMaxLength / 2;

  template <class T>
  CUTLASS_HOST_DEVICE static int clamp(T value, int low, int high) {
    return value < low ? low : value > high ? high : static_cast<int>(value);
  }

  static int diagonal(int64_t offset, int64_t side) {
    return clamp(static_cast<__int128>(offset) + side, -kOpen, kOpen);
  }

  /// Clamped, so that a bad length touches no foreign memory before its assertion is seen.
  CUTLASS_HOST_DEVICE static int length(const Lengths& lengths, int item, int size) {
    return lengths.data ? clamp(length_at(lengths, item), 0, size) : size;
  }

  int lower_ = 0, upper_ = 0;  // Diagonals before the shift.
  int min_shift_ = 0, max_shift_ = 0;
};

}  // namespace fused_mha
