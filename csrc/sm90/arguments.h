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
/// dimension. With lengths, the map therefore starts `rows` rows early and its last dimension
/// steps by one row. Row `i` of an item of length `n` is addressed as `(rows - n + i, n)`: the
/// same memory, and out of bounds exactly when `i >= n`.
struct TensorMap {
  CUtensorMap descriptor;
  int rows;
  bool has_lengths;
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
