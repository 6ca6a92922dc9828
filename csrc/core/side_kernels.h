// The small, memory-bound kernels that run before and after backward's kernels of any family.
#pragma once

#include <initializer_list>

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
  int batch, heads;
  Side rows;
  bool folds_rows = false;  ///< All are added into the first.
};

struct Rounding {
  Gradient gradient;
  SumsShape shape;
};

/// Of up to three gradients, for each that has sums: writes `factor` times the sum of all splits,
/// in a fixed order, to the destination.
cudaError_t round_sums(const Params& params, DType dtype, std::initializer_list<Rounding> all);

}  // namespace fused_mha
