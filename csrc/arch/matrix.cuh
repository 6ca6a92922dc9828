// What the portable kernels and the architectures agree on.
//
// An architecture is a struct of traits:
//
//   Element       the type in global memory
//   Stored        the type in shared memory
//   kAsyncLoads   whether it has cp.async
//   kChains       whether an `Operand` in registers can be the left side of a product
//   multiply<kDepth, kWidth>(a, b, sums, first)
//                 one warp adds `a . b^T` to `kWidth` columns of `sums` from `first` on
#pragma once

#include "core/fragment.cuh"

namespace fused_mha {

/// Part of a shared tile as one side of a product, as (index, depth), from the warp's first index
/// on.
template <class T, int kPitch, bool kDepthIsContiguous>
struct Matrix {
  static constexpr bool kByDepth = kDepthIsContiguous;

  const T* data;

  template <class Word = T>
  CUTLASS_DEVICE const Word& at(int index, int depth) const {
    return reinterpret_cast<const Word&>(
        data[kByDepth ? index * kPitch + depth : depth * kPitch + index]);
  }
};

/// Rows are padded by one 16-byte run, so that eight of them touch every bank once.
template <class T, int kRows, int kColumns>
struct alignas(16) PaddedTile {
  static constexpr int kPitch = kColumns + 16 / sizeof(T);

  T rows[kRows][kPitch];

  CUTLASS_DEVICE T* at(int row, int column) { return &rows[row][column]; }

  /// For a product that sums over columns.
  CUTLASS_DEVICE Matrix<T, kPitch, true> from(int row, int column = 0) const {
    return {&rows[row][column]};
  }

  /// For a product that sums over rows.
  CUTLASS_DEVICE Matrix<T, kPitch, false> transposed_from(int column, int row = 0) const {
    return {&rows[row][column]};
  }
};

/// The same for ldmatrix, with no padding: in panels of up to 128 bytes, each row's
/// runs are permuted. cp.async then fills whole lines, and fetches no sector twice.
template <class T, int kRows, int kColumns>
struct alignas(128) SwizzledTile {
  static constexpr int kRun = 16 / sizeof(T), kPanel = std::min(kColumns, 8 * kRun);
  static constexpr int kPanelRuns = kPanel / kRun;

  T elements[kRows * kColumns];

  CUTLASS_DEVICE static int place(int row, int column) {
    const unsigned c = column, r = row;
    return (c / kPanel * kRows + r) * kPanel +
           (c % kPanel ^ r / (8 / kPanelRuns) % kPanelRuns * kRun);
  }

  template <bool kDepthIsContiguous>
  struct Side {
    static constexpr bool kByDepth = kDepthIsContiguous;

    const T* data;
    int first_column;

    template <class Word>
    CUTLASS_DEVICE const Word& at(int index, int depth) const {
      return reinterpret_cast<const Word&>(
          data[kByDepth ? place(index, depth) : place(depth, first_column + index)]);
    }
  };

  CUTLASS_DEVICE T* at(int row, int column) { return elements + place(row, column); }

  /// `row` is a multiple of 8.
  CUTLASS_DEVICE Side<true> from(int row) const { return {elements + row * kPanel, 0}; }
  CUTLASS_DEVICE Side<false> transposed_from(int column, int row = 0) const {
    return {elements + row * kPanel, column};
  }
};

/// A warp's accumulators for `kRows x kColumns`, one per 16 rows.
template <int kRows, int kColumns>
using WarpSums = cute::array<Accumulator<kColumns>, kRows / kWarpRows>;

/// One warp's part of a `kAllRows x kAllColumns` result. The squarer it is, the less it loads.
template <int kAllRows, int kAllColumns, int kWarps, int kMinColumns = 16>
struct WarpPart {
  static constexpr int kAcross = [] {
    int across = 1;
    while (across < kWarps && kAllColumns / across / 2 >= kMinColumns &&
           kAllColumns / across > kAllRows * across / kWarps) {
      across *= 2;
    }
    return across;
  }();
  static constexpr int kRows = kAllRows * kAcross / kWarps, kColumns = kAllColumns / kAcross;
  static constexpr int kBlocks = kRows / kWarpRows;
  static_assert(kBlocks >= 1 && kRows % kWarpRows == 0 && kColumns % kMinColumns == 0);

  using Sums = WarpSums<kRows, kColumns>;

  int row, column;

  CUTLASS_DEVICE explicit WarpPart(int warp)
      : row(warp / kAcross * kRows), column(warp % kAcross * kColumns) {}
};

/// Writes a warp's 16 rows to a tile, from `(row, column)` on.
template <class Registers, class Tile>
CUTLASS_DEVICE void share(const Registers& operand, Tile& tile, int row, int column) {
  using Pair = std::conditional_t<sizeof(typename Registers::value_type) == 2, uint32_t, float2>;
  unroll<kColumnsOf<Registers> / 4>([&](int i) {
    auto& to = reinterpret_cast<Pair&>(
        tile.rows[row + lane_row(i % 2)][column + i / 2 * 8 + 2 * quad_lane()]);
    if constexpr (std::is_same_v<Pair, float2>) {
      to = {operand(2 * i), operand(2 * i + 1)};
    } else {
      to = cute::recast<const uint32_t>(operand)(i);
    }
  });
}

template <class Sums, size_t kBlocks>
CUTLASS_DEVICE void set_zero(cute::array<Sums, kBlocks>& sums) {
  unroll<kBlocks>([&](int block) { cute::clear(sums[block]); });
}

/// Writes a warp's sums to its `part` of a tile, in the tile's type.
template <class Part, class T, int kRows, int kColumns>
CUTLASS_DEVICE void round_and_share(typename Part::Sums& sums, PaddedTile<T, kRows, kColumns>& tile,
                                    Part part) {
  unroll<Part::kBlocks>([&](int block) {
    Operand<T, Part::kColumns> rounded;
    to_operand(sums[block], rounded);
    share(rounded, tile, part.row + block * kWarpRows, part.column);
  });
}

}  // namespace fused_mha
