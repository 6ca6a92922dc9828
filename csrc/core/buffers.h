// Where results and backward's intermediates live in global memory.
#pragma once

#include <cutlass/cutlass.h>
#include <vector_types.h>

#include "fused_mha/attention.h"

namespace fused_mha {

/// Kernels move so many bytes at a time.
inline constexpr int kRunBytes = 16;

constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

template <class Element, class Pointer>
CUTLASS_HOST_DEVICE Element* row_address(const View<Pointer>& view, int outer, int batch, int head,
                                         int row) {
  const Strides& s = view.strides;
  return static_cast<Element*>(view.data) + outer * s.outer + batch * s.batch + head * s.head +
         row * s.row;
}

/// A result tensor.
struct Destination {
  Output view;
  int channels = 0;
  bool aligned = false;  ///< Every row is a whole number of aligned 16-byte runs.
};

/// Per query, the numbers that backward needs, as `[item * heads + head, padded_rows]`. Packed
/// items lie in slots of 16 rows, as one item. All are 0 for rows that see nothing, and for the
/// padding that lets any tile be read whole.
struct RowStatistics {
  float* lse_log2 = nullptr;
  float* minus_delta = nullptr;  ///< `grad_lse - grad_out . out`, over dropout's gain.
  float2* exact_lse = nullptr;   ///< With its residual, for kernels that take a bias.
  int padded_rows = 0;
};

/// Sums along each query's row of scores, as `[term, part, statistic]`.
///
/// Delta comes from the rounded output. That is fine for dS, but a row of dS nearly cancels, so the
/// error would be most of a gradient that sums along it. The sum of dS tells what the error is.
struct RowSums {
  /// The last two are for ALiBi's slopes.
  enum Term { kGradScores, kGradScoresByDistance, kProbabilitiesByDistance, kTerms };
  static constexpr int kPartsPerSplit = 4;

  float* data = nullptr;
  int terms = 0, parts = 0;
  int64_t rows = 0;

  CUTLASS_HOST_DEVICE float* of(int term, int part) const {
    return data + (term * parts + part) * rows;
  }
  int64_t floats() const { return terms * parts * rows; }
};

/// Float32 sums on their way to a gradient, as `[split, item * heads + head, row block,
/// channel block]`. A block is one warp's 16 x 64 accumulator in register order, four floats per
/// lane at a time, so that it moves without bank conflicts and in whole cache lines.
struct PartialSums {
  static constexpr int kBlockRows = 16, kBlockChannels = 64;
  static constexpr int kBlockFloats = kBlockRows * kBlockChannels;

  float* data = nullptr;
  int splits = 0, units = 0, row_blocks = 0, channel_blocks = 0;
  bool atomic = false;  ///< One float per lane at a time instead, as `atomicAdd` moves them.

  CUTLASS_HOST_DEVICE int64_t floats_per_split() const {
    return int64_t{units} * row_blocks * channel_blocks * kBlockFloats;
  }

  /// Where the accumulator that starts at `(row, channel)` belongs.
  CUTLASS_HOST_DEVICE float* at(int split, int unit, int row, int channel) const {
    const int64_t row_block = (int64_t{split} * units + unit) * row_blocks + row / kBlockRows;
    return data + row_block * channel_blocks * kBlockFloats + int64_t{channel} * kBlockRows;
  }
};

}  // namespace fused_mha
