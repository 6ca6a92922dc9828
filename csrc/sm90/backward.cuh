// Attention backward on Hopper: one kernel for every pass.
//
// A block owns 128 rows of one side, (Q, dO) or (K, V), and streams tiles of the other side past
// them. Either way, with `owned` for Q or K and `owned_value` for dO or V:
//
//   P = exp(owned . streamed^T - lse)        dS = P * (owned_value . streamed_value^T - delta)
//   grad_owned += dS . streamed              dV += P . streamed_value   (if it owns keys)
//
// The producer claims work items and loads the four operands by TMA, each through its own ring of
// full/empty barriers; the row statistics travel with Q. Each of two consumer warpgroups owns 64
// rows. In the single pass that also makes dQ, they exchange dS through two shared buffers guarded
// by `grad_scores_ready`, each multiplies out half of dS^T . K, and each warp adds its part to the
// float32 sums in global memory with a bulk reduction.
#pragma once

#include "core/softmax.cuh"
#include "core/store.cuh"
#include "host/kernel.h"
#include "sm90/pipeline.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct Backward {
  using Arguments = BackwardArguments;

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
  static_assert(!kAddsGradQ || kColumns * kHeadSize == kGroups * kGroupRows * kPanelChannels,
                "each warpgroup takes one 64 x 64 part of a dQ tile");

  struct alignas(16) Statistics {
    float lse_log2[kTileQueries];
    float minus_delta[kTileQueries];
  };

  /// A buffer that the pass does not need shrinks to a sliver.
  template <bool kNeeded, int kTileRows, int kChannels>
  using TileIf = std::conditional_t<kNeeded, Tile<Element, kTileRows, kChannels>, char>;

  struct Shared {
    Tile<Element, kRows, kHeadSize> owned[kTiling.owned_stages];
    Tile<Element, kColumns, kHeadSize> streamed[kTiling.streamed_stages];
    Tile<Element, kColumns, kValueSize> streamed_value[kTiling.streamed_value_stages];
    TileIf<kMakesGradOwned, kRows, kValueSize> owned_value[kTiling.owned_value_stages];
    TileIf<kAddsGradQ, kRows, kColumns> grad_scores[2];
    alignas(16) float grad_q[kWarps][kAddsGradQ ? PartialSums::kBlockFloats : 1];
    Statistics statistics[kOwnsKeys ? kTiling.streamed_stages : kTiling.owned_stages];
    StageBarriers<kTiling.owned_stages> owned_barriers;
    StageBarriers<kTiling.owned_value_stages> owned_value_barriers;
    StageBarriers<kTiling.streamed_stages> streamed_barriers;
    StageBarriers<kTiling.streamed_value_stages> streamed_value_barriers;
    cutlass::arch::ClusterBarrier grad_scores_ready[2];
    WorkQueue queue;

    CUTLASS_DEVICE void init_barriers() {
      owned_barriers.init(kWarps);
      owned_value_barriers.init(kWarps);
      streamed_barriers.init(kWarps);
      streamed_value_barriers.init(kWarps);
      for (auto& barrier : grad_scores_ready) barrier.init(kWarps);
    }
  };

  /// The index of a query head in the statistics and in the sums of dQ.
  CUTLASS_DEVICE static int query_unit(const Scheduler& scheduler, int item, int head) {
    return item * scheduler.heads() * scheduler.repeats<kOwner>() + head;
  }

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
            int64_t{query_unit(scheduler, work.item, queries.head)} * from.padded_rows + queries.row;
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

  CUTLASS_DEVICE static void consume(const Arguments& arguments, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const Scheduler& scheduler = arguments.scheduler;
    Reader owned(shared.owned, shared.owned_barriers);
    Reader owned_value(shared.owned_value, shared.owned_value_barriers);
    Reader streamed(shared.streamed, shared.streamed_barriers);
    Reader streamed_value(shared.streamed_value, shared.streamed_value_barriers);
    cutlass::PipelineState<2> exchange;
    const Turns<kGroups> turns(group);

    for (unsigned count = 0;; ++count) {
      owned.wait();
      const Work& work = shared.queue[count];
      if (!work.exists()) break;
      if constexpr (kMakesGradOwned) owned_value.wait();

      // Padding rows are masked too: their probabilities are not small, and may overflow.
      const int group_row = work.first_row + group * kGroupRows;
      Span full = work.visibility.seen_by_all(group_row, kGroupRows);
      if (group_row + kGroupRows > work.visibility.rows) full.end = 0;

      PerRow<float> row_lse, row_minus_delta;
      bool large = false;
      if constexpr (!kOwnsKeys) {
        const Statistics& statistics = shared.statistics[owned.stage()];
        large = any_large(statistics.lse_log2 + warp * kWarpRows, kWarpRows);
        CUTLASS_PRAGMA_UNROLL
        for (int r = 0; r < kLaneRows; ++r) {
          row_lse[r] = statistics.lse_log2[warp * kWarpRows + lane_row(r)];
          row_minus_delta[r] = statistics.minus_delta[warp * kWarpRows + lane_row(r)];
        }
      }

      Accumulator<kHeadSize> grad_owned;
      Accumulator<kValueSize> grad_v;
      cute::clear(grad_owned);
      cute::clear(grad_v);

      for (TileWalk walk = work.walk; !walk.done();
           walk.advance(kColumns, scheduler.repeats<kOwner>())) {
        const Statistics& statistics = shared.statistics[kOwnsKeys ? streamed.stage() : 0];
        Accumulator<kColumns> scores, grad_scores;
        Operand<Element, kColumns> rounded_probabilities, rounded_grad_scores;

        streamed.wait();
        if constexpr (kMakesGradOwned && kOwnsKeys) {
          // Starting the product from -delta saves an addition per element.
          map_elements(grad_scores,
                       [&](float, int, int c) { return column_value(statistics.minus_delta, c); });
          cute::warpgroup_fence_operand(grad_scores);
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
        if constexpr (kOwnsKeys) large = any_large(statistics.lse_log2, kColumns);

        finish_products<kMakesGradOwned ? 1 : 0>(scores);
        to_probabilities(scores, arguments.scale, large, [&](int r, int c) {
          return kOwnsKeys ? column_value(statistics.lse_log2, c) : row_lse[r];
        });
        if (is_partial(walk, kColumns, full)) {
          hide(scores, work.visibility, work.first_row + warp * kWarpRows, walk.column, 0);
        }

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
        if constexpr (kMakesGradV) {
          to_operand(scores, rounded_probabilities);
          start_product<Start::kFromAccumulator>(rounded_probabilities,
                                                 streamed_value.tile().transposed(), grad_v);
        }
        if constexpr (kAddsGradQ) {
          // Both warpgroups have read this buffer's last contents: they have since filled the other.
          store_operand(rounded_grad_scores, shared.grad_scores[exchange.index()], warp);
          cutlass::arch::fence_view_async_shared();
          __syncwarp();
          if (cute::elect_one_sync()) shared.grad_scores_ready[exchange.index()].arrive();
        }
        if constexpr (kMakesGradOwned) {
          start_product<Start::kFromAccumulator>(rounded_grad_scores, streamed.tile().transposed(),
                                                 grad_owned);
        }

        const auto finish_step = [&](auto running) {
          if constexpr (kMakesGradV) {
            finish_products<running + kMakesGradOwned>(grad_v);
            streamed_value.release();
          }
          if constexpr (kMakesGradOwned) {
            finish_products<running>(grad_owned);
            streamed.release();
          }
        };
        if constexpr (kAddsGradQ) {
          // The warpgroups divide a dQ tile by queries if it has two panels of them, else by channels.
          const int query_panel = kColumns > kPanelChannels ? group : 0;
          const int channel_panel = group - query_panel;
          Accumulator<kPanelChannels> grad_q;
          shared.grad_scores_ready[exchange.index()].wait(exchange.phase());
          start_product<Start::kFromZero>(
              shared.grad_scores[exchange.index()].template transposed<kPanelChannels>(query_panel),
              owned.tile().template transposed<kPanelChannels>(channel_panel), grad_q);
          ++exchange;
          finish_step(cute::_1{});
          const int unit = query_unit(scheduler, work.item, work.column_head + walk.repeat);
          const int query = walk.column + (query_panel * kGroupWarps + warp % kGroupWarps) * kWarpRows;
          finish_products<0>(grad_q);
          if (query < work.visibility.columns) {
            add_to_sums(grad_q, shared.grad_q[warp],
                        arguments.grad_q_sums.block(0, unit, query, channel_panel));
          }
        } else {
          finish_step(cute::_0{});
        }
      }

      owned.release();
      if constexpr (kMakesGradOwned) {
        owned_value.release();
        store(arguments, work, warp, grad_owned, arguments.scale.value, arguments.grad_owned);
      }
      if constexpr (kMakesGradV) store(arguments, work, warp, grad_v, 1, arguments.grad_v);
    }
    // Shared memory must outlast the reductions that read it.
    if constexpr (kAddsGradQ) cute::tma_store_wait<0>();
  }

  /// Adds a warp's block to `sums` in the background, by way of the warp's own `staging`.
  CUTLASS_DEVICE static void add_to_sums(const Accumulator<kPanelChannels>& block, float* staging,
                                         float* sums) {
#ifdef DIRECT_RED
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < 32; i += 4) atomicAdd(reinterpret_cast<float4*>(sums) + 8 * i + lane_index(), float4{block(i), block(i+1), block(i+2), block(i+3)});
#else
    cute::tma_store_wait<0>();
    __syncwarp();
    store_blocks(block, staging);
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (cute::elect_one_sync()) {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                   :
                   : "l"(sums), "r"(cute::cast_smem_ptr_to_uint(staging)),
                     "n"(PartialSums::kBlockFloats * sizeof(float))
                   : "memory");
      cute::tma_store_arrive();
    }
#endif
  }

  template <class Fragment>
  CUTLASS_DEVICE static void store(const Arguments& arguments, const Work& work, int warp,
                                   Fragment& gradient, float factor, const Gradient& to) {
    const int row = work.first_row + warp * kWarpRows;
    if (to.sums.data) {
      const int unit = work.item * arguments.scheduler.heads() + work.head;
      if (row < to.destination.rows) store_blocks(gradient, to.sums.block(work.split, unit, row));
    } else {
      store_rows<Element>(gradient, {factor, factor}, to.destination,
                          {work.outer, work.batch, work.head, row, 0});
    }
  }
};

}  // namespace fused_mha::sm90
