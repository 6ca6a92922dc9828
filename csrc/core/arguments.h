// What the host passes to the attention kernels. `Source` is how a family finds an input.
#pragma once

#include "core/buffers.h"
#include "core/scale.h"
#include "core/scheduler.h"

namespace fused_mha {

template <class Source>
struct ForwardArguments {
  Source q, k, v;
  Scheduler scheduler;
  Scale scale;
  Destination out;
  float* lse;  ///< May be null.
};

/// A gradient goes to `sums` if those exist, and else to `destination`.
struct Gradient {
  Destination destination;
  PartialSums sums;
};

template <class Source>
struct BackwardArguments {
  /// Q and dO are owned and K and V are streamed, or the other way round.
  Source owned, owned_value, streamed, streamed_value;
  Scheduler scheduler;
  Scale scale;
  RowStatistics statistics;
  Gradient grad_owned, grad_v;
  PartialSums grad_q_sums;  ///< Exist only in `Pass::kDqDkDv`.
};

}  // namespace fused_mha
