// Attention backward for keys that fit one tile, in one kernel. See `short/steps.cuh`.
//
// A warp has whole rows of scores, so it makes their softmax again, and delta from P and dP. It
// reads neither the output nor the log-sum-exp. It finishes its queries' dQ, and leaves P and dS in
// shared memory. After a barrier, each warp makes dK and dV for 16 keys.
#pragma once

#include "short/steps.cuh"

namespace fused_mha::few_keys {

template <class Arch, const Tiling& kTiling>
struct Backward {
  /// K and V are the owned side.
  using Arguments = BackwardArguments<Source>;
  using Element = typename Arch::Element;
  using Loads = Feed<Arch, kTiling>;

  static constexpr int kThreads = kTiling.threads(), kBlocks = kTiling.blocks;
  static constexpr int kRows = kTiling.rows, kKeys = kTiling.columns;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr bool kMaySumScores = takes(kTiling.variant, Variant::kBias);
  /// Registers are left only for the rounded probabilities while dP is made.
  static constexpr bool kIsCrowded = kTiling.accumulates && kKeys > 64;
  static_assert(!kIsCrowded || (kTiling.variant == Variant::kPlain && !kTiling.is_split));

  struct Shared {
    typename Loads::Stage stages[kTiling.stages];
    PaddedTile<Element, kRows, kKeys> probabilities, grad_scores;
  };

  static const void* function() {
    return reinterpret_cast<const void*>(short_kernel<Backward, BackwardExtras>);
  }

  CUTLASS_DEVICE static void run(const Arguments& arguments, const Steps& steps,
                                 const BackwardExtras& extras, Shared& shared) {
    const Scheduler& scheduler = arguments.scheduler;
    const int row = cutlass::canonical_warp_idx_sync() * kWarpRows;
    Scorer<Arch, kTiling> scorer(arguments.scoring, scheduler.sequences, row);
    Loads feed(
        shared.stages,
        {arguments.streamed, arguments.owned, arguments.owned_value, arguments.streamed_value},
        scheduler, steps);
    WarpSums<kWarpRows, kHeadSize> grad_k;
    WarpSums<kWarpRows, kValueSize> grad_v;
    Accumulator<kKeys> grad_bias;
    set_zero(grad_k);
    set_zero(grad_v);
    cute::clear(grad_bias);

    feed.for_each_step([&](Work& work, const auto& stage, bool is_last) {
      const auto &v = stage.values[0], &grad_out = stage.values[1];
      WarpSums<kWarpRows, kKeys> scores, grad_scores;
      [[maybe_unused]] Accumulator<kKeys> slopes;
      const auto tile =
          scorer.score(work, stage, scores, [&](float slope, int i) { slopes(i) = slope; });
      Accumulator<kKeys> probabilities;
      PerRow<float> minus_delta =
          normalise(arguments.scoring, extras, work, row, scores[0], probabilities);
      cute::array<Operand<Element, kKeys>, 1> operand;
      to_operand(probabilities, operand[0]);
      tile.drop(operand[0]);
      share(operand[0], shared.probabilities, row, 0);

      set_zero(grad_scores);
      Arch::template multiply<kValueSize, kKeys>(grad_out.from(row), v.from(0), grad_scores);
      tile.drop(grad_scores[0], [](int, int) { return 0.0f; });
      if constexpr (kIsCrowded) {
        unroll<kKeys / 4>([&](int i) {
          const float2 pair = widen<Element>(cute::recast<uint32_t>(operand[0])(i));
          probabilities(2 * i) = pair.x;
          probabilities(2 * i + 1) = pair.y;
        });
      }
      unroll<kLaneRows>([&](int r) {
        float sum = 0;
        unroll<kKeys / 4>([&](int c) {
          sum = fmaf(by_row(probabilities)(r, c), by_row(grad_scores[0])(r, c), sum);
        });
        minus_delta[r] -= quad_reduce(sum, cutlass::plus<float>{});
      });
      map_elements(grad_scores[0], [&](float value, int r, int c) {
        return by_row(probabilities)(r, c) * (value + minus_delta[r]);
      });
      if constexpr (kMaySumScores)
        unroll<kKeys / 2>([&](int i) { grad_bias(i) += grad_scores[0](i); });
      if (tile.caps()) unroll<kKeys / 2>([&](int i) { grad_scores[0](i) *= slopes(i); });
      to_operand(grad_scores[0], operand[0]);
      share(operand[0], shared.grad_scores, row, 0);

      WarpSums<kWarpRows, kHeadSize> grad_q;
      set_zero(grad_q);
      Arch::template multiply<kKeys, kHeadSize>(operand, stage.k.transposed_from(0), grad_q);
      const float factor = arguments.grad_owned.factor;
      store_rows<Element>(grad_q[0], {factor, factor}, extras.grad_q, corner_of(work, row, 0));

      __syncthreads();
      Work keys = work;
      keys.head = work.column_head;
      keys.first_row = 0;
      keys.stored_rows = scheduler.sequences.keys.size;
      const auto add = [&](const auto& left, const auto& right, auto& sums, Gradient to) {
        constexpr int kChannels = kColumnsOf<decltype(sums[0])>;
        if (!kTiling.accumulates) set_zero(sums);
        Arch::template multiply<kRows, kChannels>(left.transposed_from(row),
                                                  right.transposed_from(0), sums);
        if (!kTiling.accumulates) to.sums = {};
        if (!is_last) return;
        store_gradient<Element>(to, scheduler, keys, row, 0, sums[0]);
        set_zero(sums);
      };
      add(shared.probabilities, grad_out, grad_v, arguments.grad_v);
      add(shared.grad_scores, stage.q, grad_k, arguments.grad_owned);
    });

    const PartialSums& sums = extras.bias_sums;
    if (kMaySumScores && sums.data && row < sums.row_blocks * kWarpRows)
      store_blocks(grad_bias, sums.at(blockIdx.x / sums.units, blockIdx.x % sums.units, row, 0));
  }

 private:
  /// Makes the `probabilities`. Returns the LSE's share of minus delta.
  CUTLASS_DEVICE static PerRow<float> normalise(const Scoring& scoring,
                                                const BackwardExtras& extras, const Work& work,
                                                int own_row, Accumulator<kKeys>& scores,
                                                Accumulator<kKeys>& probabilities) {
    OnlineSoftmax softmax;
    softmax.begin(scores, scoring.scale);
    softmax.weigh_first(scores, probabilities, scoring.scale);
    RowTotals totals = softmax.totals(scoring.scale);
    PerRow<float> factor{1, 1}, grad_lse{};
    unroll<kLaneRows>([&](int r) {
      const int row = work.first_row + own_row + lane_row(r);
      const bool is_empty = row >= work.visibility.rows || totals.sum[r] == 0;
      if (extras.sinks.data) factor[r] = totals.add(r, of_item(extras.sinks, work.item)[work.head]);
      factor[r] = is_empty ? 0 : __fdividef(factor[r], totals.sum[r]);
      if (extras.grad_lse && !is_empty)
        grad_lse[r] = __fdividef(extras.grad_lse[extras.lse_layout.at(work.item, work.head, row)],
                                 scoring.dropout.gain);
    });
    map_elements(probabilities, [&](float weight, int r, int) { return weight * factor[r]; });
    return grad_lse;
  }
};

}  // namespace fused_mha::few_keys
