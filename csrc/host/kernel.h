// One row of `kernels.txt`, as the kernels and the plan see it.
#pragma once

#include <vector>

#include "core/scheduler.h"

namespace fused_mha {

/// What a kernel writes. `kDqDkDv` adds to float32 sums of dQ in no fixed order.
enum class Pass { kOut, kDq, kDk, kDv, kDkDv, kDqDkDv };

struct Tiling {
  Pass pass;
  int head_size, value_size;  ///< The largest that the kernel takes.
  int rows, columns;          ///< A block owns `rows`, and streams `columns` at a time.
  /// Pipeline depths: of Q or K and of dO or V, for the owned side and for the streamed side.
  int owned_stages, owned_value_stages, streamed_stages, streamed_value_stages;

  constexpr Owner owner() const {
    return pass == Pass::kOut || pass == Pass::kDq ? Owner::kQueries : Owner::kKeys;
  }
  constexpr bool makes_grad_k() const { return owner() == Owner::kKeys && pass != Pass::kDv; }
  constexpr bool makes_grad_v() const { return owner() == Owner::kKeys && pass != Pass::kDk; }
};

struct Kernel {
  const char* name;
  Tiling tiling;
  int threads;
  int shared_bytes;
  const void* float16;  ///< The `__global__` functions.
  const void* bfloat16;
};

/// The kernels of this build, in the table's order.
const std::vector<Kernel>& built_kernels();

}  // namespace fused_mha
