// Estimates of a kernel's work, and the cuts that follow from them.
#pragma once

#include "host/features.h"
#include "host/plan.h"

namespace fused_mha {

/// Ranks sm90 forward kernels of one head size.
double forward_cost(const Params& params, const Kernel& kernel, DeviceFacts device);

/// Whether tiles of one cell leave out enough hidden scores to be faster.
bool saves_padding(const Params& params, const Kernel& small, const Kernel& large);

/// Whether one pass for dQ, dK and dV beats two.
bool should_add_grad_q(const Params& params, const Kernel& kernel);

/// Its tables have no addresses yet. With `is_ordered`, it is to get an `order`.
Partition make_partition(const Params& params, const Kernel& kernel, DeviceFacts device,
                         bool& is_ordered);

/// For a gradient with these sizes.
BiasPartition make_bias_partition(const Problem& problem, const PerDimension& sizes,
                                  const Kernel& kernel, DeviceFacts device);

}  // namespace fused_mha
