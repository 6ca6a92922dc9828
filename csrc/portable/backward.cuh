// Attention backward on any architecture of `arch/`.
//
// A block owns rows of one side, (Q, dO) or (K, V), and streams tiles of the other. With `owned`
// for Q or K and `owned_value` for dO or V, a tile takes three phases of the `Pipeline`:
//
//   1. P = exp(owned . streamed^T - lse)
//   2. dS = P * (owned_value . streamed_value^T - delta)    dV += P . streamed_value
//   3. grad_owned += dS . streamed                          dQ += dS^T . owned
//
// The right-hand products are for blocks that own keys, and dQ only if there are sums to add it to.
// P and dS pass through shared memory, so that each product can divide its result among the warps
// in its own, nearly square way.
#pragma once

#include "core/results.cuh"
#include "portable/pipeline.cuh"

namespace fused_mha::portable {

template <class Arch, const Tiling& kTiling>
struct Backward {
  using Arguments = BackwardArguments<Source>;
  using Element = typename Arch::Element;
  using Stored = typename Arch::Stored;
  using Feed = Pipeline<Arch, kTiling>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kChunk = kTiling.chunk;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kWarps = kTiling.warps, kThreads = 32 * kWarps;
  static constexpr Owner kOwner = kTiling.owner();
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;

  using ScorePart = WarpPart<kRows, kColumns, kWarps>;
  using GradientPart = WarpPart<kRows, kChunk, kWarps, kStoreColumns>;
  /// A number for each query that a lane has scores of, in each of its row blocks.
  using PerQuery = cute::array<float, kOwnsKeys ? ScorePart::kColumns / 4 : kLaneRows>;
  using Statistic = cute::array<PerQuery, ScorePart::kBlocks>;

  struct Shared {
    typename Feed::template Home<kHeadSize> owned;
    typename Feed::template Home<kValueSize> owned_value;
    typename Feed::Shared feed;
    PaddedTile<Stored, kOwnsKeys ? kRows : 1, kColumns> probabilities;
    PaddedTile<Stored, kRows, kColumns> grad_scores;
  };

  CUTLASS_DEVICE static void run(const Arguments& arguments, Shared& shared) {
    const Scheduler& scheduler = arguments.scheduler;
    Feed feed(shared.feed, scheduler, arguments.owned, arguments.owned_value, arguments.streamed,
              arguments.streamed_value);
    const Work& work = feed.work();
    const Scale& scale = arguments.scale;
    const bool adds_grad_q = kOwnsKeys && arguments.grad_q_sums.data;
    const int warp = cutlass::canonical_warp_idx_sync();
    const ScorePart in_scores(warp);
    const GradientPart in_gradient(warp);

    const auto first_row = [&] { return work.first_row + in_scores.row; };
    const Span full = full_span_of_real_rows(scale, work.visibility, first_row(), ScorePart::kRows);

    TileWalk walk = work.walk;
    if (!walk.done()) {
      feed.template settle<kHeadSize>(kMain, shared.owned);
      feed.template settle<kValueSize>(kValue, shared.owned_value);
      feed.open({kMain, kMain, walk});
    }

    typename GradientPart::Sums grad_owned[kHeadSize / kChunk], grad_v[kValueSize / kChunk];
    unroll<kHeadSize / kChunk>([&](int chunk) { set_zero(grad_owned[chunk]); });
    unroll<kValueSize / kChunk>([&](int chunk) { set_zero(grad_v[chunk]); });

    while (!walk.done()) {
      const Phase first{kMain, kMain, walk}, second{kValue, kValue, walk};
      const Phase third{kMain, adds_grad_q ? kMain : kNone, walk};
      const int unit = scheduler.query_unit<kOwner>(
          work.item, kOwnsKeys ? work.column_head + walk.repeat : work.head);
      const int first_column = walk.column + in_scores.column;
      const int64_t first_statistic = int64_t{unit} * arguments.statistics.padded_rows +
                                      (kOwnsKeys ? first_column : first_row());

      typename ScorePart::Sums scores, grad_scores;
      set_zero(scores);
      const Statistic lse = load(arguments.statistics.lse_log2 + first_statistic);
      feed.template run<kHeadSize, false>(first, second, [&](int chunk, const auto& slot) {
        Arch::template multiply<kChunk, ScorePart::kColumns>(
            Feed::owned(shared.owned, slot, chunk, in_scores.row),
            slot.streamed.from(in_scores.column), scores);
      });
      if (is_partial(first_column, ScorePart::kColumns, full)) {
        unroll<ScorePart::kBlocks>([&](int block) {
          sign_and_hide(scores[block], scale, work.visibility, first_row() + block * kWarpRows,
                        first_column);
        });
      }
      unroll<ScorePart::kBlocks>([&](int block) {
        to_probabilities<!kOwnsKeys>(scores[block], lse[block], any_large(lse[block]), scale);
      });
      if constexpr (kOwnsKeys) round_and_share(scores, shared.probabilities, in_scores);

      // Starting from -delta saves registers, and dV comes first to give that load time.
      const Statistic minus_delta = load(arguments.statistics.minus_delta + first_statistic);
      unroll<ScorePart::kBlocks>([&](int block) {
        map_elements(grad_scores[block],
                     [&](float, int r, int c) { return minus_delta[block][kOwnsKeys ? c : r]; });
      });
      feed.template run<kValueSize, kOwnsKeys>(
          second, Feed::kKeepsTiles ? Phase{} : third, [&](int chunk, const auto& slot) {
            if constexpr (kOwnsKeys) {
              Arch::template multiply<kColumns, GradientPart::kColumns>(
                  shared.probabilities.from(in_gradient.row),
                  slot.streamed.transposed_from(in_gradient.column), grad_v[chunk]);
            }
            Arch::template multiply<kChunk, ScorePart::kColumns>(
                Feed::owned(shared.owned_value, slot, chunk, in_scores.row),
                slot.streamed.from(in_scores.column), grad_scores);
          });
      unroll<ScorePart::kBlocks>([&](int block) {
        map_elements(grad_scores[block], [&](float value, int r, int c) {
          return by_row(scores[block])(r, c) * value;
        });
      });
      round_and_share(grad_scores, shared.grad_scores, in_scores);

      const int first_query = walk.column;
      walk.advance(kColumns, scheduler.repeats<kOwner>());
      const Phase following = walk.done() ? Phase{} : Phase{kMain, kMain, walk};
      feed.template run<kHeadSize, true>(third, following, [&](int chunk, const auto& slot) {
        Arch::template multiply<kColumns, GradientPart::kColumns>(
            shared.grad_scores.from(in_gradient.row),
            slot.streamed.transposed_from(in_gradient.column), grad_owned[chunk]);
        if constexpr (kOwnsKeys) {
          if (adds_grad_q) add_grad_q(arguments, shared, slot, chunk, warp, unit, first_query);
        }
      });
    }

    const GradientPart in_result(threadIdx.x / 32);  // Anew, to hold no registers until here.
    const auto store = [&](auto& sums, int chunk, const Gradient& to, float factor) {
      unroll<GradientPart::kBlocks>([&](int block) {
        store_gradient<Element>(to, scheduler, work,
                                work.first_row + in_result.row + block * kWarpRows,
                                chunk * kChunk + in_result.column, sums[chunk][block], factor);
      });
    };
    unroll<kHeadSize / kChunk>(
        [&](int chunk) { store(grad_owned, chunk, arguments.grad_owned, scale.value); });
    if constexpr (kOwnsKeys) {
      unroll<kValueSize / kChunk>([&](int chunk) { store(grad_v, chunk, arguments.grad_v, 1); });
    }
  }

  CUTLASS_DEVICE static Statistic load(const float* values) {
    Statistic statistic;
    unroll<ScorePart::kBlocks>([&](int block) {
      unroll<PerQuery{}.size()>([&](int i) {
        statistic[block][i] = !kOwnsKeys   ? values[block * kWarpRows + lane_row(i)]
                              : block == 0 ? column_value(values, i)
                                           : statistic[0][i];
      });
    });
    return statistic;
  }

  CUTLASS_DEVICE static void add_grad_q(const Arguments& arguments, Shared& shared,
                                        const typename Feed::Slot& slot, int chunk, int warp,
                                        int unit, int first_query) {
    using Part = WarpPart<kColumns, kChunk, kWarps>;
    const Part part(warp);
    typename Part::Sums sums;
    set_zero(sums);
    Arch::template multiply<kRows, Part::kColumns>(
        shared.grad_scores.transposed_from(part.row),
        Feed::owned_transposed(shared.owned, slot, chunk, part.column), sums);
    const PartialSums& to = arguments.grad_q_sums;
    unroll<Part::kBlocks>([&](int block) {
      const int query = first_query + part.row + block * kWarpRows;
      if (query < to.row_blocks * PartialSums::kBlockRows) {
        add_atomically(sums[block], to.at(0, unit, query, chunk * kChunk + part.column));
      }
    });
  }
};

}  // namespace fused_mha::portable
