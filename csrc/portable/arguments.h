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
  int blocks = 1;  ///< That a multiprocessor is to have registers for, at least.

  /// Beside the products of a small head, reading a bias takes much of the time.
  constexpr bool hurries_bias() const { return head_size <= 64; }

  /// The pass for a bias walks one step of each member, and so finds many at once.
  constexpr int items_at_once() const { return pass == Pass::kDbias ? 16 : 1; }

  /// Of the blocks in `portable/`, which check it. The plan needs it for kernels that are not
  /// built.
  constexpr int shared_bytes(int family) const {
    const auto tile = [&](int tile_rows, int tile_columns) {
      return (is_split ? 2 : 1) * tile_rows * (tile_columns * (family == 50 ? 4 : 2) + 16);
    };
    const int small_members = (is_split ? 1536 : 512) + 256 * items_at_once();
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
    Kernel kernel{name, family, *this, 32 * warps, code};
    kernel.blocks = std::max(kernel.blocks, blocks);
    return kernel;
  }
};

struct Source {
  Input view;
  int channels;
};

}  // namespace fused_mha::portable
