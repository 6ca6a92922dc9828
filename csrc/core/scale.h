// The score scale, in the forms that softmax needs.
#pragma once

#include <cfloat>
#include <cmath>

namespace fused_mha {

inline constexpr float kLog2E = 1.4426950408889634f;

/// `value = sign * magnitude`. Kernels multiply by `sign` before they hide keys or take maxima,
/// and so may leave the positive `magnitude` to the exponential's argument.
struct Scale {
  float value = 1, sign = 1, magnitude = 1;
  float magnitude_log2 = kLog2E;

  Scale() = default;

  explicit Scale(float scale) : value(scale) {
    const bool is_zero = std::fabs(scale) < FLT_MIN;
    sign = is_zero ? 0.0f : std::copysign(1.0f, scale);
    magnitude = is_zero ? 1.0f : std::fabs(scale);
    magnitude_log2 = magnitude * kLog2E;
  }
};

}  // namespace fused_mha
