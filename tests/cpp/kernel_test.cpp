// `forward` and `backward` under each SM, against the host reference. They skip without a GPU.
#include <gtest/gtest.h>

#include <cmath>

#include "reference.h"

namespace fused_mha::testing {
namespace {

Problem make_problem(int arch, DType dtype, int head_size, int value_size) {
  Problem problem;
  problem.arch = arch;
  problem.dtype = dtype;
  problem.batch = 2;
  problem.queries = 139;
  problem.keys = 203;
  problem.heads = 2;
  problem.kv_heads = 1;
  problem.head_size = head_size;
  problem.value_size = value_size;
  problem.scale = 1 / std::sqrt(head_size);
  return problem;
}

/// A call with all its memory.
struct Call {
  explicit Call(const Problem& problem, const std::vector<int32_t>& kv_lengths = {})
      : tensors(problem, kv_lengths, problem.keys, /*kv_heads_first=*/true),
        lengths(kv_lengths.empty() ? nullptr : upload(kv_lengths)),
        lse(poisoned_memory(sizeof(float) * problem.batch * problem.heads * problem.queries)) {
    params.problem = problem;
    params.q = tensors.q.input();
    params.k = tensors.k.input();
    params.v = tensors.v.input();
    params.kv_lengths.data = lengths.get();
    params.out = tensors.out.output();
    params.lse = static_cast<float*>(lse.get());
    params.grad_out = tensors.grad_out.input();
    params.grad_q = tensors.grad_q.output();
    params.grad_k = tensors.grad_k.output();
    params.grad_v = tensors.grad_v.output();
    make_workspace();
  }

  void make_workspace() {
    params.workspace_size = workspace_bytes(params);
    workspace = poisoned_memory(params.workspace_size);
    params.workspace = workspace.get();
  }

  void expect_right() {
    ASSERT_EQ(forward(params).message, "");
    ASSERT_EQ(backward(params).message, "");
    tensors.expect_right(/*with_gradients=*/true);
  }

  Tensors tensors;
  std::shared_ptr<void> lengths, lse, workspace;
  Params params;
};

class Kernels : public ::testing::TestWithParam<std::tuple<Target, std::pair<int, int>>> {
 protected:
  void SetUp() override {
    const auto [target, sizes] = GetParam();
    const auto [arch, dtype] = target;
    if (gpu_arch() < arch || !is_supported(arch, dtype))
      GTEST_SKIP() << "needs the GPU and its kernels";
    problem = make_problem(arch, dtype, sizes.first, sizes.second);
  }

  Problem problem;
};

TEST_P(Kernels, AllKeysVisible) { Call(problem).expect_right(); }

TEST_P(Kernels, DeterministicCausalWithLengths) {
  problem.causal = Causal::kBottomRight;
  problem.deterministic = true;
  Call(problem, {171, 5}).expect_right();
}

TEST_P(Kernels, AShardWithAWindow) {
  problem.causal = Causal::kTopLeft;
  problem.window_left = 70;
  problem.query_position = 1000;
  problem.key_position = 1020;
  Call(problem).expect_right();
}

TEST_P(Kernels, AMaskAndATrainedBias) {
  for (int keys : {203, 208}) {  // With unaligned and with aligned rows.
    problem.keys = keys;
    Call call(problem, {keys, 77});
    Tensors& tensors = call.tensors;
    for (int i = 0; i < problem.queries * keys; ++i)
      tensors.mask.push_back(i % keys >= 128 ? i < 64 * keys : i % 7);
    const auto mask = upload(tensors.mask);
    const auto residual =
        poisoned_memory(sizeof(float) * problem.batch * problem.heads * problem.queries);
    tensors.bias.emplace(problem.dtype, 1, problem.heads, problem.queries, keys).randomise();
    tensors.grad_bias.emplace(problem.dtype, 1, problem.heads, problem.queries, keys);
    const ScoreStrides strides{0, 0, problem.queries * keys, keys, 1};
    call.params.mask = {mask.get(), {0, 0, 0, keys, 1}};
    call.params.bias = {tensors.bias->input().data, strides};
    call.params.grad_bias = {tensors.grad_bias->output().data, strides};
    call.params.lse_residual = static_cast<float*>(residual.get());
    call.make_workspace();
    call.expect_right();
  }
}

TEST_P(Kernels, FewKeysSplitOverBlocks) {
  problem.batch = 1;
  problem.queries = 700;
  problem.keys = 19;
  Call(problem).expect_right();
}

constexpr std::pair<int, int> kHeadSizes[] = {{40, 64}, {128, 72}, {192, 128}, {256, 256}};

std::string case_name(const ::testing::TestParamInfo<Kernels::ParamType>& info) {
  constexpr const char* kNames[] = {"_float16_", "_bfloat16_", "_float32_"};
  const auto [target, sizes] = info.param;
  return "sm" + std::to_string(target.first) + kNames[static_cast<int>(target.second)] +
         std::to_string(sizes.first);
}

INSTANTIATE_TEST_SUITE_P(, Kernels,
                         ::testing::Combine(::testing::ValuesIn(kTargets),
                                            ::testing::ValuesIn(kHeadSizes)),
                         case_name);

TEST(BadParameters, NameTheirCauseAndLaunchNothing) {
  if (!is_supported(gpu_arch(), DType::kFloat16)) GTEST_SKIP() << "needs a GPU and its kernels";
  Call call(make_problem(0, DType::kFloat16, 64, 64));
  const auto message = [&](Status (*function)(const Params&), auto change) {
    Params params = call.params;
    change(params);
    return function(params).message;
  };
  EXPECT_EQ(message(forward, [](Params& p) { p.v.data = nullptr; }), "v is null");
  EXPECT_EQ(message(forward, [](Params& p) { p.problem.heads = -2; }), "heads is negative");
  EXPECT_EQ(message(forward, [](Params& p) { p.k.strides.row = 65; }),
            "k needs contiguous rows aligned to 16 bytes");
  EXPECT_EQ(message(forward, [](Params& p) { p.problem.arch = 37; }),
            "there are no kernels for SM 37");
  EXPECT_EQ(message(forward, [](Params& p) { p.device = 999; }), "invalid device ordinal");
  EXPECT_EQ(message(backward, [](Params& p) { p.lse = nullptr; }), "lse is null");
  EXPECT_EQ(message(backward, [](Params& p) { p.grad_k.data = nullptr; }), "grad_k is null");
  EXPECT_EQ(message(backward, [](Params& p) { --p.workspace_size; }),
            "workspace must be aligned and hold " + std::to_string(call.params.workspace_size) +
                " bytes");
  for (int arch : {50, 70, 75, 80, 90}) {
    if (is_supported(arch, DType::kFloat16)) continue;
    EXPECT_EQ(
        message(forward, [&](Params& p) { p.problem.arch = arch; }).find("this build has no sm"),
        0u);
  }
  for (Tensor* result : {&call.tensors.out, &call.tensors.grad_q}) {
    result->download();
    EXPECT_TRUE(std::isnan(result->at(0, 0, 0, 0)));
  }
  call.expect_right();
}

TEST(EmptyBatch, IsDoneAtOnce) {
  EXPECT_TRUE(forward(Params{}));
  EXPECT_TRUE(backward(Params{}));
}

}  // namespace
}  // namespace fused_mha::testing
