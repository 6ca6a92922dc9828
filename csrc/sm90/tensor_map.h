// Describes an input to TMA.
#pragma once

#include "sm90/arguments.h"

namespace fused_mha::sm90 {

/// One 16-bit input with its sizes.
struct InputTensor {
  Input view;
  int64_t rows, heads, channels;
  bool has_lengths;
};

/// A map whose box is one panel of a tile.
Status make_tensor_map(const Problem& problem, const InputTensor& tensor, int box_rows,
                       int box_channels, TensorMap& map);

}  // namespace fused_mha::sm90
