// Attention forward on Hopper.
//
// The producer claims work items and loads Q, K and V by TMA, each through its own ring of
// full/empty barriers. Each consumer warpgroup owns 64 queries. In one step it starts the scores
// of a key tile and the value product of the tile before, then does the softmax while the other
// warpgroups' products run. The steps run on across work items: an item's first scores share
// a step with the last value product of the item before.
#pragma once

#include "core/results.cuh"
#include "sm90/pipeline.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct Forward {
  using Arguments = ForwardArguments<TensorMap>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kGroups = kRows / kGroupRows, kAssistants = 0;
  static_assert(kTiling.owned_stages <= WorkQueue::kMaxStages);

  struct Shared {
    Tile<Element, kRows, kHeadSize> q[kTiling.owned_stages];
    Tile<Element, kColumns, kHeadSize> k[kTiling.streamed_stages];
    Tile<Element, kColumns, kValueSize> v[kTiling.streamed_value_stages];
    StageBarriers<kTiling.owned_stages> q_barriers;
    StageBarriers<kTiling.streamed_stages> k_barriers;
    StageBarriers<kTiling.streamed_value_stages> v_barriers;
    WorkQueue queue;

    CUTLASS_DEVICE void init_barriers() {
      q_barriers.init(kGroups * kGroupWarps);
      k_barriers.init(kGroups * kGroupWarps);
      v_barriers.init(kGroups * kGroupWarps);
    }
  };

  CUTLASS_DEVICE static void produce(const Arguments& arguments, Shared& shared) {
    Loader q(shared.q, shared.q_barriers, arguments.q);
    Loader k(shared.k, shared.k_barriers, arguments.k);
    Loader v(shared.v, shared.v_barriers, arguments.v);

    int index = blockIdx.x;
    for (unsigned count = 0;; ++count) {
      Work work = arguments.scheduler.work<Owner::kQueries, kRows, kColumns>(index);
      // Rows that see nothing take one wholly hidden step, and so need no path of their own.
      if (work.walk.done()) work.walk.remaining = 1;
      const auto publish = [&](auto...) {
        shared.queue[count] = work;
        return 0;
      };
      if (!work.exists()) return q.close(publish);

      q.load(owned_rows(work), publish);
      TileWalk walk = work.walk;
      k.load(streamed_rows(work, walk));
      while (!walk.last()) {
        const RowSource values = streamed_rows(work, walk);
        walk.advance(kColumns);
        k.load(streamed_rows(work, walk));
        v.load(values);
      }
      index = arguments.scheduler.claim_after(index);
      v.load(streamed_rows(work, walk));
    }
  }

  CUTLASS_DEVICE static void consume(const Arguments& arguments, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const Scale& scale = arguments.scale;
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
    const auto take_scores = [&](auto& scores) {
      k.release();
      if (walk.last()) q.release();
      if (is_partial(walk.column, kColumns, full)) {
        const Work& work = shared.queue[count];
        sign_and_hide(scores, scale, work.visibility, work.first_row + warp * kWarpRows,
                      walk.column);
      }
      walk.advance(kColumns);
    };
    const auto finish_values = [&] {
      finish_products<0>(output);
      v.release();
    };
    const auto store_previous = [&](const RowTotals& totals) {
      const Work& work = shared.queue[count - 1];
      store_output<Element>(arguments, work, work.first_row + warp * kWarpRows, output, totals);
    };

    open_work();  // The grid has no more blocks than work items.
    {
      Accumulator<kColumns> scores;
      start_scores(scores);
      turns.pass();
      finish_products<0>(scores);
      take_scores(scores);
      softmax.begin(scores, scale);
      softmax.weigh_first(scores, weights, scale);
    }
    while (true) {
      cute::clear(output);
      while (!walk.done()) {
        Accumulator<kColumns> scores;
        start_scores(scores);
        start_values();
        turns.pass();
        finish_products<1>(scores);
        take_scores(scores);
        finish_values();
        softmax.weigh_next(scores, weights, output, scale);
      }

      ++count;
      if (!open_work()) break;
      Accumulator<kColumns> scores;
      start_scores(scores);
      start_values();
      turns.pass();
      const RowTotals totals = softmax.totals(scale);
      finish_products<1>(scores);
      take_scores(scores);
      softmax.begin(scores, scale);
      finish_values();
      softmax.weigh_first(scores, weights, scale);
      store_previous(totals);
    }
    start_values();
    const RowTotals totals = softmax.totals(scale);
    finish_values();
    store_previous(totals);
  }
};

}  // namespace fused_mha::sm90
