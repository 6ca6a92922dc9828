// How the gather kernels and those for few keys share out their work. It needs no GPU.
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <tuple>
#include <utility>

#include "host/plan.h"

namespace fused_mha {
namespace {

TEST(Cuts, RowsAndTheirPiecesTakeEveryEntryOnceAndNoneIsLong) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    const int rows = 1 + random() % 40;
    std::vector<int64_t> offsets{int64_t(random() % 100)};
    for (int row = 0; row < rows; ++row)
      offsets.push_back(offsets.back() + (random() % 5 ? random() % 4 : random() % 300));
    sparse::Gather gather;
    gather.lists.entries = offsets.back() + random() % 9;
    gather.pieces = random() % 60;
    gather.least_piece_bits = random() % 4;
    const sparse::Cuts cuts(gather, offsets.data(), rows);
    const int64_t total = offsets.back() - offsets.front();

    std::set<int> merged;
    for (int row = 0; row < rows; ++row) {
      Span pieces;
      const sparse::Cuts::Range own = cuts.of_row(row, pieces);
      ASSERT_EQ(own.begin, offsets[row]);
      if (gather.pieces) {
        ASSERT_LE(own.count,
                  std::max<int64_t>(4 * total / gather.pieces + 4, 2 << gather.least_piece_bits));
      }
      int64_t next = own.begin + own.count;
      for (int piece = pieces.begin; piece < pieces.end; ++piece) {
        int owner;
        const sparse::Cuts::Range range = cuts.of_piece(piece, owner);
        ASSERT_EQ(std::pair(owner, range.begin), std::pair(row, next));
        ASSERT_GT(range.count, 0);
        next += range.count;
        merged.insert(piece);
      }
      ASSERT_EQ(next, offsets[row + 1]);
    }
    for (int piece = 0, owner; piece < gather.pieces; ++piece)
      ASSERT_EQ(cuts.of_piece(piece, owner).count > 0, merged.count(piece) > 0);
  }
}

TEST(Grid, EveryTaskHasOneGroup) {
  for (int heads : {1, 3, 6, 8}) {
    for (int lane_bits = 0; lane_bits <= 5; ++lane_bits) {
      const sparse::Grid grid(2, heads, 77, lane_bits);
      std::multiset<std::tuple<int, int, int>> got, expected;
      for (int i = 0; i < 2 * heads * 77; ++i)
        expected.insert({i / 77 / heads, i / 77 % heads, i % 77});
      for (int block = 0; block < grid.blocks; ++block) {
        for (int group = 0; group < sparse::kThreads >> lane_bits; ++group) {
          const auto task = grid.task(block, group, lane_bits);
          if (task.index < grid.tasks) got.insert({task.item, task.head, task.index});
        }
      }
      EXPECT_EQ(got, expected);
    }
  }
}

TEST(Steps, UnitsTakeEveryStepOnceAndFillTheGpu) {
  Problem problem;
  problem.batch = 3;
  problem.queries = 5000;
  problem.keys = 77;
  problem.heads = 4;
  problem.kv_heads = 2;
  problem.head_size = problem.value_size = 64;
  for (Direction direction : {Direction::kForward, Direction::kBackward}) {
    Plan plan;
    ASSERT_TRUE(make_plan({problem}, direction, {90, 132}, plan));
    const few_keys::Steps& steps = plan.launches.at(0).steps;
    EXPECT_GT(plan.launches[0].blocks, 132);
    int next[3][2] = {};
    for (int index = 0; index < steps.units; ++index) {
      const few_keys::Steps::Unit unit = steps.unit(index);
      ASSERT_LT(unit.steps.begin, unit.steps.end);
      ASSERT_EQ(std::exchange(next[unit.item][unit.kv_head], unit.steps.end), unit.steps.begin);
    }
    for (const auto& item : next) EXPECT_EQ(item[0] + item[1], 4 * cutlass::ceil_div(5000, 80));
  }
}

}  // namespace
}  // namespace fused_mha
