// Attention backward on Hopper: one kernel for every pass.
//
// A block owns 128 rows of one side, (Q, dO) or (K, V), and streams tiles of the other side past
// them. Either way, with `owned` for Q or K and `owned_value` for dO or V:
//
//   P = exp(owned . streamed^T - lse)        dS = P * (owned_value . streamed_value^T - delta)
//   grad_owned += dS . streamed              dV += P . streamed_value   (if it owns keys)
//
// Each consumer warpgroup owns 64 rows. In the single pass that makes all three gradients, dQ is
// the work of `GradQAdder`. A pass for dQ that comes first may make delta = dO . O for itself and
// the others, since it loads dO anyway. In the pass for a bias, each member of a work item is a
// walk of one step, and dS itself is summed.
#pragma once

#include "core/results.cuh"
#include "core/row_sums.cuh"
#include "sm90/backward_loads.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct Backward : BackwardLoads<Element, kTiling> {
  using Loads = BackwardLoads<Element, kTiling>;
  using Loads::kMakesGradOwned, Loads::kAddsGradQ, Loads::kSumsScores;
  using Loads::kOwner, Loads::kOwnsKeys, Loads::kVariant, Loads::kIsSplit;
  using Loads::kRows, Loads::kColumns, Loads::kHeadSize, Loads::kValueSize, Loads::kGroups;
  using Arguments = typename Loads::Arguments;
  using Shared = typename Loads::Shared;
  using GradQ = typename Loads::GradQ;

  static constexpr bool kHasAssistants = kAddsGradQ;
  static constexpr bool kMakesGradV = kTiling.makes_grad_v();
  static constexpr bool kMayCap = takes(kVariant, Variant::kSoftcap);
  static constexpr bool kMaySumRows = kTiling.pass == Pass::kDq && kVariant == Variant::kAny;
  /// Starting dP from -delta saves an addition per element, and registers.
  static constexpr bool kStartsFromDelta = kOwnsKeys && !kIsSplit;
  static constexpr bool kHoldsColumnLse = kStartsFromDelta && kVariant == Variant::kPlain;
  /// While its products run, no registers are left to prepare a tile.
  static constexpr bool kIsCrowded = kOwnsKeys && kColumns == 128;
  /// Channels of a split product that registers are left for.
  static constexpr int kSplitChunk = kHeadSize == 128 && !kOwnsKeys ? 128 : 64;

  using Scored = ScoreTile<Element, kOwner, kColumns, kVariant>;

  /// Completes this lane's `minus_delta`, here and for the later passes.
  template <class GradOut, class Out>
  CUTLASS_DEVICE static void subtract_delta(const Arguments& arguments, const Work& work, int warp,
                                            GradOut& grad_out, Out& out,
                                            PerRow<float>& minus_delta) {
    const Lane lane;
    const float share = takes(kVariant, Variant::kDropout) ? 1 / arguments.scoring.dropout.gain : 1;
    float* const stored = arguments.statistics.minus_delta +
                          arguments.first_statistic(work, work.head) + work.first_row;
    unroll<kLaneRows>([&](int r) {
      const int row = warp * kWarpRows + lane.row(r);
      minus_delta[r] -= share * dot_rows(grad_out, out, row);
      cutlass::arch::global_store<float, sizeof(float)>(
          minus_delta[r], stored + row,
          lane.column(0) == 0 && work.first_row + row < work.visibility.rows);
    });
  }

  CUTLASS_DEVICE static void assist(Shared& shared, int index) {
    GradQ::deliver(shared.grad_q, index);
  }

  CUTLASS_DEVICE static void consume(const Arguments& arguments, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const Scoring& scoring = arguments.scoring;
    const Scale& scale = scoring.scale;
    typename Loads::Bias::Consumer bias(shared.bias, shared.bias_barriers);
    const Scheduler& scheduler = arguments.scheduler;
    Reader owned(shared.owned, shared.owned_barriers);
    Reader owned_value(shared.owned_value, shared.owned_value_barriers);
    Reader streamed(shared.streamed, shared.streamed_barriers);
    Reader streamed_value(shared.streamed_value, shared.streamed_value_barriers);
    GradQ grad_q(shared.grad_scores, shared.grad_q, arguments.grad_q_sums, warp);
    const Turns<kGroups> turns(group);
    [[maybe_unused]] Accumulator<kColumns> grad_bias;
    cute::clear(grad_bias);

    for (unsigned count = 0;; ++count) {
      owned.wait();
      const auto& work = shared.queue[count];
      if (!work.exists()) break;
      if constexpr (kMakesGradOwned) owned_value.wait();

      const Span full = full_span_of_real_rows(scale, work.visibility,
                                               work.first_row + group * kGroupRows, kGroupRows);

      [[maybe_unused]] PerRow<float> row_lse, row_minus_delta;
      bool large = false;
      if constexpr (!kOwnsKeys) {
        const auto& statistics = shared.statistics[owned.stage()];
        CUTLASS_PRAGMA_UNROLL
        for (int r = 0; r < kLaneRows; ++r) {
          row_lse[r] = statistics.lse_log2[warp * kWarpRows + lane_row(r)];
          row_minus_delta[r] = statistics.minus_delta[warp * kWarpRows + lane_row(r)];
        }
        large = any_large(row_lse);
      }
      if constexpr (kTiling.can_make_delta()) {
        if (arguments.makes_delta && !work.walk.done()) {
          streamed.wait();
          subtract_delta(arguments, work, warp, owned_value.tile(), streamed.tile(),
                         row_minus_delta);
          __syncwarp();
          streamed.release();
        }
      }
      [[maybe_unused]] PerRow<float> row_factors, value_row_factors;
      if constexpr (kIsSplit) {
        row_factors = owned_factors(arguments.split.owned, work, warp * kWarpRows);
        value_row_factors = owned_factors(arguments.split.owned_value, work, warp * kWarpRows);
      }
      // After an item's last scores, only the single pass needs its owned tiles.
      const auto give_back_owned = [&] {
        if constexpr (kMakesGradOwned) owned_value.give_back();
        owned.give_back();
      };

      Accumulator<kHeadSize> grad_owned;
      Accumulator<kValueSize> grad_v;
      cute::clear(grad_owned);
      cute::clear(grad_v);

      TileWalk walk = work.walk;
      [[maybe_unused]] const int first_unit = scheduler.query_unit(work.item, work.column_head);
      [[maybe_unused]] const int first_row = work.statistics_row,
                                 end_row = first_row + work.visibility.columns;
      const auto step = [&](auto follows_a_step) __attribute__((always_inline)) {
        [[maybe_unused]] Accumulator<kColumns> scores, grad_scores;
        [[maybe_unused]] Operand<Element, kColumns> rounded_probabilities, rounded_grad_scores;
        [[maybe_unused]] cute::array<float, kColumns / 4> column_lse;

        const Step place = scoring.masks.step<kColumns>(work, walk);
        Scored tile(scoring, work, place, walk.repeat, warp * kWarpRows);
        if (kIsCrowded) tile.prepare(full);

        // Shared memory is read before the products start, since they take all its bandwidth.
        streamed.wait();
        [[maybe_unused]] const auto& statistics =
            shared.statistics[kOwnsKeys ? streamed.stage() : 0];
        [[maybe_unused]] const auto& factors = shared.factors[streamed.stage()];
        if constexpr (kOwnsKeys) {
          if constexpr (kMakesGradOwned && kStartsFromDelta) {
            map_elements(grad_scores, [&](float, int, int c) {
              return column_value(statistics.minus_delta, c);
            });
            cute::warpgroup_fence_operand(grad_scores);
          }
          if constexpr (!kHoldsColumnLse) {  // For want of registers, a column is read when due.
            cute::array<float, cute::ceil_div(kColumns, 32)> some;
            unroll<cute::ceil_div(kColumns, 32)>([&](int i) {
              some[i] = statistics.lse_log2[min(32 * i + lane_index(), kColumns - 1)];
            });
            large = any_large(some);
          } else {
            unroll<kColumns / 4>(
                [&](int c) { column_lse[c] = column_value(statistics.lse_log2, c); });
          }
        }
        const int own = kIsSplit ? group + unknown_zero(walk.remaining) : group;
        turns.wait();
        start_scores<Start::kFromZero>(owned.tile(), own, streamed.tile(), scores);
        streamed_value.wait();
        if constexpr (kMakesGradOwned) {
          start_scores<kStartsFromDelta ? Start::kFromAccumulator : Start::kFromZero>(
              owned_value.tile(), own, streamed_value.tile(), grad_scores);
        }
        turns.pass();
        if constexpr (kHoldsColumnLse) large = any_large(column_lse);
        if (!kIsCrowded) tile.prepare(full);

        // The softcap's slope goes into dP - delta at once, as no registers are free to hold it.
        const auto take_grad_probabilities = [&] {
          finish_products<0>(grad_scores);
          if constexpr (!kMakesGradV) streamed_value.release();
          if (!kAddsGradQ && walk.last()) give_back_owned();
          if constexpr (kIsSplit) unscale(grad_scores, value_row_factors, factors.value);
          const auto minus_delta = [&](int r, int c) {
            return kOwnsKeys ? column_value(statistics.minus_delta, c) : row_minus_delta[r];
          };
          tile.drop(grad_scores,
                    [&](int r, int c) { return kStartsFromDelta ? minus_delta(r, c) : 0; });
          if constexpr (!kStartsFromDelta) {
            map_elements(grad_scores,
                         [&](float value, int r, int c) { return value + minus_delta(r, c); });
          }
        };
        finish_products<kMakesGradOwned ? 1 : 0>(scores);
        if (!kMakesGradOwned && walk.last()) give_back_owned();
        if constexpr (kIsSplit) unscale(scores, row_factors, factors.main);
        if constexpr (kMakesGradOwned && kMayCap) take_grad_probabilities();
        [[maybe_unused]] const bool sums_rows = kMaySumRows && arguments.row_sums.data;
        const int64_t first_query =
            kOwnsKeys
                ? arguments.first_statistic(work, work.column_head + walk.repeat) + place.column()
                : arguments.first_statistic(work, work.head) + work.first_row + warp * kWarpRows;
        const auto lse = [&](int r, int c) {
          return !kOwnsKeys        ? row_lse[r]
                 : kHoldsColumnLse ? column_lse[c]
                                   : column_value(statistics.lse_log2, c);
        };
        if (tile.only_adds_bias() && !large) {
          // In one block with the exponentials, the additions fill the gaps between them.
          bias.template add_16_bits<kSumsScores>(scoring, scores, warp);
          to_probabilities(scores, scale, false, lse, nullptr);
        } else {
          if (tile.caps()) {
            tile.cap(scores, [&](float slope, int i) {
              if constexpr (kMakesGradOwned && !kSumsScores)
                grad_scores(i) *= sums_rows ? 1 : slope;
            });
          }
          tile.add_and_hide(scores, [&] { bias.template add<kSumsScores>(scoring, scores, warp); });
          to_probabilities(scores, scale, large, lse,
                           exact_lse_from<takes(kVariant, Variant::kBias), !kOwnsKeys, kColumns>(
                               arguments.statistics.exact_lse + first_query));
        }

        if constexpr (kMakesGradOwned && !kMayCap) take_grad_probabilities();
        if constexpr (kSumsScores) {
          __syncwarp();
          streamed.release();
          unroll<kColumns / 2>(
              [&](int i) { grad_bias(i) = fmaf(scores(i), grad_scores(i), grad_bias(i)); });
        } else if constexpr (kMakesGradOwned) {
          finish_grad_scores<kMaySumRows>(arguments, work, warp * kWarpRows, place.column(), 0,
                                          scores, grad_scores);
          to_operand(grad_scores, rounded_grad_scores);
        } else if constexpr (!kIsSplit) {
          streamed.release();
        }

        [[maybe_unused]] SplitProduct<kColumns, std::min(kValueSize, kSplitChunk)> split_v;
        [[maybe_unused]] SplitProduct<kColumns, std::min(kHeadSize, kSplitChunk)> split_owned;
        const auto start_grad_v = [&] {
          to_operand(scores, rounded_probabilities);
          tile.drop(rounded_probabilities);
          if constexpr (kIsSplit) {
            split_v.take(rounded_probabilities, factors.value);
            split_v.start(streamed_value.tile());
          } else {
            start_product<Start::kFromAccumulator>(rounded_probabilities,
                                                   streamed_value.tile().transposed(), grad_v);
          }
        };
        const auto start_grad_owned = [&] {
          if constexpr (kIsSplit) {
            split_owned.start(streamed.tile());
          } else {
            start_product<Start::kFromAccumulator>(rounded_grad_scores,
                                                   streamed.tile().transposed(), grad_owned);
          }
        };
        // These orders of the products are the ones that fit the registers.
        if constexpr (kAddsGradQ) {
          [[maybe_unused]] typename GradQ::Part grad_q_part;
          grad_q.share(rounded_grad_scores, follows_a_step);
          start_grad_v();
          if constexpr (follows_a_step) grad_q.start(owned.tile(), grad_q_part);
          start_grad_owned();
          grad_q.open_parcel();
          finish_products<1>(grad_v);
          streamed_value.release();
          if constexpr (follows_a_step) grad_q.stage(grad_q_part);
          grad_q.send_step(first_unit + walk.repeat, first_row + place.column(), end_row);
          finish_products<0>(grad_owned);
          streamed.release();
        } else if constexpr (kIsSplit && !kSumsScores) {
          if constexpr (kMakesGradV) start_grad_v();
          if constexpr (kMakesGradOwned) split_owned.take(rounded_grad_scores, factors.main);
          if constexpr (kMakesGradV) {
            split_v.finish(streamed_value.tile(), grad_v);
            streamed_value.release();
          }
          if constexpr (kMakesGradOwned) {
            start_grad_owned();
            split_owned.finish(streamed.tile(), grad_owned);
          }
          streamed.release();
        } else if constexpr (!kSumsScores) {
          if constexpr (kMakesGradOwned) start_grad_owned();
          if constexpr (kMakesGradV) start_grad_v();
          if constexpr (kMakesGradOwned) {
            finish_products<kMakesGradV ? 1 : 0>(grad_owned);
            streamed.release();
          }
          if constexpr (kMakesGradV) {
            finish_products<0>(grad_v);
            streamed_value.release();
          }
        }
        walk.advance(kColumns, scheduler.repeats(kOwner));
      };

      const bool has_steps = !walk.done();
      if (kAddsGradQ && has_steps) step(std::false_type{});
      if (kSumsScores && has_steps) step(std::true_type{});
      while (!kSumsScores && !walk.done()) step(std::true_type{});

      if constexpr (kIsSplit && !kSumsScores) {
        const SplitFactors& split = arguments.split;
        restore_channels<kOwner>(grad_owned, split,
                                 kOwnsKeys ? ChannelFactors::kQ : ChannelFactors::kK, work, 0);
        restore_channels<kOwner>(grad_v, split, ChannelFactors::kValue, work, 0);
      }
      const auto store = [&](auto& gradient, const Gradient& to) {
        auto&& stored = storable(gradient);
        store_gradient<Element>(to, scheduler, work, warp * kWarpRows, 0, stored);
      };
      if (!kAddsGradQ && !has_steps) give_back_owned();
      if constexpr (kAddsGradQ) {
        owned_value.give_back();
        // Storing dV first gives the other warpgroup time to share its last dS.
        store(grad_v, arguments.grad_v);
        if (has_steps) grad_q.finish(owned.tile());
        owned.give_back();
      }
      owned.advance();
      owned_value.advance();
      if constexpr (kSumsScores) {
        if (!work.is_last) continue;
        bias.discard(scoring);
        store_bias_gradient<Element, kRows, kColumns>(arguments, work.index, work, warp * kWarpRows,
                                                      0, grad_bias);
        cute::clear(grad_bias);
      } else if constexpr (kMakesGradOwned) {
        store(grad_owned, arguments.grad_owned);
      }
      if constexpr (kMakesGradV && !kAddsGradQ) {
        store(grad_v, arguments.grad_v);
      }
    }
  }
};

}  // namespace fused_mha::sm90
