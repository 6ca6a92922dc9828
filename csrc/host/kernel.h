// One row of `kernels.txt`, as the kernels and the plan see it.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/arguments.h"
#include "host/families.h"

namespace fused_mha {

/// What a kernel writes. `kDqDkDv` adds to float32 sums of dQ in no fixed order.
enum class Pass { kOut, kDq, kDk, kDv, kDkDv, kDqDkDv, kDbias };

struct Tiling {
  Pass pass;
  int head_size, value_size;  ///< The largest that the kernel takes.
  int rows, columns;          ///< A block owns `rows`, and streams `columns` at a time.
  Variant variant;
  bool is_split;  ///< It serves the dtypes that its family does not take as they are.

  constexpr Owner owner() const {
    return pass == Pass::kOut || pass == Pass::kDq || pass == Pass::kDbias ? Owner::kQueries
                                                                           : Owner::kKeys;
  }
  constexpr bool makes_grad_k() const { return owner() == Owner::kKeys && pass != Pass::kDv; }
  constexpr bool makes_grad_v() const { return owner() == Owner::kKeys && pass != Pass::kDk; }
};

/// A kernel's compiled form. Empty if this build left the kernel out.
struct Code {
  std::array<const void*, 3> functions{};  ///< By `DType`.
  int shared_bytes = 0;
};

/// How a kernel covers the scores. The folders `sm90/` and `portable/` walk over tiles.
enum class Method { kTiles, kGather, kShort, kDecode };

struct Kernel {
  const char* name;
  int family;
  Tiling tiling;
  int threads;
  Code code;
  bool stages_bias = false, can_make_delta = false;
  Method method = Method::kTiles;
  /// That a multiprocessor has registers for. With the most registers, it holds 256 threads.
  int blocks = std::max(256 / threads, 1);
  bool accumulates = true;  ///< See `few_keys::Tiling`.

  const void* function(DType dtype) const { return code.functions[static_cast<int>(dtype)]; }

  /// Persistent kernels take work items in a loop; the others have a block for each.
  bool is_persistent() const { return family == 90; }

  /// A portable kernel leaves out dQ when it is given no sums.
  bool serves(Pass pass) const {
    return pass == tiling.pass ||
           (family != 90 && pass == Pass::kDkDv && tiling.pass == Pass::kDqDkDv);
  }
};

/// Every row of the table, built or not, so that any build can plan for any GPU.
const std::vector<Kernel>& kernel_table();

}  // namespace fused_mha
