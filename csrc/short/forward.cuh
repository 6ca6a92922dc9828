// Attention forward for keys that fit one tile. See `short/steps.cuh`.
#pragma once

#include "short/steps.cuh"

namespace fused_mha::few_keys {

template <class Arch, const Tiling& kTiling>
struct Forward {
  using Arguments = ForwardArguments<Source>;
  using Element = typename Arch::Element;
  using Loads = Feed<Arch, kTiling>;

  static constexpr int kThreads = kTiling.threads(), kBlocks = kTiling.blocks;
  static constexpr int kKeys = kTiling.columns, kValueSize = kTiling.value_size;

  struct Shared {
    typename Loads::Stage stages[kTiling.stages];
  };

  static const void* function() { return reinterpret_cast<const void*>(short_kernel<Forward>); }

  CUTLASS_DEVICE static void run(const Arguments& arguments, const Steps& steps, Shared& shared) {
    const Scale& scale = arguments.scoring.scale;
    const int row = cutlass::canonical_warp_idx_sync() * kWarpRows;
    Scorer<Arch, kTiling> scorer(arguments.scoring, arguments.scheduler.sequences, row);
    Loads feed(shared.stages, {arguments.q, arguments.k, arguments.v, arguments.v},
               arguments.scheduler, steps);
    feed.for_each_step([&](Work& work, const auto& stage, bool) {
      if (work.first_row + row >= work.stored_rows) return;
      WarpSums<kWarpRows, kKeys> scores;
      const auto tile = scorer.score(work, stage, scores, [](float, int) {});

      OnlineSoftmax softmax;
      cute::array<Operand<Element, kKeys>, 1> weights;
      softmax.begin(scores[0], scale);
      softmax.weigh_first(scores[0], weights[0], scale);
      tile.drop(weights[0]);

      WarpSums<kWarpRows, kValueSize> output;
      set_zero(output);
      Arch::template multiply<kKeys, kValueSize>(weights, stage.values[0].transposed_from(0),
                                                 output);
      store_output<Element>(
          arguments.out, work, row, output[0],
          close_rows<kTiling.variant>(arguments, work, row, softmax.totals(scale)));
    });
  }
};

}  // namespace fused_mha::few_keys
