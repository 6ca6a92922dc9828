// Chooses kernels, their partition of the work, and the workspace. Pure: it needs no GPU.
#pragma once

#include <climits>
#include <vector>

#include "core/survey.h"
#include "host/checks.h"
#include "host/kernel.h"

namespace fused_mha {

struct DeviceFacts {
  int arch;
  int multiprocessors;
  int shared_bytes = INT_MAX;  ///< Per block. The limit of `arch` applies as well.
};

struct Launch {
  const Kernel* kernel;
  Pass pass;
  Partition partition;
  int blocks;
  bool counts;  ///< Blocks claim work from a counter, since equal turns would not balance them.

  // Only for `Pass::kDq`.
  bool makes_delta = false;
  RowSums row_sums;

  // Only for `Pass::kDbias`.
  BiasPartition bias_partition;
  PartialSums bias_sums;
};

/// Addresses lie in the call's workspace, and tell what exists even while that is null.
struct Plan {
  std::vector<Launch> launches;
  int* counters = nullptr;  ///< One per launch.
  Survey survey;
  Split split;
  RowStatistics statistics;
  PartialSums grad_q, grad_k, grad_v;
  size_t workspace_bytes = 0;
};

/// The plan may name kernels that this build left out.
Status make_plan(const Params& params, Direction direction, DeviceFacts device, Plan& plan);

}  // namespace fused_mha
