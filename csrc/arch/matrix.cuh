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

  /// For a product that sums over columns.
  CUTLASS_DEVICE Matrix<T, kPitch, true> from(int row, int column = 0) const {
    return {&rows[row][column]};
  }

  /// For a product that sums over rows.
  CUTLASS_DEVICE Matrix<T, kPitch, false> transposed_from(int column) const {
    return {&rows[0][column]};
  }
};

/// A warp's accumulators for `kRows x kColumns`, one per 16 rows.
template <int kRows, int kColumns>
using WarpSums = cute::array<Accumulator<kColumns>, kRows / kWarpRows>;

}  // namespace fused_mha
