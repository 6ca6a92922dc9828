// Which keys a query sees, and so which tiles a kernel visits and which of them need masking.
//
// Everything is said of rows and columns of the score matrix. Rows are queries, or keys after
// `transposed()`, so one piece of logic serves kernels that own either side.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/fast_math.h>

namespace fused_mha {

/// Longest sequence on kernels: any row plus any diagonal of a `Visibility` then fits an int.
inline constexpr int kMaxLength = 1 << 29;
/// A diagonal that no tile reaches.
inline constexpr int kFarDiagonal = 1 << 30;

/// Columns `[begin, end)`; none if `begin >= end`.
struct Span {
  int begin, end;
};

/// The steps of one block of rows: column tiles from last to first, each `repeats` times in a row
/// (once for each query head that shares the rows).
struct TileWalk {
  int column;     ///< First column of the current tile.
  int repeat;     ///< How often the current tile came before.
  int remaining;  ///< Steps left, the current one included.

  CUTLASS_HOST_DEVICE bool done() const { return remaining == 0; }
  CUTLASS_HOST_DEVICE bool last() const { return remaining == 1; }

  CUTLASS_HOST_DEVICE void advance(int tile_columns, int repeats = 1) {
    --remaining;
    if (repeats == 1 || ++repeat == repeats) {
      repeat = 0;
      column -= tile_columns;
    }
  }

  /// Share `index` of `count` nearly equal, consecutive shares of a walk that has not begun.
  CUTLASS_HOST_DEVICE TileWalk share(int index, int count, int tile_columns, int repeats) const {
    const int each = (remaining + count - 1) / count;
    const int skipped = cutlass::const_min(index * each, remaining);
    return {column - skipped / repeats * tile_columns, skipped % repeats,
            cutlass::const_min(each, remaining - skipped)};
  }
};

/// Row `i < rows` sees column `j < columns` if `i + lower <= j <= i + upper`.
struct Visibility {
  int rows, columns, lower, upper;

  CUTLASS_HOST_DEVICE Visibility transposed() const { return {columns, rows, -upper, -lower}; }

  /// The columns that some row of `[first_row, first_row + count)` sees.
  CUTLASS_HOST_DEVICE Span seen_by_any(int first_row, int count = 1) const {
    const int end_row = cutlass::const_min(first_row + count, rows);
    return {cutlass::const_max(first_row + lower, 0),
            first_row < rows ? cutlass::const_min(end_row + upper, columns) : 0};
  }

  /// The columns that all of `[first_row, first_row + count)` would see, were none of them padding.
  CUTLASS_HOST_DEVICE Span seen_by_all(int first_row, int count) const {
    return {first_row + count - 1 + lower, cutlass::const_min(first_row + upper + 1, columns)};
  }

  /// The tiles in which a row of `[first_row, first_row + count)` sees anything.
  CUTLASS_HOST_DEVICE TileWalk walk(int first_row, int count, int tile_columns,
                                    int repeats = 1) const {
    const Span seen = seen_by_any(first_row, count);
    if (seen.begin >= seen.end) return {0, 0, 0};
    const int last_tile = (seen.end - 1) / tile_columns;
    return {last_tile * tile_columns, 0, (last_tile - seen.begin / tile_columns + 1) * repeats};
  }
};

/// Whether the tile at `column` reaches outside `full`, and so needs per-element masking.
CUTLASS_HOST_DEVICE bool is_partial(int column, int tile_columns, Span full) {
  return column < full.begin || column + tile_columns > full.end;
}

}  // namespace fused_mha
