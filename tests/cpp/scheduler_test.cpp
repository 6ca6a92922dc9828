// However the work is cut and ordered, each step of each tile is taken exactly once.
#include "core/scheduler.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>

namespace fused_mha {
namespace {

constexpr int kRows = 4, kColumns = 3;

using Step = std::tuple<int, int, int, int, int, int>;

template <Owner kOwner>
void expect_each_step_once(const Problem& problem, int splits, int tail_units, bool reversed) {
  constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  const int rows = kOwnsKeys ? problem.keys : problem.queries;
  const int group = problem.heads / problem.kv_heads;
  Partition partition;
  partition.tiles = (rows + kRows - 1) / kRows;
  partition.splits = splits;
  partition.units =
      problem.outer * problem.batch * (kOwnsKeys ? problem.kv_heads : problem.heads) * splits;
  partition.tail_units = std::min(tail_units, partition.units);
  partition.last_tile_first = reversed;
  const Scheduler scheduler(problem, Sequences(problem), kOwner, partition, nullptr);

  std::multiset<Step> taken;
  for (int index = 0; index < partition.work_items(); ++index) {
    const Work work = scheduler.work<kOwner, kRows, kColumns>(index);
    ASSERT_EQ(work.item, work.outer * problem.batch + work.batch);
    for (TileWalk w = work.walk; !w.done(); w.advance(kColumns, scheduler.repeats<kOwner>())) {
      taken.insert({work.outer, work.batch, work.head, work.column_head + w.repeat, work.first_row,
                    w.column});
    }
  }
  EXPECT_FALSE((scheduler.work<kOwner, kRows, kColumns>(partition.work_items()).exists()));

  std::set<Step> expected;
  for (int item = 0; item < problem.outer * problem.batch; ++item) {
    const int outer = item / problem.batch, batch = item % problem.batch;
    for (int head = 0; head < problem.heads; ++head) {
      for (int i = 0; i < problem.queries; ++i) {
        for (int j = 0; j <= i + problem.keys - problem.queries; ++j) {
          const int row = kOwnsKeys ? j : i, column = kOwnsKeys ? i : j;
          expected.insert({outer, batch, kOwnsKeys ? head / group : head,
                           kOwnsKeys ? head : head / group, row / kRows * kRows,
                           column / kColumns * kColumns});
        }
      }
    }
  }
  EXPECT_EQ(taken, std::multiset<Step>(expected.begin(), expected.end()));
}

TEST(Scheduler, TakesEachStepOnce) {
  Problem problem;
  problem.outer = 2;
  problem.batch = 3;
  problem.heads = 6;
  problem.kv_heads = 2;
  problem.causal = Causal::kBottomRight;
  for (int queries : {1, 4, 13, 22, 37}) {
    for (int keys : {1, 9, 30}) {
      problem.queries = queries;
      problem.keys = keys;
      for (int splits : {1, 2, 5}) {
        for (int tail_units : {1, 5, 1000}) {
          expect_each_step_once<Owner::kQueries>(problem, splits, tail_units, true);
          expect_each_step_once<Owner::kKeys>(problem, splits, tail_units, false);
        }
      }
    }
  }
}

}  // namespace
}  // namespace fused_mha
