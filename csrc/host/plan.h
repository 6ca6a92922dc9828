// Chooses kernels, their partition of the work, and the workspace. Pure: it needs no GPU.
#pragma once

#include <climits>
#include <vector>

#include "core/buffers.h"
#include "host/kernel.h"

namespace fused_mha {

struct DeviceFacts {
  int arch;
  int multiprocessors;
  int shared_bytes = INT_MAX;  ///< Per block. The limit of `arch` applies as well.
};

/// `PartialSums` still without an address: `offset` bytes into the workspace.
struct PlannedSums {
  PartialSums sums;
  size_t offset = 0;

  bool exists() const { return sums.splits > 0; }
};

struct Launch {
  const Kernel* kernel;
  Pass pass;
  Partition partition;
  int blocks;
  bool may_count;  ///< It has a counter, from which blocks can claim work.
};

/// The workspace begins with one work counter per launch.
struct Plan {
  std::vector<Launch> launches;
  bool uneven = false;  ///< Work items differ in length even without per-item lengths.
  int padded_queries = 0;
  size_t lse_log2_offset = 0, minus_delta_offset = 0;
  PlannedSums grad_q, grad_k, grad_v;
  size_t workspace_bytes = 0;
};

Status check_target(int arch, DType dtype);

/// The plan may name kernels that this build left out.
Status make_plan(const Problem& problem, Direction direction, DeviceFacts device, Plan& plan);

}  // namespace fused_mha
