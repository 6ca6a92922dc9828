// Softmax in base 2: online for forward, and from the saved log-sum-exp for backward.
#pragma once

#include "core/fragment.cuh"
#include "core/scale.h"

namespace fused_mha {

/// Exponents are formed as `fma(score, scale, -offset)`, which exposes the offset's rounding
/// error. Past this size of offset the error could show in float16, and a slower form takes over.
inline constexpr float kLargeOffset = 1024.0f;

CUTLASS_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// What forward knows of its rows after their last tile.
struct RowTotals {
  PerRow<float> inverse_sum;  ///< 0 for a row that saw no key.
  PerRow<float> lse;
};

/// Turns one tile of scores after another into weights relative to a running reference score.
class OnlineSoftmax {
 public:
  /// Starts new rows with their first tile.
  template <class Scores>
  CUTLASS_DEVICE void begin(Scores& scores, const Scale& scale) {
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      reference_[r] = quad_reduce(lane_reduce(scores, r, Max{}), Max{});
    }
    set_offsets(scale);
    exponentiate(scores, scale);
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) sum_[r] = lane_reduce(scores, r, Sum{});
  }

  /// Takes a further tile. Call `rescale` before its weights are added to the output.
  template <class Scores>
  CUTLASS_DEVICE void extend(Scores& scores, const Scale& scale) {
    PerRow<float> top;
    bool outgrown = false;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = lane_reduce(scores, r, Max{});
      outgrown |= (top[r] - reference_[r]) * scale.magnitude_log2 > kHeadroom;
    }
    moved_ = __any_sync(kWholeWarp, outgrown);
    if (moved_) {
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        const float reference = fmaxf(reference_[r], quad_reduce(top[r], Max{}));
        factor_[r] = fast_exp2((reference_[r] - or_zero(reference)) * scale.magnitude_log2);
        reference_[r] = reference;
        sum_[r] *= factor_[r];
      }
      set_offsets(scale);
    }
    exponentiate(scores, scale);
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) sum_[r] += lane_reduce(scores, r, Sum{});
  }

  /// Brings the output so far to the reference of the latest tile.
  template <class Fragment>
  CUTLASS_DEVICE void rescale(Fragment& output) const {
    if (moved_) map_elements(output, [&](float value, int r, int) { return value * factor_[r]; });
  }

  CUTLASS_DEVICE RowTotals totals(const Scale& scale) const {
    RowTotals totals;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const float sum = quad_reduce(sum_[r], Sum{});
      totals.inverse_sum[r] = sum == 0 ? 0 : __fdividef(1, sum);
      totals.lse[r] = reference_[r] * scale.magnitude + __logf(sum);
    }
    return totals;
  }

 private:
  using Sum = cutlass::plus<float>;
  struct Max {
    CUTLASS_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  };

  /// The reference follows the maximum only once a weight would pass 2^8, far inside float16's
  /// range. Most tiles then need no shuffle and no rescaling.
  static constexpr float kHeadroom = 8;

  /// A row that has seen no key yet must give weights of 0, not exp(-inf + inf).
  CUTLASS_DEVICE static float or_zero(float reference) {
    return reference == -INFINITY ? 0 : reference;
  }

  CUTLASS_DEVICE void set_offsets(const Scale& scale) {
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) offset_[r] = or_zero(reference_[r]) * scale.magnitude_log2;
    large_ = __any_sync(kWholeWarp, fmaxf(fabsf(offset_[0]), fabsf(offset_[1])) > kLargeOffset);
    if (large_) offset_.fill(0);
  }

  template <class Scores>
  CUTLASS_DEVICE void exponentiate(Scores& scores, const Scale& scale) const {
    if (large_) {
      map_elements(scores, [&](float score, int r, int) { return score - or_zero(reference_[r]); });
    }
    map_elements(scores, [&](float score, int r, int) {
      return fast_exp2(fmaf(score, scale.magnitude_log2, -offset_[r]));
    });
  }

  PerRow<float> reference_, offset_, factor_;
  PerRow<float> sum_;  // This lane's share.
  bool moved_, large_;
};

/// Whether any of `count` base-2 log-sum-exps, a multiple of 4 up to 128, is a large offset.
CUTLASS_DEVICE bool any_large(const float* lse_log2, int count) {
  const float4 four = reinterpret_cast<const float4*>(lse_log2)[min(lane_index(), count / 4 - 1)];
  const float top = fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w)));
  return __any_sync(kWholeWarp, top > kLargeOffset);
}

/// Turns scores into probabilities, given each element's base-2 log-sum-exp as `lse_log2(r, c)`.
template <class Scores, class Lse>
CUTLASS_DEVICE void to_probabilities(Scores& scores, const Scale& scale, bool large, Lse lse_log2) {
  const float scale_log2 = scale.sign * scale.magnitude_log2;
  if (large) {
    // A score within the rounding error of its row's log-sum-exp holds the row's whole weight.
    map_elements(scores, [&](float score, int r, int c) {
      const float exponent = fmaf(score, scale_log2, -lse_log2(r, c));
      return exponent > -2 * FLT_EPSILON * fabsf(lse_log2(r, c)) ? 1 : fast_exp2(exponent);
    });
  } else {
    map_elements(scores, [&](float score, int r, int c) {
      return fast_exp2(fmaf(score, scale_log2, -lse_log2(r, c)));
    });
  }
}

}  // namespace fused_mha
