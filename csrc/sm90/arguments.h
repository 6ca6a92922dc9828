// What the host passes to the sm90 kernels.
#pragma once

#include <cuda.h>

#include "core/buffers.h"
#include "core/scale.h"
#include "core/scheduler.h"

namespace fused_mha::sm90 {

/// Channels per TMA box: one 128-byte swizzle span of 16-bit elements.
inline constexpr int kPanelChannels = 64;

/// An input as TMA sees it: `(channel, row, head, batch, outer)`.
///
/// Padding may hold NaN, so it must never be loaded, but TMA fills zeros only past the end of a
/// dimension. With lengths, every item therefore ends at row `kEndRow`: row `i` of `n` has the
/// coordinate `kEndRow - n + i`. The batch coordinate adds the `n` rows back, and the last one
/// takes the `kEndRow` rows off by wrapping round the 64-bit address (an idea from Triton's ragged
/// descriptors). Moving the base address back instead faults if nothing is mapped there.
struct TensorMap {
  static constexpr int kEndRow = 1 << 30;

  CUtensorMap descriptor;
  bool has_lengths;
  int item_step, row_step;  ///< What one item and one row add to the batch coordinate.
};

struct ForwardArguments {
  TensorMap q, k, v;
  Scheduler scheduler;
  Scale scale;
  Destination out;
  float* lse;
};

/// A gradient goes to `sums` if those exist, and else to `destination`.
struct Gradient {
  Destination destination;
  PartialSums sums;
};

struct BackwardArguments {
  /// Q and dO are owned and K and V are streamed, or the other way round.
  TensorMap owned, owned_value, streamed, streamed_value;
  Scheduler scheduler;
  Scale scale;
  RowStatistics statistics;
  Gradient grad_owned, grad_v;
  PartialSums grad_q_sums;  ///< For `Pass::kDqDkDv`.
};

}  // namespace fused_mha::sm90
