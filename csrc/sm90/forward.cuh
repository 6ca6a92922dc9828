// Attention forward on Hopper.
//
// The producer claims work items and loads Q, K, V and any bias by TMA, each through its own ring
// of full/empty barriers. Each consumer warpgroup owns 64 queries. In one step it starts the scores
// of a key tile and the value product of the tile before, then does the softmax while the other
// warpgroups' products run. The steps run on across work items: an item's first scores share
// a step with the last value product of the item before.
#pragma once

#include "core/results.cuh"
#include "core/score_tile.cuh"
#include "sm90/bias.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct Forward {
  using Arguments = ForwardArguments<TensorMap>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kGroups = kRows / kGroupRows, kAssistants = 0;
  static constexpr Variant kVariant = kTiling.variant;
  static constexpr bool kHasBusyProducer = true;

  using Bias = StagedBias<Element, kTiling>;
  using Scored = ScoreTile<Element, Owner::kQueries, kColumns, kVariant>;

  struct Shared {
    Tile<Element, kRows, kHeadSize> q[kTiling.owned_stages];
    Tile<Element, kColumns, kHeadSize> k[kTiling.streamed_stages];
    Tile<Element, kColumns, kValueSize> v[kTiling.streamed_value_stages];
    typename Bias::Tiles bias;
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
    }
  };

  CUTLASS_DEVICE static void produce(const Arguments& arguments, Shared& shared) {
    Loader q(shared.q, shared.q_barriers, arguments.q);
    Loader k(shared.k, shared.k_barriers, arguments.k);
    Loader v(shared.v, shared.v_barriers, arguments.v);
    typename Bias::Producer bias(shared.bias, shared.bias_barriers, arguments.bias);
    const Scoring& scoring = arguments.scoring;

    int index = blockIdx.x;
    for (unsigned count = 0;; ++count) {
      Work& work = shared.queue[count];
      arguments.scheduler.find_from<Owner::kQueries, kRows, kColumns>(index, work);
      if (!work.exists()) return q.close();
      // Rows that see nothing take one wholly hidden step, and so need no path of their own.
      if (work.walk.done()) work.walk.remaining = 1;
      if (takes(kVariant, Variant::kDropout)) scoring.dropout.seed(work);

      TileWalk walk = work.walk;
      Step step = scoring.masks.step<kColumns>(work, walk);
      q.load(owned_rows(work));
      k.load(streamed_rows(work, step));
      bias.load(scoring, work, step, 0);
      while (!walk.last()) {
        const Step before = step;
        walk.advance(kColumns);
        step = scoring.masks.step<kColumns>(work, walk);
        k.load(streamed_rows(work, step));
        v.load(streamed_rows(work, before));
        bias.load(scoring, work, step, 0);
      }
      index = arguments.scheduler.claim_after(index);
      v.load(streamed_rows(work, step));
    }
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

    Operand<Element, kColumns> weights;
    Accumulator<kValueSize> output;
    OnlineSoftmax softmax;
    unsigned count = 0;
    TileWalk walk;
    Span full;

    const auto open_work = [&] {
      q.wait();
      const Work& work = shared.queue[count];
      if (!work.exists()) return false;
      walk = work.walk;
      full = full_span(scale, work.visibility, work.first_row + group * kGroupRows, kGroupRows);
      return true;
    };
    const auto start_scores = [&](auto& scores) {
      k.wait();
      turns.wait();
      start_product<Start::kFromZero>(q.tile().rows_of(group), k.tile().view(), scores);
    };
    const auto start_values = [&] {
      v.wait();
      start_product<Start::kFromAccumulator>(weights, v.tile().transposed(), output);
    };
    const auto open_tile = [&] {
      const Work& work = shared.queue[count];
      Scored tile(scoring, work, scoring.masks.step<kColumns>(work, walk), 0, warp * kWarpRows);
      tile.prepare(full);
      return tile;
    };
    const auto take_scores = [&](const Scored& tile, auto& scores) {
      k.release();
      if (walk.last()) q.release();
      tile.apply(scores, [&] { bias.add(scoring, scores, warp); });
      walk.advance(kColumns);
    };
    const auto finish_values = [&] {
      finish_products<0>(output);
      v.release();
    };
    const auto close_previous = [&] {
      return close_rows<kVariant>(arguments, shared.queue[count - 1], warp * kWarpRows,
                                  softmax.totals(scale));
    };
    const auto store_previous = [&](PerRow<float> factor) {
      store_output<Element>(arguments.out, shared.queue[count - 1], warp * kWarpRows, output,
                            factor);
    };

    if (!open_work()) return;
    {
      Accumulator<kColumns> scores;
      start_scores(scores);
      turns.pass();
      const Scored tile = open_tile();
      finish_products<0>(scores);
      take_scores(tile, scores);
      softmax.begin(scores, scale);
      softmax.weigh_first(scores, weights, scale);
      tile.drop(weights);
    }
    while (true) {
      cute::clear(output);
      while (!walk.done()) {
        Accumulator<kColumns> scores;
        start_scores(scores);
        start_values();
        turns.pass();
        const Scored tile = open_tile();
        finish_products<1>(scores);
        take_scores(tile, scores);
        finish_values();
        softmax.weigh_next(scores, weights, output, scale);
        tile.drop(weights);
      }

      ++count;
      if (!open_work()) break;
      Accumulator<kColumns> scores;
      start_scores(scores);
      start_values();
      turns.pass();
      const Scored tile = open_tile();
      finish_products<1>(scores);
      take_scores(tile, scores);
      const PerRow<float> factor = close_previous();
      softmax.begin(scores, scale);
      finish_values();
      softmax.weigh_first(scores, weights, scale);
      tile.drop(weights);
      store_previous(factor);
    }
    start_values();
    const PerRow<float> factor = close_previous();
    finish_values();
    store_previous(factor);
  }
};

}  // namespace fused_mha::sm90
