// Plans for every GPU. They need neither a GPU nor built kernels.
#include "host/plan.h"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

namespace fused_mha {
namespace {

constexpr int kArchs[] = {50, 53, 61, 70, 72, 75, 80, 86, 87, 89, 90, 100, 120};
constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};

constexpr uint32_t kSeed = 0;
constexpr int32_t kEmptyCell = 0;
constexpr int64_t kOffset = 0;

Problem problem_of(int length, int head_size, int value_size) {
  Problem problem;
  problem.batch = 16;
  problem.queries = problem.keys = length;
  problem.heads = problem.kv_heads = 16;
  problem.head_size = head_size;
  problem.value_size = value_size;
  return problem;
}

Plan planned(const Params& params, Direction direction, int arch) {
  Plan plan;
  const Status status = make_plan(params, direction, {arch, 80}, plan);
  EXPECT_TRUE(status.ok()) << "SM " << arch << ": " << status.message;
  return plan;
}

Params with_trained_bias(const Problem& problem) {
  alignas(16) static float anything;
  const ScoreStrides strides{0, 0, problem.queries * problem.keys, problem.keys, 1};
  Params params{problem};
  params.bias = {&anything, strides};
  params.grad_bias = {&anything, strides};
  return params;
}

TEST(Plan, EveryGpuHasKernelsThatFitAndEveryKernelIsUsed) {
  std::set<std::string> used;
  for (int arch : kArchs) {
    for (DType dtype : kDTypes) {
      for (auto [head_size, value_size] : {std::pair(32, 8),
                                           {1, 64},
                                           {64, 64},
                                           {72, 8},
                                           {192, 128},
                                           {160, 160},
                                           {8, 256},
                                           {128, 104},
                                           {48, 40},
                                           {512, 300}}) {
        for (auto [queries, keys] : {std::pair(20, 20),
                                     {40, 40},
                                     {60, 60},
                                     {77, 77},
                                     {104, 104},
                                     {136, 136},
                                     {2, 6144},
                                     {24, 6144},
                                     {6144, 6144}}) {
          Problem problem = problem_of(keys, head_size, value_size);
          problem.queries = queries;
          problem.dtype = dtype;
          for (int route = 0; route < 24; ++route) {
            problem.deterministic = route % 3 == 2;
            const Direction direction = route % 3 == 0 ? Direction::kForward : Direction::kBackward;
            if (head_size > 256 && arch < 70 && direction == Direction::kBackward) continue;
            Params params =
                route / 3 == 1 || route / 3 == 4 ? with_trained_bias(problem) : Params{problem};
            params.problem.dropout_p = route / 3 == 2 || route / 3 == 7 ? 0.1 : 0;
            params.problem.softcap = route / 3 == 3 || route / 3 == 4 ? 30 : 0;
            if (route / 3 == 5)
              params.tile_map = {&kEmptyCell, {}, &kSeed, 1, TileMap::Spread::kScattered};
            if (route / 3 >= 6) params.entry_lists = {&kOffset};
            params.seeds.data = &kSeed;
            for (const Launch& launch : planned(params, direction, arch).launches) {
              const Kernel& kernel = *launch.kernel;
              used.insert(kernel.name);
              EXPECT_LE(kernel.code.shared_bytes, shared_memory_limit(arch)) << kernel.name;
              EXPECT_LE(kernel.family, arch);
              EXPECT_NE(family_takes(kernel.family, dtype), kernel.tiling.is_split);
              EXPECT_GE(kernel.tiling.head_size, head_size);
              EXPECT_GE(kernel.tiling.value_size * value_slices(kernel.tiling), value_size);
              EXPECT_FALSE(problem.deterministic && launch.pass == Pass::kDqDkDv &&
                           kernel.method == Method::kTiles);
            }
          }
        }
      }
    }
  }
  for (const Kernel& kernel : kernel_table()) EXPECT_TRUE(used.count(kernel.name)) << kernel.name;
}

TEST(Plan, SmallTilesServeLengthsThatWouldWasteLargeOnes) {
  const auto rows = [](int length, Direction direction) {
    return planned({problem_of(length, 64, 64)}, direction, 90).launches.back().kernel->tiling.rows;
  };
  EXPECT_EQ(rows(257, Direction::kForward), 64);
  EXPECT_GT(rows(256, Direction::kForward), 64);
  EXPECT_GT(rows(8193, Direction::kForward), 64);
  EXPECT_GT(rows(512, Direction::kBackward), 64);
}

TEST(Plan, SharedMemoryDecidesBetweenKernelsOfOneFamily) {
  const auto name = [](int arch) {
    return planned({problem_of(4096, 128, 128)}, Direction::kBackward, arch)
        .launches.at(0)
        .kernel->name;
  };
  EXPECT_STREQ(name(80), "sm80_dqdkdv_128");
  EXPECT_STREQ(name(100), "sm80_dqdkdv_128");
  EXPECT_STREQ(name(89), "sm80_dqdkdv_128_lean");
  EXPECT_STREQ(name(120), "sm80_dqdkdv_128_lean");
}

TEST(Plan, ForwardCanDoWithoutAWorkspace) {
  Problem problem = problem_of(4096, 64, 64);
  problem.causal = Causal::kBottomRight;
  problem.forward_without_workspace = true;
  for (int arch : kArchs) {
    for (DType dtype : kDTypes) {
      problem.dtype = dtype;
      EXPECT_EQ(planned({problem}, Direction::kForward, arch).workspace_bytes, 0u);
    }
  }
}

TEST(Plan, FewKeyTilesAreSplitOverTheGpu) {
  Problem problem = problem_of(8192, 64, 64);
  problem.batch = problem.kv_heads = 1;
  problem.keys = 77;
  for (int arch : kArchs) {
    EXPECT_GT(planned({problem}, Direction::kBackward, arch).launches.back().partition.splits, 8);
  }
}

TEST(Plan, ASharedBiasNeedsNothingAsLargeAsAllScores) {
  Problem problem = problem_of(2048, 64, 64);
  for (int arch : kArchs) {
    for (bool deterministic : {false, true}) {
      problem.deterministic = deterministic;
      const size_t score_bytes = 2 * problem.batch * problem.heads * problem.queries * problem.keys;
      EXPECT_LT(planned(with_trained_bias(problem), Direction::kBackward, arch).workspace_bytes,
                score_bytes / 8);
    }
  }
}

TEST(Plan, NamesWhatIsWrong) {
  const auto message = [](auto change, int arch = 80) {
    Problem problem = problem_of(8, 8, 8);
    change(problem);
    Plan plan;
    return make_plan({problem}, Direction::kForward, {arch, 80}, plan).message;
  };
  EXPECT_EQ(message([](Problem& p) { p.keys = -1; }), "keys is negative");
  EXPECT_EQ(message([](Problem& p) { p.kv_heads = 3; }), "heads is not a multiple of kv_heads");
  EXPECT_EQ(message([](Problem& p) { p.window_left = -2; }), "a window side is below -1");
  EXPECT_EQ(message([](Problem& p) { p.scale = NAN; }), "scale is not finite");
  EXPECT_EQ(message([](Problem& p) { p.dropout_p = 0.5; }), "dropout needs seeds");
  EXPECT_EQ(message([](Problem& p) { p.dtype = DType(7); }), "dtype is not a DType");
  EXPECT_EQ(message([](Problem& p) { p.value_size = 513; }), "kernels take head sizes up to 512");
  EXPECT_EQ(message([](Problem& p) { p.batch = p.outer = INT64_MAX; }),
            "there are too many rows over all items and heads");
  EXPECT_EQ(message([](Problem&) {}, 37), "there are no kernels for SM 37");
}

TEST(IsSupported, FollowsWhatWasBuilt) {
  for (const Kernel& kernel : kernel_table()) {
    if (kernel.method == Method::kTiles && kernel.tiling.head_size <= 256 &&
        kernel.function(DType::kFloat16)) {
      EXPECT_TRUE(is_supported(kernel.family, DType::kFloat16));
    }
  }
  EXPECT_EQ(is_supported(37, DType::kFloat32).code, Status::Code::kUnsupported);
}

}  // namespace
}  // namespace fused_mha
