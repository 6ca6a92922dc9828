// The small, memory-bound kernels that run before and after backward's kernels of any family.
#pragma once

#include "core/arguments.h"

namespace fused_mha {

/// Fills `statistics`, and zeroes `counter_count` counters. Only if it `makes_delta` does it take
/// that into the statistics, and zero any `grad_q_sums`.
cudaError_t prepare_backward(const Params& params, const RowStatistics& statistics,
                             bool makes_delta, int* counters, int counter_count,
                             const PartialSums& grad_q_sums);

/// Writes the gradients of the sinks, the slopes and a bias of rows, where they are asked for.
cudaError_t finish_row_sums(const Params& params, const RowStatistics& statistics,
                            const RowSums& sums);

/// What the units, rows and channels of `PartialSums` stand for.
struct SumsShape {
  DType dtype;
  int batch, heads;
  Side rows;
  bool folds_rows = false;  ///< All are added into the first.
};

/// Writes `factor` times the sum of all splits, in a fixed order, to the destination.
cudaError_t round_sums(const Params& params, Gradient gradient, const SumsShape& shape);

}  // namespace fused_mha
