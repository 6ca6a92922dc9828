// What forward and backward for few keys have in common: their loads, and their scores.
//
// Blocks are persistent. All threads load a step's tiles with cp.async, and a barrier comes before
// the step. Each warp then owns 16 queries, and has all their scores at once.
#pragma once

#include "arch/sm80_float.cuh"
#include "core/launch.h"
#include "core/results.cuh"
#include "core/score_tile.cuh"
#include "portable/transfer.cuh"
#include "short/arguments.h"

namespace fused_mha::few_keys {

using portable::Source;

template <class Arch, const Tiling& kTiling>
class Feed {
  using Element = typename Arch::Element;
  static constexpr int kRows = kTiling.rows, kStages = kTiling.stages;
  static constexpr bool kIsBackward = kTiling.pass != Pass::kOut;
  static_assert(kRows == kTiling.columns);

 public:
  struct Stage {
    SwizzledTile<Element, kRows, kTiling.head_size> q, k;
    /// V, and in backward dO.
    SwizzledTile<Element, kRows, kTiling.value_size> values[1 + kIsBackward];
  };

  struct Inputs {
    const Source &q, &k, &v, &grad_out;
  };

  CUTLASS_DEVICE Feed(Stage (&stages)[kStages], Inputs inputs, const Scheduler& scheduler,
                      const Steps& steps)
      : stages_(stages), inputs_(inputs), scheduler_(scheduler), steps_(steps) {}

  /// Calls `use(work, stage, is_last)` for each step, where the last is that of a unit.
  template <class Use>
  CUTLASS_DEVICE void for_each_step(Use use) {
    Position next{static_cast<int>(blockIdx.x)};
    find(next);
    if (kStages > 1) load(next, stages_[0]);
    for (unsigned count = 0; next.unit < steps_.units; ++count) {
      Position now = next;
      // Sums that last from step to step leave no registers for the next one's work.
      if (kIsBackward && kTiling.accumulates) find(now);
      if constexpr (kStages == 1) {
        __syncthreads();
        load(now, stages_[0]);
      }
      next = now.is_last ? Position{now.unit + static_cast<int>(gridDim.x)}
                         : Position{now.unit, now.step + 1};
      find(next);
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
      if (next.unit < steps_.units)
        kStages == 1 ? prefetch(next) : load(next, stages_[(count + 1) % kStages]);
      use(now.work, stages_[count % kStages], now.is_last);
    }
  }

 private:
  struct Position {
    int unit, step = 0;  ///< The step counts from the unit's first.
    bool is_last;
    Work work;
  };

  CUTLASS_DEVICE void find(Position& at) const {
    const Steps::Unit unit = steps_.unit(at.unit);
    int head = unit.kv_head, tile = 0;
    at.is_last = true;
    if constexpr (kTiling.accumulates) {
      const int step = unit.steps.begin + at.step;
      head = head * scheduler_.repeats(Owner::kKeys) + steps_.tiles.divmod(tile, step);
      at.is_last = step + 1 == unit.steps.end;
    }
    scheduler_.describe(Owner::kQueries, min(unit.item, scheduler_.sequences.queries.items - 1),
                        head, tile * kRows, at.work);
    at.work.column_head = unit.kv_head;
    at.work.split = unit.split;
    at.work.row_offset = 0;  // No item is packed here.
  }

  /// K and V stay in a stage for as long as the unit lasts.
  template <class Use>
  CUTLASS_DEVICE void for_each_tile(const Position& at, Stage& stage, Use use) const {
    using Rows = portable::Rows<Element>;
    const Work& work = at.work;
    const auto queries = [&](const Source& from) {
      return Rows(from, work, work.head, 0, work.first_row, work.visibility.rows);
    };
    const auto keys = [&](const Source& from) {
      return Rows(from, work, work.column_head, 0, 0, work.visibility.columns);
    };
    use(queries(inputs_.q), stage.q);
    if constexpr (kIsBackward) use(queries(inputs_.grad_out), stage.values[1]);
    if (kTiling.accumulates && at.step >= kStages) return;
    use(keys(inputs_.k), stage.k);
    use(keys(inputs_.v), stage.values[0]);
  }

  CUTLASS_DEVICE void load(const Position& at, Stage& stage) const {
    for_each_tile(at, stage, [](const auto& rows, auto& tile) {
      constexpr int kChannels = sizeof(tile) / sizeof(Element) / kRows;
      portable::Transfer<Arch, kRows, kChannels, kTiling.threads()>().start_partial(rows, tile);
    });
  }

  CUTLASS_DEVICE void prefetch(const Position& at) const {
    for_each_tile(at, stages_[0], [](const auto& rows, auto& tile) {
      constexpr int kLine = 128 / sizeof(Element),
                    kLines = cute::ceil_div(sizeof(tile) / kRows, 256);
      unroll<kLines>([&](int i) {
        const int row = threadIdx.x / 2, channel = (2 * i + threadIdx.x % 2) * kLine;
        if (row < rows.count && channel < rows.channels)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(rows.data + row * rows.stride + channel));
      });
    });
  }

  Stage* stages_;
  const Inputs inputs_;
  const Scheduler& scheduler_;
  const Steps& steps_;
};

/// A warp's scores. With a bias alone, it keeps its part of that for as long as steps share it.
template <class Arch, const Tiling& kTiling>
class Scorer {
  using Element = typename Arch::Element;
  static constexpr int kKeys = kTiling.columns;
  static constexpr bool kKeepsBias = kTiling.variant == Variant::kBias;

 public:
  using Tile = ScoreTile<Element, Owner::kQueries, kKeys, kTiling.variant>;

  CUTLASS_DEVICE Scorer(const Scoring& scoring, const Sequences& sequences, int row)
      : scoring_(scoring), sequences_(sequences), row_(row) {}

  /// Returns the tile, for its dropout. Tells `use(slope, index)` the derivative of a softcap.
  template <class Stage, class Use>
  CUTLASS_DEVICE Tile score(Work& work, const Stage& stage, WarpSums<kWarpRows, kKeys>& scores,
                            Use use) {
    if (takes(kTiling.variant, Variant::kDropout)) scoring_.dropout.seed(work);
    if constexpr (kKeepsBias) keep_bias(work);
    Tile tile(scoring_, work, {scoring_.masks.flags}, 0, row_);
    tile.prepare(full_span(scoring_.scale, work.visibility, work.first_row + row_, kWarpRows));
    set_zero(scores);
    Arch::template multiply<kTiling.head_size, kKeys>(stage.q.from(row_), stage.k.from(0), scores);
    if (tile.caps()) tile.cap(scores[0], use);
    tile.add_and_hide(scores[0], [&] {
      if constexpr (kKeepsBias)
        unroll<kKeys / 2>(
            [&](int i) { scores[0](i) = fmaf(scores[0](i), scoring_.before_sum, bias_(i)); });
    });
    return tile;
  }

 private:
  CUTLASS_DEVICE void keep_bias(Work work) {
    const ScoreStrides& strides = scoring_.bias.strides;
    const int64_t start =
        head_offset(strides, work.outer, work.batch, work.head) + work.first_row * strides.query;
    if (start == bias_start_) return;
    bias_start_ = start;
    // Later steps may see what this one does not.
    work.visibility = {strides.query ? sequences_.queries.size : kMaxLength, sequences_.keys.size,
                       -kFarDiagonal, kFarDiagonal};
    const Tile whole(scoring_, work, {}, 0, row_);
    cute::clear(bias_);
    if (sizeof(Element) == 4 || scoring_.bias.is_float32) {
      whole.template add_bias<float>(bias_);
    } else {
      whole.template add_bias<Element>(bias_);
    }
  }

  const Scoring& scoring_;
  const Sequences& sequences_;
  const int row_;
  Accumulator<kKeys> bias_;
  int64_t bias_start_ = INT64_MIN;
};

template <class Block, class... More>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocks)
    short_kernel(const typename Block::Arguments arguments, const Steps steps, const More... more) {
  extern __shared__ __align__(128) char shared_bytes[];
  await_earlier_kernels();
  Block::run(arguments, steps, more..., *reinterpret_cast<typename Block::Shared*>(shared_bytes));
}

}  // namespace fused_mha::few_keys
