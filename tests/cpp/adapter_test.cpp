// The functions with ONNX Runtime's names.
#include <gtest/gtest.h>

#include "fused_mha/memory_efficient_attention.h"
#include "reference.h"

namespace fused_mha::testing {
namespace {

using AdapterParams = MemoryEfficientAttentionParams;
using Run = Status (*)(const AdapterParams&);

class Adapter : public ::testing::TestWithParam<std::tuple<std::pair<int, Run>, bool, bool>> {};

TEST_P(Adapter, AttendsToACacheThenWithABiasThenPacked) {
  const auto [entry, is_half, is_kv_bsnh] = GetParam();
  const int arch = entry.first ? entry.first : gpu_arch();
  Problem problem;
  problem.dtype = is_half ? DType::kFloat16 : DType::kFloat32;
  if (gpu_arch() < arch || !is_supported(arch, problem.dtype))
    GTEST_SKIP() << "needs the GPU and its kernels";

  // More tiles than multiprocessors, which would otherwise ask for a workspace.
  AdapterParams params;
  params.sm = gpu_arch();
  params.is_half = is_half;
  params.is_kv_bsnh = is_kv_bsnh;
  problem.batch = params.batch_size = 3;
  problem.heads = problem.kv_heads = params.num_heads = 50;
  problem.queries = params.sequence_length = 9;
  problem.keys = params.kv_sequence_length = 140;
  params.max_sequence_length = 160;
  problem.head_size = params.qk_head_size = 24;
  problem.value_size = params.v_head_size = 8;
  problem.scale = params.scale = 0.2f;
  problem.causal = Causal::kBottomRight;
  params.causal = params.has_custom_right_padding = true;

  Tensors tensors(problem, {140, 4, 77}, params.max_sequence_length, !is_kv_bsnh);
  const auto lengths = upload(tensors.kv_lengths);
  params.seqlen_k_ptr = static_cast<int32_t*>(lengths.get());
  params.query = tensors.q.input().data;
  params.key = tensors.k.input().data;
  params.value = tensors.v.input().data;
  params.output = tensors.out.output().data;
  ASSERT_EQ(entry.second(params).message, "");
  tensors.expect_right(/*with_gradients=*/false);

  params.is_attn_bias_batched = is_kv_bsnh;
  tensors.bias.emplace(problem.dtype, is_kv_bsnh ? 3 : 1, 50, 9, 140).randomise();
  params.attn_bias = tensors.bias->input().data;
  ASSERT_EQ(entry.second(params).message, "");
  tensors.expect_right(/*with_gradients=*/false);
  if (!is_kv_bsnh) return;

  problem.causal = Causal::kNone;
  tensors.problem = problem;
  params.causal = params.has_custom_right_padding = false;
  const auto keys = tensors.k.packed(tensors.kv_lengths),
             values = tensors.v.packed(tensors.kv_lengths);
  const auto offsets = upload<int32_t>({0, 9, 18, 27, /* keys */ 0, 140, 144, 221});
  params.key = keys.get();
  params.value = values.get();
  params.seqlen_k_ptr = nullptr;
  params.seqstart_q_ptr = static_cast<int32_t*>(offsets.get());
  params.seqstart_k_ptr = params.seqstart_q_ptr + 4;
  ASSERT_EQ(entry.second(params).message, "");
  tensors.expect_right(/*with_gradients=*/false);
}

constexpr std::pair<int, Run> kEntries[] = {
    {0, run_memory_efficient_attention},       {50, run_memory_efficient_attention_sm50},
    {70, run_memory_efficient_attention_sm70}, {75, run_memory_efficient_attention_sm75},
    {80, run_memory_efficient_attention_sm80}, {90, run_memory_efficient_attention_sm90}};

INSTANTIATE_TEST_SUITE_P(, Adapter,
                         ::testing::Combine(::testing::ValuesIn(kEntries), ::testing::Bool(),
                                            ::testing::Bool()));

TEST(AdapterLimits, AreNamed) {
  const auto status = [](auto change) {
    AdapterParams params;
    change(params);
    return run_memory_efficient_attention(params);
  };
  static constexpr int32_t kAnything = 0;
  EXPECT_EQ(status([](auto& p) { p.seqstart_k_ptr = &kAnything, p.is_kv_bsnh = false; }).message,
            "packed keys need is_kv_bsnh");
  EXPECT_EQ(status([](auto& p) { p.has_custom_right_padding = true; }).code,
            Status::Code::kInvalidArgument);
  EXPECT_EQ(status([](auto& p) { p.kv_sequence_length = 1; }).message,
            "max_sequence_length is below kv_sequence_length");

  EXPECT_FALSE(AdapterParams::need_workspace(256, true));
  EXPECT_TRUE(has_memory_efficient_attention(50, false));
  EXPECT_FALSE(has_memory_efficient_attention(52, true));
  EXPECT_TRUE(has_memory_efficient_attention(53, true));
}

}  // namespace
}  // namespace fused_mha::testing
