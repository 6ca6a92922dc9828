// Writes what a warp has computed for 16 rows of a work item.
#pragma once

#include "core/arguments.h"
#include "core/softmax.cuh"
#include "core/store.cuh"

namespace fused_mha {

/// Normalises and stores the output, and stores the log-sum-exp.
template <class Element, class Source, class Fragment>
CUTLASS_DEVICE void store_output(const ForwardArguments<Source>& arguments, const Work& work,
                                 int first_row, Fragment& output, RowTotals totals) {
  const int queries = arguments.out.rows;
  float* const lse =
      arguments.lse + int64_t{work.item * arguments.scheduler.heads() + work.head} * queries;
  CUTLASS_PRAGMA_UNROLL
  for (int r = 0; r < kLaneRows; ++r) {
    const int row = first_row + lane_row(r);
    const bool is_padding = row >= work.visibility.rows;
    if (is_padding) totals.inverse_sum[r] = 0;
    cutlass::arch::global_store<float, sizeof(float)>(
        is_padding ? -INFINITY : totals.lse[r], lse + row,
        arguments.lse && quad_lane() == 0 && row < queries);
  }
  // Rows that see nothing are zero even if a hidden value was not finite.
  if (__any_sync(kWholeWarp, totals.inverse_sum[0] == 0 || totals.inverse_sum[1] == 0)) {
    map_elements(output,
                 [&](float value, int r, int) { return totals.inverse_sum[r] == 0 ? 0 : value; });
  }
  store_rows<Element>(output, totals.inverse_sum, arguments.out,
                      {work.outer, work.batch, work.head, first_row, 0});
}

/// Stores `factor * fragment`, or leaves the factor to `round_sums` if the gradient has sums.
template <class Element, class Fragment>
CUTLASS_DEVICE void store_gradient(const Gradient& to, const Scheduler& scheduler, const Work& work,
                                   int row, int channel, Fragment& fragment, float factor) {
  if (to.sums.data) {
    const int unit = work.item * scheduler.heads() + work.head;
    if (row < to.destination.rows)
      store_blocks(fragment, to.sums.at(work.split, unit, row, channel));
  } else {
    store_rows<Element>(fragment, {factor, factor}, to.destination,
                        {work.outer, work.batch, work.head, row, channel});
  }
}

}  // namespace fused_mha
