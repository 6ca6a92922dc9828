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
// in its own, nearly square way. The pass for a bias has no third phase, and sums dS itself.
#pragma once

#include "core/results.cuh"
#include "core/row_sums.cuh"
#include "portable/pipeline.cuh"

namespace fused_mha::portable {

template <class Arch, class Element, const Tiling& kTiling>
struct Backward {
  using Arguments = BackwardArguments<Source>;
  using Stored = typename Arch::Stored;
  static constexpr bool kIsSplit = kTiling.is_split;
  static constexpr int kParts = kPartsOf<Element, kIsSplit>;
  using Feed = Pipeline<Arch, kTiling, kParts>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kChunk = kTiling.chunk;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kWarps = kTiling.warps, kThreads = 32 * kWarps, kResidents = kTiling.blocks;
  static constexpr Owner kOwner = kTiling.owner();
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  static constexpr Variant kVariant = kTiling.variant;
  static constexpr bool kMayDrop = takes(kVariant, Variant::kDropout),
                        kSumsScores = kTiling.pass == Pass::kDbias;

  static constexpr bool kMaySumRows = kTiling.pass == Pass::kDq && kVariant == Variant::kAny;

  /// Each strip of a split operand is a product of its own, so wide ones pay where they fit.
  static constexpr bool kHasWideStrips =
      kSumsScores || (kIsSplit && kRows * kColumns >= kWarps * kWarpRows * kStoreColumns);
  using ScorePart = WarpPart<kRows, kColumns, kWarps, kHasWideStrips ? kStoreColumns : 16>;
  using Left = SharedOperand<Arch, kRows, kColumns, ScorePart::kColumns, kParts, kIsSplit>;
  using Scored = ScoreTile<Element, kOwner, ScorePart::kColumns, kVariant, kTiling.hurries_bias()>;
  using GradientPart = WarpPart<kRows, kChunk, kWarps, kStoreColumns>;
  /// A number for each query that a lane has scores of, in each of its row blocks.
  using PerQuery = cute::array<float, kOwnsKeys ? ScorePart::kColumns / 4 : kLaneRows>;
  using Statistic = cute::array<PerQuery, ScorePart::kBlocks>;

  struct Shared {
    typename Feed::template Home<kHeadSize> owned;
    typename Feed::template Home<kValueSize> owned_value;
    typename Feed::Shared feed;
    std::conditional_t<kOwnsKeys, Left, char> probabilities;
    std::conditional_t<kSumsScores, char, Left> grad_scores;
  };

  CUTLASS_DEVICE static void run(const Arguments& arguments, Shared& shared) {
    if constexpr (kSumsScores) {
      sum_scores(arguments, shared);
    } else {
      make_gradients(arguments, shared);
    }
  }

 private:
  template <class Find>
  CUTLASS_DEVICE static Feed open_work(const Arguments& arguments, Shared& shared, Find find) {
    return Feed(shared.feed, arguments.owned, arguments.owned_value, arguments.streamed,
                arguments.streamed_value, [&](Work& work) {
                  find(work);
                  if (kMayDrop && work.exists()) arguments.scoring.dropout.seed(work);
                });
  }

  CUTLASS_DEVICE static void make_gradients(const Arguments& arguments, Shared& shared) {
    const Scheduler& scheduler = arguments.scheduler;
    Feed feed = open_work(arguments, shared, [&](Work& work) {
      scheduler.find<kOwner, kRows, kColumns>(blockIdx.x, work);
    });
    const Work& work = feed.work();
    if (!work.exists()) return;
    const bool adds_grad_q = kTiling.pass == Pass::kDqDkDv && arguments.grad_q_sums.data;
    const int warp = cutlass::canonical_warp_idx_sync();
    const GradientPart in_gradient(warp);

    TileWalk walk = work.walk;
    const auto first_phase = [&] {
      return Phase{kMain, kMain, arguments.scoring.masks.step<kColumns>(work, walk), walk.repeat};
    };
    if (!walk.done()) {
      feed.template settle<kHeadSize>(kMain, shared.owned);
      feed.template settle<kValueSize>(kValue, shared.owned_value);
      feed.open(first_phase());
    }

    typename GradientPart::Sums grad_owned[kHeadSize / kChunk], grad_v[kValueSize / kChunk];
    unroll<kHeadSize / kChunk>([&](int chunk) { set_zero(grad_owned[chunk]); });
    unroll<kValueSize / kChunk>([&](int chunk) { set_zero(grad_v[chunk]); });

    while (!walk.done()) {
      const Step step = arguments.scoring.masks.step<kColumns>(work, walk);
      const Phase third{kMain, adds_grad_q ? kMain : kNone, step, walk.repeat};
      typename ScorePart::Sums grad_scores;
      make_grad_scores(
          arguments, shared, feed, warp, step, walk.repeat, 0, Feed::kKeepsTiles ? Phase{} : third,
          grad_scores, [&](int chunk, const auto& slot) {
            if constexpr (kOwnsKeys)
              shared.probabilities.multiply_into(grad_v[chunk], slot.streamed, in_gradient);
          });
      const ScorePart part(warp);
      unroll<ScorePart::kBlocks>([&](int block) {
        shared.grad_scores.write(grad_scores[block],
                                 streamed_factors(arguments.split.streamed, work, walk.repeat,
                                                  step.column() + part.column),
                                 part.row + block * kWarpRows, part.column, [](auto&) {});
      });

      walk.advance(kColumns, scheduler.repeats(kOwner));
      const Phase following = walk.done() ? Phase{} : first_phase();
      feed.template run<kHeadSize, true>(third, following, [&](int chunk, const auto& slot) {
        shared.grad_scores.multiply_into(grad_owned[chunk], slot.streamed, in_gradient);
        if constexpr (kTiling.pass == Pass::kDqDkDv) {
          if (adds_grad_q) add_grad_q(arguments, shared, slot, chunk, warp, third);
        }
      });
    }

    const GradientPart in_result(threadIdx.x / 32);  // Anew, to hold no registers until here.
    const auto store = [&](auto& sums, int chunk, const Gradient& to,
                           ChannelFactors::Tensor summed) {
      const int channel = chunk * kChunk + in_result.column;
      unroll<GradientPart::kBlocks>([&](int block) {
        if constexpr (kIsSplit)
          restore_channels<kOwner>(sums[chunk][block], arguments.split, summed, work, channel);
        store_gradient<Element>(to, scheduler, work, in_result.row + block * kWarpRows, channel,
                                sums[chunk][block]);
      });
    };
    unroll<kHeadSize / kChunk>([&](int chunk) {
      store(grad_owned, chunk, arguments.grad_owned,
            kOwnsKeys ? ChannelFactors::kQ : ChannelFactors::kK);
    });
    if constexpr (kOwnsKeys) {
      unroll<kValueSize / kChunk>(
          [&](int chunk) { store(grad_v, chunk, arguments.grad_v, ChannelFactors::kValue); });
    }
  }

  CUTLASS_DEVICE static void sum_scores(const Arguments& arguments, Shared& shared) {
    static_assert(!kTiling.resident);
    const BiasScheduler& by_bias = arguments.bias_pass.scheduler;
    const int warp = cutlass::canonical_warp_idx_sync();
    const Span members = by_bias.members(blockIdx.x);
    typename ScorePart::Sums total, grad_scores;
    set_zero(total);
    constexpr int kAtOnce = kTiling.items_at_once();
    for (int first = members.begin; first < members.end; first += kAtOnce) {
      __syncthreads();
      Feed feed = open_work(arguments, shared, [&](Work& work) {
        const int member = min(first + int(threadIdx.x), members.end - 1);
        by_bias.find<kRows, kColumns>(arguments.scheduler, blockIdx.x, member, work);
      });
      const auto step_of = [&](int item) {
        return arguments.scoring.masks.step<kColumns>(feed.work(item), feed.work(item).walk);
      };
      // A bit for each item that has a step to come.
      uint32_t left = __ballot_sync(kWholeWarp, lane_index() < min(kAtOnce, members.end - first) &&
                                                    !feed.work(lane_index()).walk.done());
      const auto next_phase = [&] {
        const int item = __ffs(left) - 1;
        return left ? Phase{kMain, kMain, step_of(item), 0, item} : Phase{};
      };
      feed.open(next_phase());
      while (left) {
        const int item = __ffs(left) - 1;
        left &= left - 1;
        make_grad_scores(arguments, shared, feed, warp, step_of(item), 0, item, next_phase(),
                         grad_scores, nullptr);
        unroll<ScorePart::kBlocks>([&](int block) {
          unroll<ScorePart::kColumns / 2>([&](int i) { total[block](i) += grad_scores[block](i); });
        });
      }
    }
    const ScorePart part(warp);
    unroll<ScorePart::kBlocks>([&](int block) {
      store_bias_gradient<Element, kRows, kColumns>(
          arguments, blockIdx.x, shared.feed.items[0].work, part.row + block * kWarpRows,
          part.column, total[block]);
    });
  }

  /// The first two phases. Blocks that own keys call `add_grad_v(chunk, slot)` in the second.
  template <class AddGradV>
  CUTLASS_DEVICE static void make_grad_scores(const Arguments& arguments, Shared& shared,
                                              Feed& feed, int warp, Step step, int repeat, int item,
                                              const Phase& following,
                                              typename ScorePart::Sums& grad_scores,
                                              AddGradV add_grad_v) {
    const Scoring& scoring = arguments.scoring;
    const Work& work = feed.work(item);
    const ScorePart part(warp);
    const Phase first{kMain, kMain, step, repeat, item}, second{kValue, kValue, step, repeat, item};
    const int64_t first_query =
        kOwnsKeys ? arguments.first_statistic(work, work.column_head + repeat) + step.column() +
                        part.column
                  : arguments.first_statistic(work, work.head) + work.first_row + part.row;

    typename ScorePart::Sums scores;
    set_zero(scores);
    const Statistic lse = load(arguments.statistics.lse_log2 + first_query);
    feed.template run<kHeadSize, false>(first, second, [&](int chunk, const auto& slot) {
      add_chunk<Arch, kChunk, kHeadSize>(Feed::owned(shared.owned, slot, chunk, part.row),
                                         slot.streamed.from(part.column), scores);
    });
    [[maybe_unused]] const SplitFactors& split = arguments.split;
    const auto columns = [&](const RowFactors& factors) {
      return streamed_factors(factors, work, repeat, step.column() + part.column);
    };
    const auto unscale_part = [&](auto& sums, const RowFactors& owned, const RowFactors& streamed) {
      unroll<ScorePart::kBlocks>([&](int block) {
        unscale(sums[block], owned_factors(owned, work, part.row + block * kWarpRows),
                columns(streamed));
      });
    };
    if constexpr (kIsSplit) unscale_part(scores, split.owned, split.streamed);

    // Afterwards `scores` holds what dP - delta is multiplied by.
    const Span full = full_span_of_real_rows(scoring.scale, work.visibility,
                                             work.first_row + part.row, ScorePart::kRows);
    const bool sums_rows = kMaySumRows && arguments.row_sums.data;
    LaneBits kept[ScorePart::kBlocks];
    unroll<ScorePart::kBlocks>([&](int block) {
      const int row = part.row + block * kWarpRows;
      Scored tile(scoring, work, {step.word + part.column}, repeat, row);
      tile.prepare(full);
      auto& values = scores[block];
      typename Scored::Scores slopes;
      if (tile.caps()) tile.cap(values, [&](float slope, int i) { slopes(i) = slope; });
      tile.add_and_hide(values, [] {});
      const float2* const exact =
          arguments.statistics.exact_lse + first_query + (kOwnsKeys ? 0 : block * kWarpRows);
      to_probabilities(
          values, scoring.scale, any_large(lse[block]),
          [&](int r, int c) { return lse[block][kOwnsKeys ? c : r]; },
          exact_lse_from<takes(kVariant, Variant::kBias), !kOwnsKeys, ScorePart::kColumns>(exact));
      if constexpr (kOwnsKeys) {
        shared.probabilities.write(values, columns(split.streamed_value), row, part.column,
                                   [&](auto& operand) { tile.drop(operand); });
      }
      if (tile.caps() && !kSumsScores && !sums_rows)
        unroll<ScorePart::kColumns / 2>([&](int i) { values(i) *= slopes(i); });
      kept[block] = tile.kept();
    });

    // Starting from -delta saves registers, and dV comes first to give that load time.
    const auto set_to_minus_delta = [&](auto unless) {
      const Statistic minus_delta = load(arguments.statistics.minus_delta + first_query);
      unroll<ScorePart::kBlocks>([&](int block) {
        replace_unless(grad_scores[block], unless(block),
                       [&](int r, int c) { return minus_delta[block][kOwnsKeys ? c : r]; });
      });
    };
    if constexpr (kIsSplit) {
      set_zero(grad_scores);
    } else {
      set_to_minus_delta([](int) { return LaneBits{}; });
    }
    feed.template run<kValueSize, kOwnsKeys>(second, following, [&](int chunk, const auto& slot) {
      if constexpr (kOwnsKeys) add_grad_v(chunk, slot);
      add_chunk<Arch, kChunk, kValueSize>(Feed::owned(shared.owned_value, slot, chunk, part.row),
                                          slot.streamed.from(part.column), grad_scores);
    });
    if constexpr (kIsSplit) {
      unscale_part(grad_scores, split.owned_value, split.streamed_value);
      const Statistic minus_delta = load(arguments.statistics.minus_delta + first_query);
      unroll<ScorePart::kBlocks>([&](int block) {
        map_elements(grad_scores[block], [&](float value, int r, int c) {
          return value + minus_delta[block][kOwnsKeys ? c : r];
        });
      });
    }
    if (kMayDrop && scoring.dropout.is_on())
      set_to_minus_delta([&](int block) { return kept[block]; });
    static_assert(ScorePart::kAcross <= RowSums::kPartsPerSplit);
    unroll<ScorePart::kBlocks>([&](int block) {
      finish_grad_scores<kMaySumRows>(
          arguments, work, part.row + block * kWarpRows, step.column() + part.column,
          part.column / ScorePart::kColumns, scores[block], grad_scores[block]);
    });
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
                                        const Phase& phase) {
    using Part = WarpPart<kColumns, kChunk, kWarps>;
    const Part part(warp);
    typename Part::Sums sums;
    set_zero(sums);
    multiply<Arch, kRows, Part::kColumns>(
        shared.grad_scores.tile.transposed_from(part.row),
        Feed::owned_transposed(shared.owned, slot, chunk, part.column), sums);
    const Work& work = shared.feed.items[0].work;
    const int unit = arguments.scheduler.query_unit(work.item, work.column_head + phase.repeat);
    unroll<Part::kBlocks>([&](int block) {
      const int query = phase.row + part.row + block * kWarpRows;
      if (query < work.visibility.columns) {
        add_atomically(sums[block], arguments.grad_q_sums.at(0, unit, work.statistics_row + query,
                                                             chunk * kChunk + part.column));
      }
    });
  }
};

}  // namespace fused_mha::portable
