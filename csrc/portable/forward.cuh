// Attention forward on any architecture of `arch/`.
//
// Each warp owns whole rows of the block's queries. A key tile takes two phases of the `Pipeline`:
// K for the scores, then V for the output. The weights stay in registers if the architecture can
// multiply from there, and otherwise pass through shared memory.
#pragma once

#include "core/results.cuh"
#include "portable/pipeline.cuh"

namespace fused_mha::portable {

template <class Arch, const Tiling& kTiling>
struct Forward {
  using Arguments = ForwardArguments<Source>;
  using Element = typename Arch::Element;
  using Stored = typename Arch::Stored;
  using Feed = Pipeline<Arch, kTiling>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kChunk = kTiling.chunk;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kThreads = 32 * kTiling.warps;
  static constexpr int kOwnRows = kRows / kTiling.warps, kBlocks = kOwnRows / kWarpRows;
  /// The accumulators leave no register for what can be read or worked out again.
  static constexpr bool kIsCrowded = kBlocks > 1 && kValueSize > 64;

  struct Shared {
    typename Feed::template Home<kHeadSize> q;
    typename Feed::Shared feed;
    PaddedTile<Stored, Arch::kChains ? 1 : kRows, kColumns> weights;
    Span full[kTiling.warps];
  };

  CUTLASS_DEVICE static void run(const Arguments& arguments, Shared& shared) {
    Feed feed(shared.feed, arguments.scheduler, arguments.q, arguments.q, arguments.k, arguments.v);
    const Work& work = feed.work();
    const Scale& scale = arguments.scale;
    const int warp = kIsCrowded ? threadIdx.x / 32 : cutlass::canonical_warp_idx_sync();
    const int own_row = warp * kOwnRows;
    const auto first_row = [&] { return work.first_row + own_row; };
    const Span full = full_span(scale, work.visibility, first_row(), kOwnRows);
    if (kIsCrowded && threadIdx.x % 32 == 0) shared.full[warp] = full;

    TileWalk walk = work.walk;
    if (!walk.done()) {
      feed.template settle<kHeadSize>(kMain, shared.q);
      feed.open({kMain, kMain, walk});
    }

    WarpSums<kOwnRows, kValueSize> output;
    set_zero(output);
    OnlineSoftmax softmax[kBlocks];
    unroll<kBlocks>([&](int block) { softmax[block].begin_empty(); });

    while (!walk.done()) {
      const Phase keys{kMain, kMain, walk}, values{kValue, kNone, walk};

      WarpSums<kOwnRows, kColumns> scores;
      set_zero(scores);
      feed.template run<kHeadSize, false>(keys, values, [&](int chunk, const auto& slot) {
        Arch::template multiply<kChunk, kColumns>(Feed::owned(shared.q, slot, chunk, own_row),
                                                  slot.streamed.from(0), scores);
      });

      cute::array<Operand<Stored, kColumns>, kBlocks> weights;
      if (is_partial(walk.column, kColumns, kIsCrowded ? shared.full[warp] : full)) {
        unroll<kBlocks>([&](int block) {
          sign_and_hide(scores[block], scale, work.visibility, first_row() + block * kWarpRows,
                        walk.column);
        });
      }
      unroll<kBlocks>([&](int block) {
        softmax[block].weigh_next(scores[block], weights[block], output[block], scale);
        if constexpr (!Arch::kChains) {
          share(weights[block], shared.weights, own_row + block * kWarpRows, 0);
        }
      });

      walk.advance(kColumns);
      const Phase following = walk.done() ? Phase{} : Phase{kMain, kMain, walk};
      feed.template run<kValueSize, true>(values, following, [&](int chunk, const auto& slot) {
        const auto add = [&](const auto& left) {
          Arch::template multiply<kColumns, kChunk>(left, slot.streamed.transposed_from(0), output,
                                                    chunk * kChunk);
        };
        if constexpr (Arch::kChains) {
          add(weights);
        } else {
          add(shared.weights.from(own_row));
        }
      });
    }

    unroll<kBlocks>([&](int block) {
      store_output<Element>(arguments, work, first_row() + block * kWarpRows, output[block],
                            softmax[block].totals(scale));
    });
  }
};

}  // namespace fused_mha::portable
