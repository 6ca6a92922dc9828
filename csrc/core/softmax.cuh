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

/// Turns one tile of scores after another into weights, relative to a reference score.
///
/// Any score of a row can be its reference, as long as no weight overflows. So only the first tile
/// is searched for its maximum. Later tiles are weighed against the reference as it stands, and
/// weighed again in the rare case that their sum shows it to be outgrown.
class OnlineSoftmax {
 public:
  /// Starts new rows from their first tile. `weigh_first` then takes the same tile.
  template <class Scores>
  CUTLASS_DEVICE void begin(Scores& scores, const Scale& scale) {
    set_reference({row_max(scores, 0), row_max(scores, 1)}, scale);
  }

  /// Starts new rows with no tile. `weigh_next` then takes all of them.
  CUTLASS_DEVICE void begin_empty() {
    reference_.fill(-INFINITY);
    sum_.fill(0);
    careful_ = true;
  }

  template <class Scores, class Weights>
  CUTLASS_DEVICE void weigh_first(Scores& scores, Weights& weights, const Scale& scale) {
    sum_ = careful_ ? weigh_carefully(scores, weights, scale) : weigh(scores, weights, scale);
  }

  /// Takes a further tile. If the reference moves, `output` so far is scaled to match.
  template <class Scores, class Weights, class Fragment>
  CUTLASS_DEVICE void weigh_next(Scores& scores, Weights& weights, Fragment& output,
                                 const Scale& scale) {
    PerRow<float> tile_sum{};
    if (!careful_) tile_sum = weigh(scores, weights, scale);
    if (__any_sync(kWholeWarp, careful_ || tile_sum[0] + tile_sum[1] > kMaxLaneSum)) {
      PerRow<float> reference, factor;
      CUTLASS_PRAGMA_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        reference[r] = fmaxf(reference_[r], row_max(scores, r));
        factor[r] = fast_exp2((reference_[r] - or_zero(reference[r])) * scale.magnitude_log2);
        sum_[r] *= factor[r];
      }
      map_elements(output, [&](float value, int r, int) { return value * factor[r]; });
      set_reference(reference, scale);
      tile_sum = weigh_carefully(scores, weights, scale);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) sum_[r] += tile_sum[r];
  }

  CUTLASS_DEVICE RowTotals totals(const Scale& scale) const {
    RowTotals totals;
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const float sum = quad_reduce(sum_[r], cutlass::plus<float>{});
      totals.inverse_sum[r] = sum == 0 ? 0 : __fdividef(1, sum);
      totals.lse[r] = reference_[r] * scale.magnitude + __logf(sum);
    }
    return totals;
  }

 private:
  /// Bounds every weight, well inside float16's range.
  static constexpr float kMaxLaneSum = 4096;

  template <class Scores>
  CUTLASS_DEVICE static float row_max(Scores& scores, int r) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    return quad_reduce(lane_reduce(scores, r, larger), larger);
  }

  /// A row that has seen no key yet must give weights of 0, not exp(-inf + inf).
  CUTLASS_DEVICE static float or_zero(float reference) {
    return reference == -INFINITY ? 0 : reference;
  }

  CUTLASS_DEVICE void set_reference(PerRow<float> reference, const Scale& scale) {
    reference_ = reference;
    const float size = fmaxf(fabsf(reference[0]), fabsf(reference[1])) * scale.magnitude_log2;
    careful_ = __any_sync(kWholeWarp, size > kLargeOffset);
  }

  template <class Scores, class Weights>
  CUTLASS_DEVICE PerRow<float> weigh(Scores& scores, Weights& weights, const Scale& scale) const {
    return exponentiate(scores, weights, [&](float score, int r) {
      return fmaf(score, scale.magnitude_log2, -reference_[r] * scale.magnitude_log2);
    });
  }

  /// Right for any reference, however large, and for rows that have none yet.
  template <class Scores, class Weights>
  CUTLASS_DEVICE PerRow<float> weigh_carefully(Scores& scores, Weights& weights,
                                               const Scale& scale) const {
    return exponentiate(scores, weights, [&](float score, int r) {
      return (score - or_zero(reference_[r])) * scale.magnitude_log2;
    });
  }

  /// Leaves `scores` as they are, and returns this lane's share of each row's sum.
  template <class Scores, class Weights, class Exponent>
  CUTLASS_DEVICE static PerRow<float> exponentiate(Scores& scores, Weights& weights,
                                                   Exponent exponent) {
    Accumulator<kColumnsOf<Scores>> powers;
    map_elements(powers,
                 [&](float, int r, int c) { return fast_exp2(exponent(by_row(scores)(r, c), r)); });
    to_operand(powers, weights);
    const cutlass::plus<float> add;
    return {lane_reduce(powers, 0, add), lane_reduce(powers, 1, add)};
  }

  PerRow<float> reference_;
  PerRow<float> sum_;  // This lane's share.
  bool careful_;       // Some reference in the warp is large or still -inf.
};

/// Turns signed, masked scores into probabilities. `lse_log2` holds the base-2 log-sum-exp of each
/// of this lane's queries, which are its rows or its columns.
template <bool kQueriesAreRows, class Scores, size_t kQueries>
CUTLASS_DEVICE void to_probabilities(Scores& scores, const cute::array<float, kQueries>& lse_log2,
                                     bool large, const Scale& scale) {
  const auto lse = [&](int r, int c) { return lse_log2[kQueriesAreRows ? r : c]; };
  const auto exponent = [&](float score, int r, int c) {
    return fmaf(score, scale.magnitude_log2, -lse(r, c));
  };
  // With exponentials in both branches, ptxas cannot put them off until after the caller's next
  // wait.
  if (large) {
    // A score within the rounding error of its query's log-sum-exp holds the whole weight.
    map_elements(scores, [&](float score, int r, int c) {
      const float x = exponent(score, r, c), power = fast_exp2(x);
      return x > -2 * FLT_EPSILON * fabsf(lse(r, c)) ? 1 : power;
    });
  } else {
    map_elements(scores,
                 [&](float score, int r, int c) { return fast_exp2(exponent(score, r, c)); });
  }
}

/// Whether any lane has a large offset.
template <size_t kQueries>
CUTLASS_DEVICE bool any_large(const cute::array<float, kQueries>& lse_log2) {
  float size = 0;
  CUTLASS_PRAGMA_UNROLL
  for (float lse : lse_log2) size = fmaxf(size, fabsf(lse));
  return __any_sync(kWholeWarp, size > kLargeOffset);
}

/// Applies the scale's sign and hides what is not visible, for a tile that `is_partial`. With an
/// unusual sign every tile counts as partial: see `full_span`.
template <class Scores>
CUTLASS_DEVICE void sign_and_hide(Scores& scores, const Scale& scale, const Visibility& visibility,
                                  int first_row, int first_column) {
  if (scale.sign != 1)
    map_elements(scores, [&](float score, int, int) { return score * scale.sign; });
  hide(scores, visibility, first_row, first_column);
}

/// The columns where `count` rows from `first_row` on can do without `sign_and_hide`.
CUTLASS_DEVICE Span full_span(const Scale& scale, const Visibility& visibility, int first_row,
                              int count) {
  return scale.sign == 1 ? visibility.seen_by_all(first_row, count) : Span{0, 0};
}

/// The same for backward, which masks padding rows too: their probabilities may overflow.
CUTLASS_DEVICE Span full_span_of_real_rows(const Scale& scale, const Visibility& visibility,
                                           int first_row, int count) {
  Span full = full_span(scale, visibility, first_row, count);
  if (first_row + count > visibility.rows) full.end = 0;
  return full;
}

}  // namespace fused_mha
