// Attention forward on Hopper.
//
// The finder claims work items and loads Q, and the producer K, V and any bias: by TMA, each
// through its own ring of full/empty barriers. Each consumer warpgroup owns 64 queries. In one step
// it starts the scores of a key tile and the value product of the tile before, then does the
// softmax while the other warpgroups' products run.
//
// The steps run on across work items. An item's first scores share a step with the last value
// product of the item before. Before the very first item stands one with no rows.
#pragma once

#include "core/results.cuh"
#include "core/score_tile.cuh"
#include "sm90/bias.cuh"
#include "sm90/split.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct Forward {
  using Arguments = ForwardArguments<TensorMap>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kGroups = kRows / kGroupRows, kBlocks = kTiling.blocks;
  static constexpr Variant kVariant = kTiling.variant;

  static constexpr bool kIsSplit = kTiling.is_split;
  static constexpr bool kHasAssistants = false;
  /// Channels of a split product that registers are left for.
  static constexpr int kSplitChunk = std::min(kValueSize, kVariant == Variant::kPlain ? 128 : 64);
  static constexpr unsigned kBeforeFirst = ~0u;

  using Bias = StagedBias<Multiplied<Element, kIsSplit>, kTiling>;
  using Scored = ScoreTile<Element, Owner::kQueries, kColumns, kVariant>;

  struct Shared {
    std::conditional_t<kIsSplit, UnsplitTile<kRows, kHeadSize>, Tile<Element, kRows, kHeadSize>>
        q[kTiling.owned_stages];
    Tile<Element, kColumns, kHeadSize> k[kTiling.streamed_stages];
    Tile<Element, kColumns, kValueSize> v[kTiling.streamed_value_stages];
    typename Bias::Tiles bias;
    StreamedFactors<kIsSplit * kColumns> factors[kTiling.streamed_stages];
    typename Bias::Barriers bias_barriers;
    StageBarriers<kTiling.owned_stages> q_barriers;
    StageBarriers<kTiling.streamed_stages> k_barriers;
    StageBarriers<kTiling.streamed_value_stages> v_barriers;
    WorkQueue<Work, kTiling.owned_stages> queue;

    CUTLASS_DEVICE void init_barriers() {
      q_barriers.init(kGroups * kGroupWarps);
      k_barriers.init(kGroups * kGroupWarps);
      v_barriers.init(kGroups * kGroupWarps);
      bias_barriers.init(kGroups * kGroupWarps);
      queue.init_barriers();
      queue[kBeforeFirst] = {};
    }
  };

  CUTLASS_DEVICE static void find(const Arguments& arguments, Shared& shared) {
    // Warps that split Q end with a fence of their own.
    Loader q(shared.q, shared.q_barriers, arguments.q, /*threads_read=*/false);
    const Scoring& scoring = arguments.scoring;
    int index = blockIdx.x;
    for (unsigned count = 0;; ++count) {
      Work& work = shared.queue.open(count);
      arguments.scheduler.find_from<Owner::kQueries, kRows, kColumns>(index, work);
      // Rows that see nothing take one wholly hidden step, and so need no path of their own.
      if (work.walk.done()) work.walk.remaining = 1;
      shared.queue.publish(count);
      if (!work.exists()) return q.skip();
      if (takes(kVariant, Variant::kDropout)) scoring.dropout.seed(work);
      q.load(owned_rows(work));
      shared.queue.wait_until_nearly_done(count);
      index = arguments.scheduler.claim_after(index);
    }
  }

  CUTLASS_DEVICE static void produce(const Arguments& arguments, Shared& shared) {
    Loader k(shared.k, shared.k_barriers, arguments.k, /*threads_read=*/kIsSplit);
    Loader v(shared.v, shared.v_barriers, arguments.v, /*threads_read=*/false);
    typename Bias::Producer bias(shared.bias, shared.bias_barriers, arguments.bias);
    const Scoring& scoring = arguments.scoring;

    const Work* work_before = nullptr;
    Step step_before;
    const auto load_values = [&] {
      work_before ? v.load(streamed_rows(*work_before, step_before)) : v.skip();
    };
    const auto load = [&](const Work& work, const TileWalk& walk) {
      const Step step = scoring.masks.step<kColumns>(work, walk);
      const RowSource keys = streamed_rows(work, step);
      k.load(keys, [&](int stage, uint64_t* barrier) {
        return shared.factors[stage].load(arguments.split, keys, barrier);
      });
      load_values();
      bias.load(scoring, work, step, 0);
      work_before = &work;
      step_before = step;
    };
    shared.queue.for_each_step(kColumns, 1, [](const Work&) {}, load);
    load_values();
  }

  CUTLASS_DEVICE static void consume(const Arguments& arguments, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const Scoring& scoring = arguments.scoring;
    const Scale& scale = scoring.scale;
    typename Bias::Consumer bias(shared.bias, shared.bias_barriers);
    Reader q(shared.q, shared.q_barriers);
    Reader k(shared.k, shared.k_barriers);
    Reader v(shared.v, shared.v_barriers);
    const Turns<kGroups> turns(group);

    [[maybe_unused]] Operand<Element, kColumns> rounded;
    [[maybe_unused]] SplitProduct<kColumns, kSplitChunk> split_values;
    [[maybe_unused]] PerRow<float> query_factors;
    [[maybe_unused]] const bool scales_channels = kIsSplit && *arguments.split.scales_channels;
    Accumulator<kValueSize> output;
    cute::clear(output);
    OnlineSoftmax softmax;
    softmax.begin_empty();
    unsigned count = kBeforeFirst;
    TileWalk walk{};
    Span full{};
    PerRow<float> factor{};

    const auto start_values = [&] {
      v.wait();
      if constexpr (kIsSplit) {
        split_values.start(v.tile());
      } else {
        start_product<Start::kFromAccumulator>(rounded, v.tile().transposed(), output);
      }
    };
    const auto finish_values = [&] {
      if constexpr (kIsSplit) {
        split_values.finish(v.tile(), output);
      } else {
        finish_products<0>(output);
      }
      v.release();
    };
    const auto close_before = [&] {
      factor = close_rows<kVariant>(arguments, shared.queue[count - 1], warp * kWarpRows,
                                    softmax.totals(scale));
    };
    const auto store_before = [&] {
      const Work& work = shared.queue[count - 1];
      if constexpr (kIsSplit)
        restore_channels<Owner::kQueries>(output, arguments.split, ChannelFactors::kValue, work, 0);
      auto&& stored = storable(output);
      store_output<Element>(arguments.out, work, warp * kWarpRows, stored, factor);
    };
    const auto step = [&](auto is_first) __attribute__((always_inline)) {
      Accumulator<kColumns> scores;
      k.wait();
      turns.wait();
      if constexpr (kIsSplit) {
        start_scores<Start::kFromZero>(q.tile().result, group, k.tile(), scores);
      } else {
        start_scores<Start::kFromZero>(q.tile(), group, k.tile(), scores);
      }
      start_values();
      turns.pass();

      const Work& work = shared.queue[count];
      Scored tile(scoring, work, scoring.masks.step<kColumns>(work, walk), 0, warp * kWarpRows);
      tile.prepare(full);
      if (is_first) close_before();
      finish_products<1>(scores);
      if constexpr (kIsSplit) {
        unscale(scores, query_factors, shared.factors[k.stage()].main);
      } else {
        k.release();
      }
      if (walk.last()) q.release();
      walk.advance(kColumns);
      const bool adds_late = !is_first && tile.only_adds_bias() && !softmax.is_careful();
      if (!adds_late) tile.apply(scores, [&] { bias.add(scoring, scores, warp); });
      if (is_first) softmax.begin(scores, scale);
      finish_values();
      Operand<Element, kColumns> whole;  // Unlike `rounded`, it ends with the step.
      auto& weights = kIsSplit ? whole : rounded;
      if constexpr (is_first) {
        softmax.weigh_first(scores, weights, scale);
      } else {
        softmax.weigh_next(scores, weights, output, scale, adds_late,
                           [&] { bias.add_16_bits(scoring, scores, warp); });
      }
      tile.drop(weights);
      if constexpr (kIsSplit) {
        split_values.take(weights, shared.factors[k.stage()].value);
        __syncwarp();
        k.release();
      }
      if (is_first) {
        store_before();
        cute::clear(output);
      }
    };

    while (true) {
      q.wait();
      const Work& work = shared.queue[++count];
      if (!work.exists()) break;
      walk = work.walk;
      full = full_span(scale, work.visibility, work.first_row + group * kGroupRows, kGroupRows);
      if constexpr (kIsSplit) {
        const float* const scales =
            arguments.split.channels.of(work.item, work.column_head, ChannelFactors::kK);
        query_factors = q.tile().split(warp, scales_channels ? scales : nullptr,
                                       arguments.split.channels.pitch);
        if constexpr (kGroups == 1)
          cutlass::arch::NamedBarrier::sync(kGroupThreads, 0u);  // In place of a turn.
      }
      step(std::true_type{});
      while (!walk.done()) step(std::false_type{});
    }
    start_values();
    close_before();
    finish_values();
    store_before();
  }
};

}  // namespace fused_mha::sm90
