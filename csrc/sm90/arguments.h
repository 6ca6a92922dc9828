// How the sm90 kernels are shaped, and how they find their inputs.
#pragma once

#include <cuda.h>

#include "core/arguments.h"
#include "host/kernel.h"

namespace fused_mha::sm90 {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupRows = 64;

struct Tiling : fused_mha::Tiling {
  /// Pipeline depths: of Q or K and of dO or V, for the owned side and for the streamed side.
  int owned_stages, owned_value_stages, streamed_stages, streamed_value_stages;
  int bias_stages = 0;
  int blocks =
      1;  ///< On a multiprocessor. Several have one warpgroup each, with a walk of its own.

  /// A tile of O must look like one of K.
  constexpr bool can_make_delta() const {
    return pass == Pass::kDq && !is_split && rows == columns && head_size == value_size;
  }

  Kernel describe(const char* name, int family, Code code) const {
    return {name,
            family,
            *this,
            (rows / kGroupRows + 1) * kGroupThreads,
            code,
            bias_stages > 0,
            can_make_delta(),
            Method::kTiles,
            blocks};
  }
};

/// The most channels in a TMA box: one 128-byte swizzle span of 16-bit elements.
inline constexpr int kPanelChannels = 64;

constexpr int panel_channels(int channels) { return channels <= 32 ? 32 : kPanelChannels; }
constexpr int stored_channels(int channels) {
  return cutlass::round_up(channels, panel_channels(channels));
}

/// An input as TMA sees it: `(channel, row, head, batch, outer)`.
///
/// Padding may hold NaN, so it must never be loaded, but TMA fills zeros only past the end of a
/// dimension. With lengths, every item therefore ends at row `kEndRow`: row `i` of `n` has the
/// coordinate `kEndRow - n + i`. The batch coordinate adds the `n` rows back, with any offset, and
/// the last one takes the `kEndRow` rows off by wrapping round the 64-bit address (an idea from
/// Triton's ragged descriptors). Moving the base address back instead faults if nothing is mapped
/// there.
struct TensorMap {
  static constexpr int kEndRow = 1 << 30;

  CUtensorMap descriptor;
  bool has_lengths;
  int item_step,
      row_step;  ///< With lengths, what one item and one row add to the batch coordinate.
};

}  // namespace fused_mha::sm90
