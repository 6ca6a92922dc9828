// How the kernels for few entries, keys or queries share out their work. It needs no GPU.
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <tuple>
#include <utility>

#include "host/lone_query.h"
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

Problem decoding(int items, int keys, int heads, int kv_heads) {
  Problem problem;
  problem.batch = items;
  problem.queries = 1;
  problem.keys = keys;
  problem.heads = heads;
  problem.kv_heads = kv_heads;
  problem.head_size = problem.value_size = 128;
  return problem;
}

TEST(Decode, SharesTakeEveryStepAndOnlyWholeUnitsNeedNoMerge) {
  std::mt19937 random(0);
  std::set<bool> merges;
  for (int trial = 0; trial < 2000; ++trial) {
    const int items = 1 + random() % 300, kv_heads = 1 + random() % 16;
    const Problem problem =
        decoding(items, 129 + random() % 9000, kv_heads << random() % 7, kv_heads);
    Plan plan;
    ASSERT_TRUE(make_plan({problem}, Direction::kForward, {90, 132}, plan));
    const Launch& launch = plan.launches.at(0);
    const decode::Decode& decode = launch.decode;
    ASSERT_EQ(launch.kernel->method, Method::kDecode);
    ASSERT_GE(decode.share * decode.teams, items * decode.steps_per_item);
    const int steps_each = cutlass::ceil_div(problem.keys, launch.kernel->tiling.columns);
    ASSERT_TRUE(decode.handover_count > 0 || decode.share % steps_each == 0);
    merges.insert(decode.handover_count > 0);
  }
  EXPECT_EQ(merges.size(), 2u);
}

TEST(LoneQuery, EachHeadKeepsItsAddresses) {
  for (const int kv_heads : {1, 3}) {
    Params given{decoding(2, 40, 12, kv_heads)};
    given.q.strides = {0, 5000, 7, 136};
    given.out.strides = {0, 128, 9, 256};
    given.bias.strides = {0, 0, 48, 11, 1};
    given.mask.strides = {0, 40, 0, 40, 1};
    const Params turned = with_heads_as_queries(given);
    const int group = 12 / kv_heads;
    ASSERT_EQ(turned.problem.queries, group);
    for (int head = 0; head < 12; ++head) {
      const int kv_head = head / group, query = head % group;
      const auto row = [&](const Strides& s) { return kv_head * s.head + query * s.row; };
      const auto scores = [&](const ScoreStrides& s) { return row(as_rows(s)); };
      EXPECT_EQ(row(turned.q.strides), head * 136);
      EXPECT_EQ(row(turned.out.strides), head * 256);
      EXPECT_EQ(scores(turned.bias.strides), head * 48);
      EXPECT_EQ(scores(turned.mask.strides), 0);
      EXPECT_EQ(RowLayout(turned).at(1, kv_head, query), RowLayout(given).at(1, head, 0));
    }
  }
}

TEST(LoneQuery, HeadsSeeWhatTheQuerySaw) {
  std::mt19937 random(0);
  int turns = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    Params given{decoding(2, 9, 8, 2)};
    Problem& problem = given.problem;
    problem.causal = Causal(random() % 3);
    problem.window_left = int(random() % 3) - 1;
    problem.window_right = int(random() % 3) - 1;
    problem.query_position = random() % 3;
    problem.key_position = random() % 3;
    if (random() % 2) given.kv_lengths.data = &trial;
    if (!heads_can_be_queries(given)) continue;
    ++turns;
    const int keys = 1 + random() % 9;
    const Span before = Sequences(given).visibility(1, keys).seen_by_any(0);
    const Visibility after = Sequences(with_heads_as_queries(given)).visibility(4, keys);
    for (int query = 0; query < 4; ++query) {
      ASSERT_EQ(after.seen_by_any(query).begin, before.begin);
      ASSERT_EQ(after.seen_by_any(query).end, before.end);
    }
  }
  EXPECT_GT(turns, 500);
}

}  // namespace
}  // namespace fused_mha
