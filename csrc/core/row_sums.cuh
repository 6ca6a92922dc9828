// Adds up dS along each query's row, in the pass for dQ. See `RowSums`.
#pragma once

#include "core/score_tile.cuh"

namespace fused_mha {

/// For a warp's 16 rows from `row` of the work item on, and the columns from `column` on. Warps
/// that share rows have different `part`s, so each sum has one thread, and a fixed order.
template <class Source, class Scores>
CUTLASS_DEVICE void add_row_sums(const BackwardArguments<Source>& arguments, const Work& work,
                                 int row, int column, int part, Scores& probabilities,
                                 Scores& grad_scores) {
  const RowSums& to = arguments.row_sums;
  const Lane lane;
  const int first_row = work.first_row + row;
  const auto add = [&](RowSums::Term term, Scores& values, auto weight) {
    float* const sums = to.of(term, work.split * RowSums::kPartsPerSplit + part) +
                        arguments.first_statistic(work, work.head) + first_row;
    unroll<kLaneRows>([&](int r) {
      float sum = 0;
      unroll<kColumnsOf<Scores> / 4>(
          [&](int c) { sum = fmaf(by_row(values)(r, c), weight(r, c), sum); });
      sum = quad_reduce(sum, cutlass::plus<float>{});
      if (lane.column(0) == 0 && first_row + lane.row(r) < work.visibility.rows)
        atomicAdd(sums + lane.row(r), sum);
    });
    __syncwarp();
  };
  add(RowSums::kGradScores, grad_scores, [](int, int) { return 1.0f; });
  if (to.terms == 1) return;
  add(RowSums::kGradScoresByDistance, grad_scores, distances(work, first_row, column));
  add(RowSums::kProbabilitiesByDistance, probabilities, distances(work, first_row, column));
}

}  // namespace fused_mha
