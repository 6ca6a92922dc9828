// Attention forward on any architecture of `arch/`.
//
// Each warp owns whole rows of the block's queries. A key tile takes two phases of the `Pipeline`:
// K for the scores, then V for the output. The weights stay in registers if the architecture can
// multiply from there, and otherwise pass through shared memory.
#pragma once

#include "core/results.cuh"
#include "core/score_tile.cuh"
#include "portable/pipeline.cuh"

namespace fused_mha::portable {

template <class Arch, class Element, const Tiling& kTiling>
struct Forward {
  using Arguments = ForwardArguments<Source>;
  using Stored = typename Arch::Stored;
  static constexpr bool kIsSplit = kTiling.is_split;
  static constexpr int kParts = kPartsOf<Element, kIsSplit>;
  using Feed = Pipeline<Arch, kTiling, kParts>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kChunk = kTiling.chunk;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kThreads = 32 * kTiling.warps, kResidents = kTiling.blocks;
  static constexpr int kOwnRows = kRows / kTiling.warps, kBlocks = kOwnRows / kWarpRows;
  static constexpr Variant kVariant = kTiling.variant;
  /// The accumulators leave no register for what can be read or worked out again.
  static constexpr bool kIsCrowded = kBlocks > 1 && kValueSize > 64;

  struct Shared {
    typename Feed::template Home<kHeadSize> q;
    typename Feed::Shared feed;
    Parts<Stored, Arch::kChains ? 1 : kRows, kColumns, kParts> weights;
    Span full[kTiling.warps];
  };

  CUTLASS_DEVICE static void run(const Arguments& arguments, Shared& shared) {
    const Scoring& scoring = arguments.scoring;
    const Scale& scale = scoring.scale;
    Feed feed(shared.feed, arguments.q, arguments.q, arguments.k, arguments.v, [&](Work& work) {
      arguments.scheduler.find<Owner::kQueries, kRows, kColumns>(blockIdx.x, work);
      if (takes(kVariant, Variant::kDropout) && work.exists()) scoring.dropout.seed(work);
    });
    const Work& work = feed.work();
    if (!work.exists()) return;
    const int warp = kIsCrowded ? threadIdx.x / 32 : cutlass::canonical_warp_idx_sync();
    const int own_row = warp * kOwnRows;
    const Span full = full_span(scale, work.visibility, work.first_row + own_row, kOwnRows);
    if (kIsCrowded && threadIdx.x % 32 == 0) shared.full[warp] = full;

    TileWalk walk = work.walk;
    Step place{};
    if (!walk.done()) {
      feed.template settle<kHeadSize>(kMain, shared.q);
      place = scoring.masks.step<kColumns>(work, walk);
      feed.open({kMain, kMain, place});
    }

    WarpSums<kOwnRows, kValueSize> output;
    set_zero(output);
    OnlineSoftmax softmax[kBlocks];
    unroll<kBlocks>([&](int block) { softmax[block].begin_empty(); });

    while (!walk.done()) {
      const Phase keys{kMain, kMain, place}, values{kValue, kNone, place};

      WarpSums<kOwnRows, kColumns> scores;
      set_zero(scores);
      feed.template run<kHeadSize, false>(keys, values, [&](int chunk, const auto& slot) {
        add_chunk<Arch, kChunk, kHeadSize>(Feed::owned(shared.q, slot, chunk, own_row),
                                           slot.streamed.from(0), scores);
      });
      [[maybe_unused]] const SplitFactors& split = arguments.split;
      if constexpr (kIsSplit) {
        unroll<kBlocks>([&](int block) {
          unscale(scores[block], owned_factors(split.owned, work, own_row + block * kWarpRows),
                  streamed_factors(split.streamed, work, 0, place.column()));
        });
      }

      cute::array<cute::array<Operand<Stored, kColumns>, kBlocks>, kParts> weights;
      [[maybe_unused]] PerRow<float> factors[kBlocks];
      const Span own_full = kIsCrowded ? shared.full[warp] : full;
      const auto score = [&](int block) {
        ScoreTile<Element, Owner::kQueries, kColumns, kVariant, kTiling.hurries_bias()> tile(
            scoring, work, place, 0, own_row + block * kWarpRows);
        tile.prepare(own_full);
        tile.apply(scores[block], [] {});
        return tile;
      };
      // One rare branch for all blocks keeps the plain loop short.
      if (kVariant == Variant::kPlain &&
          __builtin_expect(place.is(Step::kHides) || is_partial(place.column(), kColumns, own_full),
                           0)) {
        unroll<kBlocks>(score);
      }
      unroll<kBlocks>([&](int block) {
        const auto weigh = [&](auto& operand) {
          if constexpr (kVariant == Variant::kPlain) {
            softmax[block].weigh_next(scores[block], operand, output[block], scale);
          } else {
            const auto tile = score(block);
            softmax[block].weigh_next(scores[block], operand, output[block], scale);
            tile.drop(operand);
          }
        };
        if constexpr (kIsSplit) {
          Operand<float, kColumns> whole;
          weigh(whole);
          factors[block] = split_operand<kParts>(
              whole, streamed_factors(split.streamed_value, work, 0, place.column()),
              weights[0][block], weights[kParts - 1][block]);
        } else {
          weigh(weights[0][block]);
        }
        if constexpr (!Arch::kChains) {
          unroll<kParts>([&](int part) {
            share(weights[part][block], shared.weights.parts[part], own_row + block * kWarpRows, 0);
          });
        }
      });

      walk.advance(kColumns);
      if (!walk.done()) place = scoring.masks.step<kColumns>(work, walk);
      const Phase following = walk.done() ? Phase{} : Phase{kMain, kMain, place};
      feed.template run<kValueSize, true>(values, following, [&](int chunk, const auto& slot) {
        const auto add = [&](const auto& left) {
          const auto right = slot.streamed.transposed_from(0);
          if constexpr (kIsSplit) {
            add_split_product<Arch, kColumns, kChunk>(left, right, output, chunk * kChunk,
                                                      [&](int block) { return factors[block]; });
          } else {
            multiply<Arch, kColumns, kChunk>(left, right, output, chunk * kChunk);
          }
        };
        if constexpr (Arch::kChains) {
          add(weights);
        } else {
          add(shared.weights.from(own_row));
        }
      });
    }

    unroll<kBlocks>([&](int block) {
      const int row = own_row + block * kWarpRows;
      if constexpr (kIsSplit)
        restore_channels<Owner::kQueries>(output[block], arguments.split, ChannelFactors::kValue,
                                          work, 0);
      store_output<Element>(
          arguments.out, work, row, output[block],
          close_rows<kVariant>(arguments, work, row, softmax[block].totals(scale)));
    });
  }
};

}  // namespace fused_mha::portable
