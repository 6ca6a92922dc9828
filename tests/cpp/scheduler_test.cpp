// However the work is cut and ordered, each step of each tile is taken exactly once.
#include "core/bias_scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <set>
#include <tuple>

namespace fused_mha {
namespace {

constexpr int kRows = 4, kColumns = 3;

using Step = std::tuple<int, int, int, int, int, int>;

template <Owner kOwner>
void expect_each_step_once(const Problem& problem, int splits, int tail_units, int order) {
  constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  const int rows = kOwnsKeys ? problem.keys : problem.queries;
  const int group = problem.heads / problem.kv_heads;
  Partition partition;
  partition.tiles = (rows + kRows - 1) / kRows;
  partition.splits = splits;
  partition.groups = problem.outer * problem.batch;
  partition.heads = kOwnsKeys ? problem.kv_heads : problem.heads;
  partition.last_tile_first = order & 1;
  partition.items_first = order & 2;
  std::vector<int> slots(partition.slots());
  std::iota(slots.rbegin(), slots.rend(), 0);
  if (order & 4) partition.order = slots.data();
  partition.tail_units =
      std::min(tail_units, partition.heads * splits * (partition.order ? 1 : partition.groups));
  const Scheduler scheduler({problem}, partition, nullptr);

  std::multiset<Step> taken;
  Work work;
  for (int index = 0; index < partition.work_items(); ++index) {
    scheduler.find<kOwner, kRows, kColumns>(index, work);
    ASSERT_EQ(work.item, work.outer * problem.batch + work.batch);
    for (TileWalk w = work.walk; !w.done(); w.advance(kColumns, scheduler.repeats(kOwner))) {
      taken.insert({work.outer, work.batch, work.head, work.column_head + w.repeat, work.first_row,
                    w.column});
    }
  }
  scheduler.find<kOwner, kRows, kColumns>(partition.work_items(), work);
  EXPECT_FALSE(work.exists());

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
          for (int order = 0; order < 8; ++order) {
            expect_each_step_once<Owner::kQueries>(problem, splits, tail_units, order);
            expect_each_step_once<Owner::kKeys>(problem, splits, tail_units, order);
          }
        }
      }
    }
  }
}

TEST(Scheduler, SlotsCoverEachPackedRowOnce) {
  const int32_t offsets[] = {0, 0, 3, 4, 4, 13, 21, 22};
  Params params;
  Problem& problem = params.problem;
  problem.batch = 7;
  problem.heads = problem.kv_heads = 1;
  problem.queries = problem.keys = problem.packed_queries = problem.packed_keys = 29;
  params.q_offsets = params.kv_offsets = {offsets};
  const Side side = Sequences(params).queries;
  Partition partition{3, side.slots(kRows) / 3 + 1, 1};
  std::vector<int> items;
  for (int slot = 0; slot < partition.slots(); ++slot)
    items.push_back(side.item_of_slot(slot, kRows));
  partition.slot_items = items.data();

  std::vector<int> visits(29);
  for (int index = 0; index < partition.work_items(); ++index) {
    Work work;
    Scheduler(params, partition, nullptr).find<Owner::kQueries, kRows, kColumns>(index, work);
    for (int row = work.first_row;
         work.exists() && row < std::min(work.first_row + kRows, work.stored_rows); ++row) {
      ++visits.at(work.row_offset + row);
      EXPECT_EQ(row < work.visibility.rows, work.row_offset + row < 22);
    }
  }
  EXPECT_EQ(visits, std::vector<int>(29, 1));
}

TEST(BiasScheduler, AddsEachTileOnceToItsOwnPlace) {
  Problem problem;
  problem.outer = 2;
  problem.batch = 3;
  problem.heads = problem.kv_heads = 2;
  problem.queries = 3 * kRows;
  problem.keys = 2 * kColumns;
  const int sizes[] = {2, 3, 2, 3, 2};
  const Scheduler scheduler({problem}, {}, nullptr);
  for (int kept = 0; kept < 32; ++kept) {
    BiasPartition partition;
    for (int d = 0; d < kDimensions; ++d)
      (kept >> d & 1 ? partition.kept : partition.summed)[d] = sizes[d];
    partition.splits = std::min(partition.members(), 2);
    const BiasScheduler by_bias(partition);
    std::map<std::array<int, kDimensions>, int> visits;
    for (int index = 0; by_bias.has(index); ++index) {
      const auto [split, unit, row, column] = by_bias.target(index);
      for (int member = by_bias.members(index).begin; member < by_bias.members(index).end;
           ++member) {
        Work work;
        by_bias.find<kRows, kColumns>(scheduler, index, member, work);
        const std::array at{work.outer, work.batch, work.head, work.first_row / kRows,
                            work.walk.column / kColumns};
        ASSERT_EQ(++visits[at], 1);
        int place = 0;
        for (int d = 0; d < kDimensions; ++d)
          place = place * partition.kept[d] + at[d] % partition.kept[d];
        ASSERT_EQ(place, (unit * partition.kept[kQuery] + row) * partition.kept[kKey] + column);
      }
    }
    EXPECT_EQ(visits.size(), 72u);
  }
}

}  // namespace
}  // namespace fused_mha
