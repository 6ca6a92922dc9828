// The tile arithmetic against the inequalities that it stands for, exhaustively on small sizes.
#include <gtest/gtest.h>

#include <set>

#include "core/sequences.h"

namespace fused_mha {
namespace {

bool sees(const Visibility& v, int i, int j) {
  return i < v.rows && j < v.columns && i + v.lower <= j && j <= i + v.upper;
}

Visibility first_item(const Problem& problem, Indices q_lengths = {}, Indices kv_lengths = {}) {
  Params params{problem};
  params.q_lengths = q_lengths;
  params.kv_lengths = kv_lengths;
  const Sequences sequences(params);
  return sequences.visibility(sequences.queries.extent(0).length, sequences.keys.extent(0).length);
}

std::vector<Visibility> small_visibilities() {
  std::vector<Visibility> all;
  for (int rows = 0; rows <= 9; ++rows) {
    for (int columns = 0; columns <= 9; ++columns) {
      for (int lower : {-kFarDiagonal, -12, -4, -1, 0, 3}) {
        for (int upper : {-6, -1, 0, 3, 7, kFarDiagonal}) {
          if (lower <= upper) all.push_back({rows, columns, lower, upper});
        }
      }
    }
  }
  return all;
}

TEST(Visibility, WalksExactlyTheTilesWithAVisibleScore) {
  constexpr int kRows = 4, kColumns = 3;
  for (const Visibility& v : small_visibilities()) {
    for (int first = 0; first < 12; first += kRows) {
      std::set<int> expected, walked;
      for (int i = first; i < first + kRows; ++i) {
        for (int j = 0; j < v.columns; ++j) {
          if (sees(v, i, j)) expected.insert(j / kColumns * kColumns);
        }
      }
      for (TileWalk walk = v.walk(first, kRows, kColumns); !walk.done(); walk.advance(kColumns)) {
        walked.insert(walk.column);
        if (is_partial(walk.column, kColumns, v.seen_by_all(first, kRows))) continue;
        for (int i = first; i < std::min(first + kRows, v.rows); ++i) {
          for (int j = 0; j < kColumns; ++j) ASSERT_TRUE(sees(v, i, walk.column + j));
        }
      }
      ASSERT_EQ(walked, expected);
    }
  }
}

TEST(Visibility, TransposedSeesTheSameScores) {
  for (const Visibility& v : small_visibilities()) {
    for (int i = 0; i < 10; ++i) {
      for (int j = 0; j < 10; ++j) ASSERT_EQ(sees(v, i, j), sees(v.transposed(), j, i));
    }
  }
}

TEST(Sequences, ShiftFollowsTheLengthsThatAreGiven) {
  Problem problem;
  problem.queries = 6;
  problem.keys = 10;
  problem.causal = Causal::kBottomRight;
  const int32_t two = 2;
  const int64_t four = 4;
  const Indices short_q{&two, false}, short_kv{&four, true};
  EXPECT_EQ(first_item(problem).upper, 4);
  EXPECT_EQ(first_item(problem, short_q).upper, 8);
  EXPECT_EQ(first_item(problem, short_q, short_kv).upper, 2);
  EXPECT_EQ(first_item(problem, {}, short_kv).upper, 0);
  problem.causal = Causal::kTopLeft;
  EXPECT_EQ(first_item(problem, short_q).upper, 0);
}

TEST(Sequences, AShardSeesWhatItWouldInTheWholeSequence) {
  Problem problem;
  problem.queries = problem.keys = 8;
  problem.causal = Causal::kTopLeft;
  problem.window_left = 5;
  problem.query_position = 16;
  problem.key_position = 12;
  const Visibility shard = first_item(problem), whole{99, 99, -5, 0};
  for (int i = 0; i < 8; ++i) {
    for (int j = 0; j < 8; ++j) EXPECT_EQ(sees(shard, i, j), sees(whole, 16 + i, 12 + j));
  }
}

TEST(Sequences, HugeWindowsAndBadLengthsDoNotOverflow) {
  Problem problem;
  problem.queries = 1;
  problem.keys = kMaxLength;
  problem.window_left = problem.window_right = INT64_MAX;
  const int64_t too_long = INT64_MAX;
  const Span seen = first_item(problem, {}, {&too_long, true}).seen_by_any(0);
  EXPECT_EQ(seen.begin, 0);
  EXPECT_EQ(seen.end, kMaxLength);
}

}  // namespace
}  // namespace fused_mha
