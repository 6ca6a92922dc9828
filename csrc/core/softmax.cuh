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

/// A row that has seen no key yet must give weights of 0, not exp(-inf + inf).
CUTLASS_DEVICE float or_zero(float reference) { return reference == -INFINITY ? 0 : reference; }

/// What forward knows of its rows after their last tile: the sum of `exp(score - peak)`.
struct RowTotals {
  PerRow<float> peak, sum;

  /// Adds a term to row `r`. Returns the factor by which the others have shrunk.
  CUTLASS_DEVICE float add(int r, float score) {
    const float higher = fmaxf(peak[r], score), factor = __expf(peak[r] - or_zero(higher));
    sum[r] = sum[r] * factor + __expf(score - or_zero(higher));
    peak[r] = higher;
    return factor;
  }
};

/// Turns one tile of scores after another into weights, relative to a reference score.
///
/// Any score of a row can be its reference, as long as no weight overflows. So only the first tile
/// is searched for its maximum. Later tiles are weighed against the reference as it stands, and
/// weighed again in the rare case that their sum shows it to be outgrown.
class OnlineSoftmax {
 public:
  /// Starts new rows from their first tile, which `weigh_first` then takes.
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

  CUTLASS_DEVICE bool is_careful() const { return careful_; }

  template <class Scores, class Weights>
  CUTLASS_DEVICE void weigh_first(Scores& scores, Weights& weights, const Scale& scale) {
    sum_ = careful_ ? weigh_carefully(scores, weights, scale) : weigh(scores, weights, scale);
  }

  /// Takes a further tile. If the reference moves, `output` so far is scaled to match.
  template <class Scores, class Weights, class Fragment>
  CUTLASS_DEVICE void weigh_next(Scores& scores, Weights& weights, Fragment& output,
                                 const Scale& scale) {
    weigh_next(scores, weights, output, scale, false, [] {});
  }

  /// With `is_unfinished`, which needs `!is_careful()`, it first calls `finish_scores()`. In one
  /// block with the exponentials, that work fills the gaps between them.
  template <class Scores, class Weights, class Fragment, class FinishScores>
  CUTLASS_DEVICE void weigh_next(Scores& scores, Weights& weights, Fragment& output,
                                 const Scale& scale, bool is_unfinished,
                                 FinishScores finish_scores) {
    PerRow<float> tile_sum{};
    if (is_unfinished) {
      finish_scores();
      tile_sum = weigh(scores, weights, scale);
    } else if (!careful_) {
      tile_sum = weigh(scores, weights, scale);
    }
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
      totals.peak[r] = __fmul_rn(reference_[r], scale.magnitude);
      totals.sum[r] = quad_reduce(sum_[r], cutlass::plus<float>{});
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

/// Turns signed, masked scores into probabilities. `lse(r, c)` is the base-2 log-sum-exp of an
/// element's query. Kernels that take a bias also give `exact_lse(c)`, to be called for one column
/// after another: the natural ones with their residuals.
template <class Scores, class Lse, class ExactLse>
CUTLASS_DEVICE void to_probabilities(Scores& scores, const Scale& scale, bool large, Lse lse,
                                     ExactLse exact_lse) {
  const auto exponent = [&](float score, int r, int c) {
    return fmaf(score, scale.magnitude_log2, -lse(r, c));
  };
  // With exponentials in both branches, ptxas cannot put them off until after the caller's next
  // wait.
  if (!large) {
    map_elements(scores,
                 [&](float score, int r, int c) { return fast_exp2(exponent(score, r, c)); });
  } else if constexpr (std::is_null_pointer_v<ExactLse>) {
    // A score within the rounding error of its query's log-sum-exp holds the whole weight.
    map_elements(scores, [&](float score, int r, int c) {
      const float x = exponent(score, r, c), power = fast_exp2(x);
      return x > -2 * FLT_EPSILON * fabsf(lse(r, c)) ? 1 : power;
    });
  } else {
    unroll<kColumnsOf<Scores> / 4>([&](int c) {
      const PerRow<float2> exact = exact_lse(c);
      unroll<kLaneRows>([&](int r) {
        float& score = by_row(scores)(r, c);
        const float x = __fmul_rn(score, scale.magnitude) - exact[r].x - exact[r].y;
        score = fast_exp2((x > 0 ? 0 : x) * kLog2E);
      });
    });
  }
}

/// The `exact_lse` of a warp whose queries start at `first`.
template <bool kTakesBias, bool kQueriesAreRows, int kColumns>
CUTLASS_DEVICE auto exact_lse_from(const float2* first) {
  if constexpr (!kTakesBias) {
    return nullptr;
  } else if constexpr (kQueriesAreRows) {
    return [=](int) { return PerRow<float2>{first[lane_row(0)], first[lane_row(1)]}; };
  } else {
    // Lanes hold 32 columns between them, since loads of their own would all be in flight at once.
    return [=, held = float2{}](int c) mutable {
      if (c % 8 == 0) held = first[min(4 * c + int(threadIdx.x % 32), kColumns - 1)];
      const int holder = Lane().column(c % 8);
      const float2 own{__shfl_sync(kWholeWarp, held.x, holder),
                       __shfl_sync(kWholeWarp, held.y, holder)};
      return PerRow<float2>{own, own};
    };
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

}  // namespace fused_mha
