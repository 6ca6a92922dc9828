// Attention backward on Hopper: one kernel for every pass.
//
// A block owns 128 rows of one side, (Q, dO) or (K, V), and streams tiles of the other side past
// them. Either way, with `owned` for Q or K and `owned_value` for dO or V:
//
//   P = exp(owned . streamed^T - lse)        dS = P * (owned_value . streamed_value^T - delta)
//   grad_owned += dS . streamed              dV += P . streamed_value   (if it owns keys)
//
// The finder claims work items and loads the owned operands, and the producer the streamed ones: by
// TMA, each through its own ring of full/empty barriers. The row statistics travel with Q. Each
// consumer warpgroup owns 64 rows. In the single pass that makes all three gradients, dQ is the
// work of `GradQAdder`.
//
// A pass for dQ that comes first may make delta = dO . O for itself and the others, since it loads
// dO anyway. O then passes through the ring of K.
//
// In the pass for a bias, each member of a work item is a walk of one step, and dS itself is
// summed.
#pragma once

#include "core/results.cuh"
#include "core/row_sums.cuh"
#include "sm90/bias.cuh"
#include "sm90/grad_q.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct Backward {
  using Arguments = BackwardArguments<TensorMap>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kGroups = kRows / kGroupRows, kWarps = kGroups * kGroupWarps;
  static constexpr Owner kOwner = kTiling.owner();
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  static constexpr bool kMakesGradOwned = kTiling.pass != Pass::kDv;
  static constexpr bool kMakesGradV = kTiling.makes_grad_v();
  static constexpr bool kAddsGradQ = kTiling.pass == Pass::kDqDkDv;
  static constexpr int kTileQueries = kOwnsKeys ? kColumns : kRows;
  static constexpr Variant kVariant = kTiling.variant;
  static constexpr bool kIsScored = kVariant != Variant::kPlain,
                        kMayCap = takes(kVariant, Variant::kSoftcap);
  static constexpr bool kSumsScores = kTiling.pass == Pass::kDbias;
  static constexpr bool kHasBusyProducer = kSumsScores;
  static constexpr bool kMaySumRows = kTiling.pass == Pass::kDq && kVariant == Variant::kAny;
  /// While its products run, no registers are left to prepare a tile.
  static constexpr bool kIsCrowded = kOwnsKeys && kColumns == 128;

  using Bias = StagedBias<Element, kTiling>;
  using Scored = ScoreTile<Element, kOwner, kColumns, kVariant>;

  struct Member : Work {
    int index;  ///< Of its work item.
    bool is_last;
  };
  using Entry = std::conditional_t<kSumsScores, Member, Work>;

  using GradQ = std::conditional_t<kAddsGradQ, GradQAdder<Element, kTiling>, NoGradQ>;
  static constexpr bool kHasAssistants = kAddsGradQ;

  struct alignas(16) Statistics {
    float lse_log2[kTileQueries];
    float minus_delta[kTileQueries];
  };

  struct Shared {
    Tile<Element, kRows, kHeadSize> owned[kTiling.owned_stages];
    Tile<Element, kColumns, kHeadSize> streamed[kTiling.streamed_stages];
    Tile<Element, kColumns, kValueSize> streamed_value[kTiling.streamed_value_stages];
    std::conditional_t<kMakesGradOwned, Tile<Element, kRows, kValueSize>, char>
        owned_value[kTiling.owned_value_stages];
    typename GradQ::Buffers grad_scores;
    typename Bias::Tiles bias;
    typename GradQ::Shared grad_q;
    Statistics statistics[kOwnsKeys ? kTiling.streamed_stages : kTiling.owned_stages];
    StageBarriers<kTiling.owned_stages> owned_barriers;
    StageBarriers<kTiling.owned_value_stages> owned_value_barriers;
    StageBarriers<kTiling.streamed_stages> streamed_barriers;
    StageBarriers<kTiling.streamed_value_stages> streamed_value_barriers;
    typename Bias::Barriers bias_barriers;
    WorkQueue<Entry, kTiling.owned_stages> queue;

    CUTLASS_DEVICE void init_barriers() {
      owned_barriers.init(kWarps);
      owned_value_barriers.init(kWarps);
      streamed_barriers.init(kWarps);
      streamed_value_barriers.init(kWarps);
      bias_barriers.init(kWarps);
      grad_q.init_barriers();
      queue.init_barriers();
    }
  };

  /// What a `Loader` attaches to a tile of queries.
  CUTLASS_DEVICE static auto statistics_of(const Arguments& arguments, Shared& shared,
                                           RowSource queries) {
    return [&, queries](int stage, uint64_t* barrier) {
      const int64_t start = arguments.first_statistic(queries.work, queries.head) + queries.row;
      const RowStatistics& from = arguments.statistics;
      Statistics& to = shared.statistics[stage];
      cute::SM90_BULK_COPY_G2S::copy(from.lse_log2 + start, barrier, to.lse_log2,
                                     sizeof(to.lse_log2));
      cute::SM90_BULK_COPY_G2S::copy(from.minus_delta + start, barrier, to.minus_delta,
                                     sizeof(to.minus_delta));
      return sizeof(Statistics);
    };
  }

  CUTLASS_DEVICE static bool makes_delta(const Arguments& arguments) {
    return kTiling.can_make_delta() && arguments.makes_delta;
  }

  CUTLASS_DEVICE static void find(const Arguments& arguments, Shared& shared) {
    const Scheduler& scheduler = arguments.scheduler;
    const Scoring& scoring = arguments.scoring;
    Loader owned(shared.owned, shared.owned_barriers, arguments.owned);
    Loader owned_value(shared.owned_value, shared.owned_value_barriers, arguments.owned_value);

    unsigned count = 0;
    const auto hand_out = [&](Work& work) {
      shared.queue.publish(count);
      if (takes(kVariant, Variant::kDropout)) scoring.dropout.seed(work);
      const RowSource rows = owned_rows(work);
      if constexpr (kMakesGradOwned && kTiling.owned_value_stages == 1)
        prefetch(shared.owned_value, arguments.owned_value, rows);
      if (makes_delta(arguments)) prefetch(shared.streamed, arguments.out, rows);
      if constexpr (kOwnsKeys) {
        owned.load(rows);
      } else {
        owned.load(rows, statistics_of(arguments, shared, rows));
      }
      if constexpr (kMakesGradOwned) owned_value.load(rows);
      shared.queue.wait_until_nearly_done(count++);
    };

    for (int index = blockIdx.x;; index = scheduler.claim_after(index)) {
      if constexpr (kSumsScores) {
        const BiasScheduler& by_bias = arguments.bias_pass.scheduler;
        if (!by_bias.has(index)) break;
        const Span members = by_bias.members(index);
        for (int member = members.begin; member < members.end; ++member) {
          Member& work = shared.queue.open(count);
          by_bias.find<kRows, kColumns>(scheduler, index, member, work);
          work.index = index;
          work.is_last = member + 1 == members.end;
          if (!work.walk.done() || work.is_last) hand_out(work);
        }
      } else {
        Work& work = shared.queue.open(count);
        scheduler.find_from<kOwner, kRows, kColumns>(index, work);
        if (!work.exists()) break;
        hand_out(work);
      }
    }
    shared.queue.open(count).item = Work::kRunOut;
    shared.queue.publish(count);
    owned.skip();
  }

  CUTLASS_DEVICE static void produce(const Arguments& arguments, Shared& shared) {
    const Scoring& scoring = arguments.scoring;
    Loader streamed(shared.streamed, shared.streamed_barriers, arguments.streamed);
    Loader streamed_value(shared.streamed_value, shared.streamed_value_barriers,
                          arguments.streamed_value);
    typename Bias::Producer bias(shared.bias, shared.bias_barriers, arguments.bias);

    [[maybe_unused]] int bias_index = -1;
    const auto open = [&](const Entry& work) {
      if constexpr (kSumsScores) {
        if (work.index != bias_index)
          bias.load(scoring, work, {work.walk.column | Step::kBiased}, 0);
        bias_index = work.index;
      }
      if (makes_delta(arguments) && !work.walk.done())
        streamed.load(arguments.out, owned_rows(work));
    };
    const auto load = [&](const Work& work, const TileWalk& walk) {
      const Step step = scoring.masks.step<kColumns>(work, walk);
      const RowSource rows = streamed_rows(work, step, walk.repeat);
      if constexpr (kOwnsKeys) {
        streamed.load(rows, statistics_of(arguments, shared, rows));
      } else {
        streamed.load(rows);
      }
      streamed_value.load(rows);
      if (!kSumsScores) bias.load(scoring, work, step, walk.repeat);
    };
    shared.queue.for_each_step(kColumns, arguments.scheduler.repeats(kOwner), open, load);
  }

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
    typename Bias::Consumer bias(shared.bias, shared.bias_barriers);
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
      const Entry& work = shared.queue[count];
      if (!work.exists()) break;
      if constexpr (kMakesGradOwned) owned_value.wait();

      const Span full = full_span_of_real_rows(scale, work.visibility,
                                               work.first_row + group * kGroupRows, kGroupRows);

      [[maybe_unused]] PerRow<float> row_lse, row_minus_delta;
      bool large = false;
      if constexpr (!kOwnsKeys) {
        const Statistics& statistics = shared.statistics[owned.stage()];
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
        [[maybe_unused]] const Statistics& statistics =
            shared.statistics[kOwnsKeys ? streamed.stage() : 0];
        if constexpr (kOwnsKeys) {
          if constexpr (kMakesGradOwned) {
            // Starting the product from -delta saves an addition per element, and registers.
            map_elements(grad_scores, [&](float, int, int c) {
              return column_value(statistics.minus_delta, c);
            });
            cute::warpgroup_fence_operand(grad_scores);
          }
          if constexpr (kIsScored) {  // These lack the registers, and read a column when it is due.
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
        turns.wait();
        start_product<Start::kFromZero>(owned.tile().rows_of(group), streamed.tile().view(),
                                        scores);
        streamed_value.wait();
        if constexpr (kMakesGradOwned) {
          start_product<kOwnsKeys ? Start::kFromAccumulator : Start::kFromZero>(
              owned_value.tile().rows_of(group), streamed_value.tile().view(), grad_scores);
        }
        turns.pass();
        if constexpr (kOwnsKeys && !kIsScored) large = any_large(column_lse);
        if (!kIsCrowded) tile.prepare(full);

        // The softcap's slope goes into dP - delta at once, as no registers are free to hold it.
        const auto take_grad_probabilities = [&] {
          finish_products<0>(grad_scores);
          if constexpr (!kMakesGradV) streamed_value.release();
          if (!kAddsGradQ && walk.last()) give_back_owned();
          tile.drop(grad_scores, [&](int, int c) {
            return kOwnsKeys ? column_value(statistics.minus_delta, c) : 0;
          });
          if constexpr (!kOwnsKeys) {
            map_elements(grad_scores,
                         [&](float value, int r, int) { return value + row_minus_delta[r]; });
          }
        };
        finish_products<kMakesGradOwned ? 1 : 0>(scores);
        if (!kMakesGradOwned && walk.last()) give_back_owned();
        if constexpr (kMakesGradOwned && kMayCap) take_grad_probabilities();
        [[maybe_unused]] const bool sums_rows = kMaySumRows && arguments.row_sums.data;
        const int64_t first_query =
            kOwnsKeys
                ? arguments.first_statistic(work, work.column_head + walk.repeat) + place.column()
                : arguments.first_statistic(work, work.head) + work.first_row + warp * kWarpRows;
        const auto lse = [&](int r, int c) {
          return !kOwnsKeys  ? row_lse[r]
                 : kIsScored ? column_value(statistics.lse_log2, c)
                             : column_lse[c];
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
          streamed.release();
          unroll<kColumns / 2>(
              [&](int i) { grad_bias(i) = fmaf(scores(i), grad_scores(i), grad_bias(i)); });
        } else if constexpr (kMakesGradOwned) {
          unroll<kColumns / 2>([&](int i) { grad_scores(i) *= scores(i); });
          if (sums_rows)
            add_row_sums(arguments, work, warp * kWarpRows, place.column(), 0, scores, grad_scores);
          to_operand(grad_scores, rounded_grad_scores);
        } else {
          streamed.release();
        }

        const auto start_grad_v = [&] {
          to_operand(scores, rounded_probabilities);
          tile.drop(rounded_probabilities);
          start_product<Start::kFromAccumulator>(rounded_probabilities,
                                                 streamed_value.tile().transposed(), grad_v);
        };
        const auto start_grad_owned = [&] {
          start_product<Start::kFromAccumulator>(rounded_grad_scores, streamed.tile().transposed(),
                                                 grad_owned);
        };
        // These orders of the products are the ones that fit the registers.
        if constexpr (kAddsGradQ) {
          [[maybe_unused]] Accumulator<kPanelChannels> grad_q_part;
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

      const auto store = [&](auto& gradient, const Gradient& to) {
        store_gradient<Element>(to, scheduler, work, warp * kWarpRows, 0, gradient);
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
