// Adds up dS along each query's row, in the pass for dQ. See `RowSums`.
#pragma once

#include "core/score_tile.cuh"

namespace fused_mha {

/// Adds `values` to a term, for a warp's 16 rows from `row` of the work item on, and the columns
/// from `column` on. Warps that share rows have different `part`s, so each sum has a fixed order.
template <RowSums::Term kTerm, class Source, class Scores>
CUTLASS_DEVICE void add_row_sums(const BackwardArguments<Source>& arguments, const Work& work,
                                 int row, int column, int part, Scores& values) {
  const RowSums& to = arguments.row_sums;
  if (kTerm >= to.terms) return;
  const Lane lane;
  const int first_row = work.first_row + row;
  float* const sums = to.of(kTerm, work.split * RowSums::kPartsPerSplit + part) +
                      arguments.first_statistic(work, work.head) + first_row;
  const auto distance = distances(work, first_row, column);
  unroll<kLaneRows>([&](int r) {
    float sum = 0;
    unroll<kColumnsOf<Scores> / 4>([&](int c) {
      sum += by_row(values)(r, c) * (kTerm == RowSums::kGradScores ? 1 : distance(r, c));
    });
    sum = quad_reduce(sum, cutlass::plus<float>{});
    if (lane.column(0) == 0 && first_row + lane.row(r) < work.visibility.rows)
      atomicAdd(sums + lane.row(r), sum);
  });
  __syncwarp();
}

/// Multiplies `grad_scores` by `probabilities`, which completes dS, and adds to any row sums.
template <bool kMaySumRows, class Source, class Scores>
CUTLASS_DEVICE void finish_grad_scores(const BackwardArguments<Source>& arguments, const Work& work,
                                       int row, int column, int part, Scores& probabilities,
                                       Scores& grad_scores) {
  const bool sums_rows = kMaySumRows && arguments.row_sums.data;
  if (sums_rows)
    add_row_sums<RowSums::kProbabilitiesByDistance>(arguments, work, row, column, part,
                                                    probabilities);
  unroll<kColumnsOf<Scores> / 2>([&](int i) { grad_scores(i) *= probabilities(i); });
  if (!sums_rows) return;
  add_row_sums<RowSums::kGradScores>(arguments, work, row, column, part, grad_scores);
  add_row_sums<RowSums::kGradScoresByDistance>(arguments, work, row, column, part, grad_scores);
}

}  // namespace fused_mha
