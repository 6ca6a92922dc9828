// The shared memory of `sm90/backward.cuh`, and the threads that fill it.
//
// The finder claims work items and loads the owned operands, and the producer the streamed ones: by
// TMA, each through its own ring of full/empty barriers. The row statistics travel with Q. If the
// pass makes delta, O passes through the ring of K before an item's first step.
#pragma once

#include "sm90/bias.cuh"
#include "sm90/grad_q.cuh"
#include "sm90/split.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
struct BackwardLoads {
  using Arguments = BackwardArguments<TensorMap>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns;
  static constexpr int kHeadSize = kTiling.head_size, kValueSize = kTiling.value_size;
  static constexpr int kGroups = kRows / kGroupRows, kWarps = kGroups * kGroupWarps;
  static constexpr int kBlocks = kTiling.blocks;
  static constexpr Owner kOwner = kTiling.owner();
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  static constexpr int kTileQueries = kOwnsKeys ? kColumns : kRows;
  static constexpr bool kMakesGradOwned = kTiling.pass != Pass::kDv;
  static constexpr bool kAddsGradQ = kTiling.pass == Pass::kDqDkDv;
  static constexpr bool kSumsScores = kTiling.pass == Pass::kDbias;
  static constexpr Variant kVariant = kTiling.variant;
  static constexpr bool kIsSplit = kTiling.is_split;

  using Bias = StagedBias<Multiplied<Element, kIsSplit>, kTiling>;

  struct Member : Work {
    int index;  ///< Of its work item.
    bool is_last;
  };
  using Entry = std::conditional_t<kSumsScores, Member, Work>;

  using GradQ = std::conditional_t<kAddsGradQ, GradQAdder<Element, kTiling>, NoGradQ>;

  struct alignas(16) Statistics {
    float lse_log2[kTileQueries];
    float minus_delta[kTileQueries];
  };

  struct Shared {
    Tile<Element, kRows, kHeadSize> owned[kTiling.owned_stages];
    Tile<Element, kColumns, kHeadSize> streamed[kTiling.streamed_stages];
    Tile<Element, kColumns, kValueSize> streamed_value[kTiling.streamed_value_stages];
    std::conditional_t<kMakesGradOwned, Tile<Element, kRows, kValueSize>, char>
        owned_value[kTiling.owned_value_stages];
    typename GradQ::Buffers grad_scores;
    typename Bias::Tiles bias;
    typename GradQ::Shared grad_q;
    Statistics statistics[kOwnsKeys ? kTiling.streamed_stages : kTiling.owned_stages];
    StreamedFactors<kIsSplit * kColumns> factors[kTiling.streamed_stages];
    StageBarriers<kTiling.owned_stages> owned_barriers;
    StageBarriers<kTiling.owned_value_stages> owned_value_barriers;
    StageBarriers<kTiling.streamed_stages> streamed_barriers;
    StageBarriers<kTiling.streamed_value_stages> streamed_value_barriers;
    typename Bias::Barriers bias_barriers;
    WorkQueue<Entry, kTiling.owned_stages> queue;

    CUTLASS_DEVICE void init_barriers() {
      owned_barriers.init(kWarps);
      owned_value_barriers.init(kWarps);
      streamed_barriers.init(kWarps);
      streamed_value_barriers.init(kWarps);
      bias_barriers.init(kWarps);
      grad_q.init_barriers();
      queue.init_barriers();
    }
  };

  /// What a `Loader` attaches to a tile of queries.
  CUTLASS_DEVICE static auto statistics_of(const Arguments& arguments, Shared& shared,
                                           RowSource queries) {
    return [&, queries](int stage, uint64_t* barrier) {
      const int64_t start = arguments.first_statistic(queries.work, queries.head) + queries.row;
      const RowStatistics& from = arguments.statistics;
      Statistics& to = shared.statistics[stage];
      cute::SM90_BULK_COPY_G2S::copy(from.lse_log2 + start, barrier, to.lse_log2,
                                     sizeof(to.lse_log2));
      cute::SM90_BULK_COPY_G2S::copy(from.minus_delta + start, barrier, to.minus_delta,
                                     sizeof(to.minus_delta));
      return sizeof(Statistics);
    };
  }

  CUTLASS_DEVICE static bool makes_delta(const Arguments& arguments) {
    return kTiling.can_make_delta() && arguments.makes_delta;
  }

  CUTLASS_DEVICE static void find(const Arguments& arguments, Shared& shared) {
    const Scheduler& scheduler = arguments.scheduler;
    const Scoring& scoring = arguments.scoring;
    Loader owned(shared.owned, shared.owned_barriers, arguments.owned, /*threads_read=*/!kOwnsKeys);
    Loader owned_value(shared.owned_value, shared.owned_value_barriers, arguments.owned_value,
                       /*threads_read=*/kTiling.can_make_delta());

    unsigned count = 0;
    const auto hand_out = [&](Work& work) {
      shared.queue.publish(count);
      if (takes(kVariant, Variant::kDropout)) scoring.dropout.seed(work);
      const RowSource rows = owned_rows(work);
      if constexpr (kMakesGradOwned && kTiling.owned_value_stages == 1)
        prefetch(shared.owned_value, arguments.owned_value, rows);
      if (makes_delta(arguments)) prefetch(shared.streamed, arguments.out, rows);
      if constexpr (kOwnsKeys) {
        owned.load(rows);
      } else {
        owned.load(rows, statistics_of(arguments, shared, rows));
      }
      if constexpr (kMakesGradOwned) owned_value.load(rows);
      shared.queue.wait_until_nearly_done(count++);
    };

    for (int index = blockIdx.x;; index = scheduler.claim_after(index)) {
      if constexpr (kSumsScores) {
        const BiasScheduler& by_bias = arguments.bias_pass.scheduler;
        if (!by_bias.has(index)) break;
        const Span members = by_bias.members(index);
        for (int member = members.begin; member < members.end; ++member) {
          Member& work = shared.queue.open(count);
          by_bias.find<kRows, kColumns>(scheduler, index, member, work);
          work.index = index;
          work.is_last = member + 1 == members.end;
          if (!work.walk.done() || work.is_last) hand_out(work);
        }
      } else {
        Work& work = shared.queue.open(count);
        scheduler.find_from<kOwner, kRows, kColumns>(index, work);
        if (!work.exists()) break;
        hand_out(work);
      }
    }
    shared.queue.open(count).item = Work::kRunOut;
    shared.queue.publish(count);
    owned.skip();
  }

  CUTLASS_DEVICE static void produce(const Arguments& arguments, Shared& shared) {
    const Scoring& scoring = arguments.scoring;
    Loader streamed(shared.streamed, shared.streamed_barriers, arguments.streamed,
                    /*threads_read=*/kOwnsKeys || kIsSplit || kTiling.can_make_delta());
    Loader streamed_value(shared.streamed_value, shared.streamed_value_barriers,
                          arguments.streamed_value, /*threads_read=*/false);
    typename Bias::Producer bias(shared.bias, shared.bias_barriers, arguments.bias);

    [[maybe_unused]] int bias_index = -1;
    const auto open = [&](const Entry& work) {
      if constexpr (kSumsScores) {
        if (work.index != bias_index)
          bias.load(scoring, work, {work.walk.column | Step::kBiased}, 0);
        bias_index = work.index;
      }
      if (makes_delta(arguments) && !work.walk.done())
        streamed.load(arguments.out, owned_rows(work));
    };
    const auto load = [&](const Work& work, const TileWalk& walk) {
      const Step step = scoring.masks.step<kColumns>(work, walk);
      const RowSource rows = streamed_rows(work, step, walk.repeat);
      streamed.load(rows, [&](int stage, uint64_t* barrier) {
        return (kOwnsKeys ? statistics_of(arguments, shared, rows)(stage, barrier) : 0) +
               shared.factors[stage].load(arguments.split, rows, barrier);
      });
      streamed_value.load(rows);
      if (!kSumsScores) bias.load(scoring, work, step, walk.repeat);
    };
    shared.queue.for_each_step(kColumns, arguments.scheduler.repeats(kOwner), open, load);
  }
};

}  // namespace fused_mha::sm90
