// Chooses kernels, their partition of the work, and the workspace. Pure: it needs no GPU.
#pragma once

#include <climits>
#include <vector>

#include "core/survey.h"
#include "decode/arguments.h"
#include "host/checks.h"
#include "host/kernel.h"
#include "short/arguments.h"
#include "sparse/arguments.h"

namespace fused_mha {

struct DeviceFacts {
  int arch;
  int multiprocessors;
  int shared_bytes = INT_MAX;  ///< Per block. The limit of `arch` applies as well.
};

inline int shared_bytes_of(DeviceFacts device) {
  return std::min(device.shared_bytes, shared_memory_limit(device.arch));
}

/// No warp has the registers for the output of a large head, so forward runs once for each half.
inline int value_slices(const Tiling& tiling) {
  return tiling.head_size == 2 * tiling.value_size ? 2 : 1;
}

/// Whether a kernel takes the problem's dtype and head sizes, and the GPU has room for it.
inline bool fits(const Kernel& kernel, const Problem& problem, DeviceFacts device) {
  const Tiling& tiling = kernel.tiling;
  return tiling.is_split != family_takes(kernel.family, problem.dtype) &&
         kernel.code.shared_bytes <= shared_bytes_of(device) &&
         tiling.head_size >= problem.head_size &&
         tiling.value_size * value_slices(tiling) >= problem.value_size;
}

inline int resident_blocks(const Kernel& kernel, DeviceFacts device) {
  constexpr int kDriverBytes = 1024;  // For each block.
  const int by_memory =
      (shared_bytes_of(device) + kDriverBytes) / (kernel.code.shared_bytes + kDriverBytes);
  return device.multiprocessors * std::min(kernel.blocks, by_memory);
}

struct Launch {
  const Kernel* kernel;
  Pass pass;
  Partition partition;
  int blocks;
  bool counts;  ///< Blocks claim work from a counter, since equal turns would not balance them.

  // Only for `Pass::kDq`.
  bool makes_delta = false;
  RowSums row_sums;

  BiasPartition bias_partition;  ///< Only for `Pass::kDbias`.
  PartialSums bias_sums;

  // Each for its `Method`.
  sparse::Gather gather;
  few_keys::Steps steps;
  decode::Decode decode;
};

/// Addresses lie in the call's workspace, and tell what exists even while that is null.
struct Plan {
  int arch = 0;  ///< To launch as. Only that of Hopper lets launches overlap, which portable
                 ///< kernels cannot.
  bool heads_are_queries = false;  ///< It is for the call `with_heads_as_queries`.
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
