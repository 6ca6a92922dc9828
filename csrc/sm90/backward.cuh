// Attention backward on Hopper: one kernel for every pass.
//
// A block owns 128 rows of one side, (Q, dO) or (K, V), and streams tiles of the other side past
// them. Either way, with `owned` for Q or K and `owned_value` for dO or V:
//
//   P = exp(owned . streamed^T - lse)        dS = P * (owned_value . streamed_value^T - delta)
//   grad_owned += dS . streamed              dV += P . streamed_value   (if it owns keys)
//
// The producer claims work items and loads the four operands by TMA, each through its own ring of
// full/empty barriers; the row statistics travel with Q. Each consumer warpgroup owns 64 rows. In
// the single pass that makes all three gradients, dQ is the work of `GradQAdder`.
#pragma once

#include "core/results.cuh"
#include "sm90/grad_q.cuh"
#include "sm90/pipeline.cuh"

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
  static_assert(kTiling.owned_stages <= WorkQueue::kMaxStages);

  using GradQ = std::conditional_t<kAddsGradQ, GradQAdder<Element, kTiling>, NoGradQ>;
  static constexpr int kAssistants = GradQ::kCouriers;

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
    typename GradQ::Shared grad_q;
    Statistics statistics[kOwnsKeys ? kTiling.streamed_stages : kTiling.owned_stages];
    StageBarriers<kTiling.owned_stages> owned_barriers;
    StageBarriers<kTiling.owned_value_stages> owned_value_barriers;
    StageBarriers<kTiling.streamed_stages> streamed_barriers;
    StageBarriers<kTiling.streamed_value_stages> streamed_value_barriers;
    WorkQueue queue;

    CUTLASS_DEVICE void init_barriers() {
      owned_barriers.init(kWarps);
      owned_value_barriers.init(kWarps);
      streamed_barriers.init(kWarps);
      streamed_value_barriers.init(kWarps);
      grad_q.init_barriers();
    }
  };

  CUTLASS_DEVICE static void produce(const Arguments& arguments, Shared& shared) {
    const Scheduler& scheduler = arguments.scheduler;
    Loader owned(shared.owned, shared.owned_barriers, arguments.owned);
    Loader owned_value(shared.owned_value, shared.owned_value_barriers, arguments.owned_value);
    Loader streamed(shared.streamed, shared.streamed_barriers, arguments.streamed);
    Loader streamed_value(shared.streamed_value, shared.streamed_value_barriers,
                          arguments.streamed_value);

    int index = blockIdx.x;
    for (unsigned count = 0;; ++count, index = scheduler.claim_after(index)) {
      const Work work = scheduler.work<kOwner, kRows, kColumns>(index);
      if (!work.exists()) return owned.close([&] { shared.queue[count] = work; });

      const auto load_statistics = [&](RowSource queries, int stage, uint64_t* barrier) {
        const RowStatistics& from = arguments.statistics;
        const int64_t start =
            int64_t{scheduler.query_unit<kOwner>(work.item, queries.head)} * from.padded_rows +
            queries.row;
        Statistics& to = shared.statistics[stage];
        cute::SM90_BULK_COPY_G2S::copy(from.lse_log2 + start, barrier, to.lse_log2,
                                       sizeof(to.lse_log2));
        cute::SM90_BULK_COPY_G2S::copy(from.minus_delta + start, barrier, to.minus_delta,
                                       sizeof(to.minus_delta));
        return sizeof(Statistics);
      };

      owned.load(owned_rows(work), [&](int stage, uint64_t* barrier) {
        shared.queue[count] = work;
        return kOwnsKeys ? 0 : load_statistics(owned_rows(work), stage, barrier);
      });
      if constexpr (kMakesGradOwned) owned_value.load(owned_rows(work));
      for (TileWalk walk = work.walk; !walk.done();
           walk.advance(kColumns, scheduler.repeats<kOwner>())) {
        const RowSource rows = streamed_rows(work, walk);
        streamed.load(rows, [&](int stage, uint64_t* barrier) {
          return kOwnsKeys ? load_statistics(rows, stage, barrier) : 0;
        });
        streamed_value.load(rows);
      }
    }
  }

  CUTLASS_DEVICE static void assist(Shared& shared, int index) {
    GradQ::deliver(shared.grad_q, index);
  }

  CUTLASS_DEVICE static void consume(const Arguments& arguments, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const Scale& scale = arguments.scale;
    const Scheduler& scheduler = arguments.scheduler;
    Reader owned(shared.owned, shared.owned_barriers);
    Reader owned_value(shared.owned_value, shared.owned_value_barriers);
    Reader streamed(shared.streamed, shared.streamed_barriers);
    Reader streamed_value(shared.streamed_value, shared.streamed_value_barriers);
    GradQ grad_q(shared.grad_q, arguments.grad_q_sums, warp);
    const Turns<kGroups> turns(group);

    for (unsigned count = 0;; ++count) {
      owned.wait();
      const Work& work = shared.queue[count];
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

      Accumulator<kHeadSize> grad_owned;
      Accumulator<kValueSize> grad_v;
      cute::clear(grad_owned);
      cute::clear(grad_v);

      TileWalk walk = work.walk;
      [[maybe_unused]] const int first_unit =
          scheduler.query_unit<kOwner>(work.item, work.column_head);
      [[maybe_unused]] const int queries = work.visibility.columns;
      const auto step = [&](auto follows_a_step) {
        [[maybe_unused]] Accumulator<kColumns> scores, grad_scores;
        [[maybe_unused]] Operand<Element, kColumns> rounded_probabilities, rounded_grad_scores;
        cute::array<float, kOwnsKeys ? kColumns / 4 : kLaneRows> lse;

        // Shared memory is read before the products start, since they take all its bandwidth.
        streamed.wait();
        if constexpr (kOwnsKeys) {
          const Statistics& statistics = shared.statistics[streamed.stage()];
          if constexpr (kMakesGradOwned) {
            // Starting the product from -delta saves an addition per element, and registers.
            map_elements(grad_scores, [&](float, int, int c) {
              return column_value(statistics.minus_delta, c);
            });
            cute::warpgroup_fence_operand(grad_scores);
          }
          CUTLASS_PRAGMA_UNROLL
          for (int c = 0; c < lse.size(); ++c) lse[c] = column_value(statistics.lse_log2, c);
        } else {
          lse = row_lse;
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
        if constexpr (kOwnsKeys) large = any_large(lse);

        finish_products<kMakesGradOwned ? 1 : 0>(scores);
        if (is_partial(walk.column, kColumns, full)) {
          sign_and_hide(scores, scale, work.visibility, work.first_row + warp * kWarpRows,
                        walk.column);
        }
        to_probabilities<!kOwnsKeys>(scores, lse, large, scale);
        if constexpr (kMakesGradOwned) {
          finish_products<0>(grad_scores);
          if constexpr (!kMakesGradV) streamed_value.release();
          map_elements(grad_scores, [&](float value, int r, int c) {
            return by_row(scores)(r, c) * (kOwnsKeys ? value : value + row_minus_delta[r]);
          });
          to_operand(grad_scores, rounded_grad_scores);
        } else {
          streamed.release();
        }

        const auto start_grad_v = [&] {
          to_operand(scores, rounded_probabilities);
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
          grad_q.send_step(first_unit + walk.repeat, walk.column, queries);
          finish_products<0>(grad_owned);
          streamed.release();
        } else {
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
        walk.advance(kColumns, scheduler.repeats<kOwner>());
      };

      const bool has_steps = !walk.done();
      if (kAddsGradQ && has_steps) step(std::false_type{});
      while (!walk.done()) step(std::true_type{});

      const auto store = [&](auto& gradient, float factor, const Gradient& to) {
        store_gradient<Element>(to, scheduler, work, work.first_row + warp * kWarpRows, 0, gradient,
                                factor);
      };
      if constexpr (kMakesGradOwned) owned_value.release();
      if constexpr (kAddsGradQ) {
        // Storing dV first gives the other warpgroup time to share its last dS.
        store(grad_v, 1, arguments.grad_v);
        if (has_steps) grad_q.finish(owned.tile());
      }
      owned.release();
      if constexpr (kMakesGradOwned) {
        store(grad_owned, scale.value, arguments.grad_owned);
      }
      if constexpr (kMakesGradV && !kAddsGradQ) {
        store(grad_v, 1, arguments.grad_v);
      }
    }
  }
};

}  // namespace fused_mha::sm90
