// The small, memory-bound kernels that run before and after the attention kernels of any family.
#pragma once

#include "core/buffers.h"
#include "core/sequences.h"

namespace fused_mha {

/// Before forward: fails a device assertion on a length out of range, and zeroes `counter` if
/// given.
cudaError_t prepare_forward(const Params& params, int* counter);

/// Before backward: fills `statistics`, and zeroes `counter_count` counters and any `grad_q_sums`.
cudaError_t prepare_backward(const Params& params, const RowStatistics& statistics, int* counters,
                             int counter_count, const PartialSums& grad_q_sums);

/// After backward: writes `factor` times the sum of all splits, in their order, to `destination`.
cudaError_t round_sums(const Params& params, const PartialSums& sums, float factor,
                       const Destination& destination);

}  // namespace fused_mha
