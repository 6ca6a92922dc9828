// Chooses kernels, their partition of the work, and the workspace. Pure: it needs no GPU.
#pragma once

#include <vector>

#include "core/buffers.h"
#include "host/kernel.h"

namespace fused_mha {

struct DeviceFacts {
  int arch;
  int multiprocessors;
};

/// `PartialSums` still without an address: `offset` bytes into the workspace.
struct PlannedSums {
  PartialSums sums;
  size_t offset = 0;

  bool exists() const { return sums.splits > 0; }
};

struct Launch {
  const Kernel* kernel;
  Partition partition;
  int blocks;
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

Status make_plan(const Problem& problem, Direction direction, DeviceFacts device, Plan& plan);

}  // namespace fused_mha
