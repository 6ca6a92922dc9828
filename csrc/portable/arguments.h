// How the portable kernels are shaped, and how they find their inputs.
#pragma once

#include "core/arguments.h"
#include "host/kernel.h"

namespace fused_mha::portable {

struct Tiling : fused_mha::Tiling {
  int chunk;  ///< Channels that pass through shared memory at a time.
  int warps;
  /// The owned tile stays in shared memory. Otherwise its chunks come again with each streamed one.
  bool resident;

  /// Of the blocks in `portable/`, which check it. The plan needs it for kernels that are not
  /// built.
  constexpr int shared_bytes(int family) const {
    const auto tile = [&](int tile_rows, int tile_columns) {
      return (is_split ? 2 : 1) * tile_rows * (tile_columns * (family == 50 ? 4 : 2) + 16);
    };
    const int small_members = is_split ? 1792 : 768;
    const bool is_forward = pass == Pass::kOut;
    const int home = tile(rows, head_size) + (is_forward ? 0 : tile(rows, value_size));
    const int slots = (family == 80 ? 2 : 1) * tile(columns + (resident ? 0 : rows), chunk);
    const int score_tiles = is_forward                ? family < 75
                            : owner() == Owner::kKeys ? 2
                                                      : pass == Pass::kDq;
    return (resident ? home : 0) + slots + score_tiles * tile(rows, columns) + small_members;
  }

  Kernel describe(const char* name, int family, Code code) const {
    code.shared_bytes = shared_bytes(family);
    return {name, family, *this, 32 * warps, code};
  }
};

struct Source {
  Input view;
  int channels;
};

}  // namespace fused_mha::portable
