// Writes what a warp has computed for 16 rows of a work item.
#pragma once

#include "core/arguments.h"
#include "core/softmax.cuh"
#include "core/store.cuh"

namespace fused_mha {

/// `row` counts from the work item's first.
CUTLASS_DEVICE Corner corner_of(const Work& work, int row, int channel) {
  return {work.outer, work.batch,
          work.head,  work.row_offset + work.first_row + row,
          channel,    work.row_offset + work.stored_rows};
}

/// Stores the log-sum-exp of a `row` at `index`, if this thread `stores`. Returns `factor`,
/// normalised.
template <Variant kVariant, class Source>
CUTLASS_DEVICE float store_lse(const ForwardArguments<Source>& arguments, const Work& work, int row,
                               int64_t index, float peak, float sum, float factor, bool stores) {
  const bool is_empty = row >= work.visibility.rows || sum == 0;
  const float normalised = is_empty ? 0 : __fdividef(factor, sum);
  const float log_sum = __logf(sum), lse = peak + log_sum;
  const auto store = [&](float value, float* to) {
    cutlass::arch::global_store<float, sizeof(float)>(value, to + index,
                                                      to && stores && row < work.stored_rows);
  };
  store(is_empty ? -INFINITY : lse, arguments.lse);
  if (takes(kVariant, Variant::kBias))
    store(is_empty ? 0 : peak - lse + log_sum, arguments.lse_residual);
  return normalised;
}

/// Adds any sink, and stores the log-sum-exp. Returns the factors that normalise the output.
template <Variant kVariant, class Source>
CUTLASS_DEVICE PerRow<float> close_rows(const ForwardArguments<Source>& arguments, const Work& work,
                                        int own_row, RowTotals totals) {
  PerRow<float> factor;
  factor.fill(takes(kVariant, Variant::kDropout) ? arguments.scoring.dropout.gain : 1);
  if (arguments.sinks.data) {
    const float sink = of_item(arguments.sinks, work.item)[work.head];
    unroll<kLaneRows>([&](int r) { factor[r] *= totals.add(r, sink); });
  }
  const int first_row = work.first_row + own_row;
  const int64_t first = arguments.lse_layout.at(work.item, work.head, work.row_offset + first_row);
  unroll<kLaneRows>([&](int r) {
    factor[r] = store_lse<kVariant>(arguments, work, first_row + lane_row(r), first + lane_row(r),
                                    totals.peak[r], totals.sum[r], factor[r], quad_lane() == 0);
  });
  return factor;
}

/// The same for one `row` of the item, and any `head`.
template <class Source>
CUTLASS_DEVICE float close_row(const ForwardArguments<Source>& arguments, const Work& work,
                               int head, int row, float peak, float sum, bool stores) {
  RowTotals totals{{peak}, {sum}};
  float factor = arguments.scoring.dropout.gain;
  if (arguments.sinks.data) factor *= totals.add(0, of_item(arguments.sinks, work.item)[head]);
  return store_lse<Variant::kAny>(arguments, work, row,
                                  arguments.lse_layout.at(work.item, head, work.row_offset + row),
                                  totals.peak[0], totals.sum[0], factor, stores);
}

template <class Element, class Fragment>
CUTLASS_DEVICE void store_output(const Destination& to, const Work& work, int own_row,
                                 Fragment& output, PerRow<float> factor) {
  // Rows that see nothing are zero even if a hidden value was not finite.
  if (__any_sync(kWholeWarp, factor[0] == 0 || factor[1] == 0)) {
    map_elements(output, [&](float value, int r, int) { return factor[r] == 0 ? 0 : value; });
  }
  store_rows<Element>(output, factor, to, corner_of(work, own_row, 0));
}

template <class Element, class Fragment>
CUTLASS_DEVICE void store_gradient(const Gradient& to, const Scheduler& scheduler, const Work& work,
                                   int own_row, int channel, Fragment& fragment) {
  if (to.sums.data) {
    const int unit = work.item * scheduler.partition().heads + work.head;
    const int row = work.first_row + own_row;
    if (row < work.stored_rows) store_blocks(fragment, to.sums.at(work.split, unit, row, channel));
  } else {
    store_rows<Element>(fragment, {to.factor, to.factor}, to.destination,
                        corner_of(work, own_row, channel));
  }
}

/// Stores part of work item `index` of `Pass::kDbias`. `work` is any of its members.
template <class Element, int kRows, int kColumns, class Source, class Fragment>
CUTLASS_DEVICE void store_bias_gradient(const BackwardArguments<Source>& arguments, int index,
                                        const Work& work, int own_row, int own_column,
                                        Fragment& fragment) {
  const Gradient& to = arguments.grad_owned;
  const BiasScheduler::Target target = arguments.bias_pass.scheduler.target(index);
  const int row = target.row * kRows + own_row, column = target.column * kColumns + own_column;
  const Corner corner{work.outer, work.batch, work.head, row, column, arguments.bias_pass.queries};
  if (to.sums.data) {
    if (row < corner.end_row)
      store_blocks(fragment, to.sums.at(target.split, target.unit, row, column));
  } else if (sizeof(Element) == 4 || arguments.bias_pass.is_float32) {
    store_rows<float>(fragment, {to.factor, to.factor}, to.destination, corner);
  } else {
    store_rows<Element>(fragment, {to.factor, to.factor}, to.destination, corner);
  }
}

}  // namespace fused_mha
