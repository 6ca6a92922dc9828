// How the kernels for few keys are shaped, and how they share out their steps.
#pragma once

#include "portable/arguments.h"

namespace fused_mha::few_keys {

/// A step is `rows` queries with all keys, of which there are at most as many.
struct Tiling : fused_mha::Tiling {
  int stages;  ///< With one, the next step's tiles are fetched only as far as L2.
  int blocks;  ///< That a multiprocessor has registers for.
  /// Backward keeps dK and dV from step to step. Without that, a key head may have only one step.
  bool accumulates = true;

  constexpr int threads() const { return 2 * rows; }

  constexpr int shared_bytes() const {
    const int element = is_split ? 4 : 2;
    const bool is_forward = pass == Pass::kOut;
    const int stage = rows * (2 * head_size + (is_forward ? 1 : 2) * value_size) * element;
    return stages * stage + (is_forward ? 128 : 2 * rows * (columns * element + 16));
  }

  Kernel describe(const char* name, int family, Code code) const {
    code.shared_bytes = shared_bytes();
    return {name,  family, *this,          threads(), code,
            false, false,  Method::kShort, blocks,    accumulates};
  }
};

/// A key head's steps are the query tiles of its query heads. A unit is an equal share of them.
/// Blocks take units in equal turns, and heads vary fastest, as they do in most tensors.
struct Steps {
  int units = 0, per_head = 0, per_unit = 0;
  cutlass::FastDivmod kv_heads, splits, tiles;

  struct Unit {
    int item, kv_head, split;
    Span steps;
  };

  CUTLASS_HOST_DEVICE Unit unit(int index) const {
    Unit unit;
    unit.item = splits.divmod(unit.split, kv_heads.divmod(unit.kv_head, index));
    unit.steps = {unit.split * per_unit, cutlass::const_min((unit.split + 1) * per_unit, per_head)};
    return unit;
  }
};

/// What backward needs besides its `BackwardArguments`, since it makes the softmax again.
struct BackwardExtras {
  PerItem<float> sinks;
  const float* grad_lse;
  RowLayout lse_layout;
  Destination grad_q;
  PartialSums bias_sums;  ///< Each block has one split of one unit.
};

}  // namespace fused_mha::few_keys
