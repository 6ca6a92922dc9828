// What the host passes to the attention kernels. `Source` is how a family finds an input.
#pragma once

#include "core/bias_scheduler.h"
#include "core/dropout.h"
#include "core/masks.h"
#include "core/scale.h"
#include "core/split.h"

namespace fused_mha {

/// What a kernel does to its scores besides hiding them. `kAny` decides at run time, and also takes
/// ALiBi and segment ids. Its branches cost up to a third of a step, so one feature alone may have
/// kernels of its own. That of `kBias` is staged.
enum class Variant { kPlain, kBias, kDropout, kSoftcap, kAny };

constexpr bool takes(Variant variant, Variant feature) {
  return variant == feature || variant == Variant::kAny;
}

/// The way from products to the input of softmax:
///
///   softcap:          x = tanh(x * before_tanh)
///   bias or slopes:   x = x * before_sum + bias - slope * distance
///   always:           hide, and softmax of x * scale
struct Scoring {
  Scale scale;
  Masks masks;

  bool has_softcap = false, has_sum = false;
  float before_tanh = 1, before_sum = 1;
  Bias bias;
  bool bias_is_staged = false;  ///< It comes through shared memory.
  PerItem<float> slopes;
  Dropout dropout;
};

/// `[item, head, query]` of a log-sum-exp.
struct RowLayout {
  int64_t item_stride = 0, head_stride = 0;

  RowLayout() = default;

  explicit RowLayout(const Params& params) {
    const bool is_packed = params.q_offsets.data;
    head_stride = is_packed ? params.problem.packed_queries : params.problem.queries;
    item_stride = is_packed ? 0 : params.problem.heads * head_stride;
  }

  CUTLASS_HOST_DEVICE int64_t at(int item, int head, int row) const {
    return item * item_stride + head * head_stride + row;
  }
};

template <class Source>
struct ForwardArguments {
  Source q, k, v, bias;
  Scheduler scheduler;
  Scoring scoring;
  PerItem<float> sinks;
  Destination out;
  float *lse, *lse_residual;  ///< May be null.
  RowLayout lse_layout;
  SplitFactors split;
};

/// A gradient goes to `sums` if those exist, and else times `factor` to `destination`.
struct Gradient {
  Destination destination;
  PartialSums sums;
  float factor;
};

/// The rest of what `Pass::kDbias` needs. Its result is `grad_owned`.
struct BiasPass {
  BiasScheduler scheduler;
  int queries;
  bool is_float32;
};

template <class Source>
struct BackwardArguments {
  /// Q and dO are owned and K and V are streamed, or the other way round.
  Source owned, owned_value, streamed, streamed_value, bias;
  Source out;  ///< Only if the pass `makes_delta`.
  bool makes_delta;
  Scheduler scheduler;
  Scoring scoring;
  RowStatistics statistics;
  Gradient grad_owned, grad_v;
  PartialSums grad_q_sums;  ///< Exist only in `Pass::kDqDkDv`.
  RowSums row_sums;         ///< Where they exist, dS leaves out the slope of a softcap.
  BiasPass bias_pass;
  SplitFactors split;

  /// Of the first query of `head` in a work item's item.
  CUTLASS_HOST_DEVICE int64_t first_statistic(const Work& work, int head) const {
    return int64_t{scheduler.query_unit(work.item, head)} * statistics.padded_rows +
           work.statistics_row;
  }
};

}  // namespace fused_mha
