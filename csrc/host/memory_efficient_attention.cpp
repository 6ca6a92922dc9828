#include "fused_mha/memory_efficient_attention.h"

#include "host/status.h"

namespace fused_mha {
namespace {

Strides rows_first(int64_t rows, int64_t heads, int64_t channels) {
  return {0, rows * heads * channels, heads * channels, channels};
}

Strides heads_first(int64_t rows, int64_t heads, int64_t channels) {
  return {0, rows * heads * channels, channels, rows * channels};
}

Status run(const MemoryEfficientAttentionParams& from, int arch) {
  if (from.has_custom_right_padding && !from.seqlen_k_ptr) {
    return invalid("has_custom_right_padding is set, but seqlen_k_ptr is null");
  }
  if (from.seqstart_k_ptr && !from.has_custom_right_padding && !from.is_kv_bsnh) {
    return invalid("packed keys need is_kv_bsnh");
  }
  if (from.max_sequence_length < from.kv_sequence_length) {
    return invalid("max_sequence_length is below kv_sequence_length");
  }

  Params params;
  Problem& problem = params.problem;
  problem.dtype = from.is_half ? DType::kFloat16 : DType::kFloat32;
  problem.arch = arch;
  problem.batch = from.batch_size;
  problem.queries = from.sequence_length;
  problem.keys = from.kv_sequence_length;
  problem.heads = problem.kv_heads = from.num_heads;
  problem.head_size = from.qk_head_size;
  problem.value_size = from.v_head_size;
  problem.scale = from.scale;
  problem.causal = from.causal ? Causal::kBottomRight : Causal::kNone;
  problem.forward_without_workspace = true;

  const auto kv_strides = from.is_kv_bsnh ? rows_first : heads_first;
  params.q = {from.query, rows_first(problem.queries, problem.heads, problem.head_size)};
  params.k = {from.key, kv_strides(from.max_sequence_length, problem.heads, problem.head_size)};
  params.v = {from.value, kv_strides(from.max_sequence_length, problem.heads, problem.value_size)};
  params.out = {from.output, rows_first(problem.queries, problem.heads, problem.value_size)};
  params.kv_lengths.data = from.seqlen_k_ptr;
  if (!from.has_custom_right_padding) {
    params.q_offsets.data = from.seqstart_q_ptr;
    params.kv_offsets.data = from.seqstart_k_ptr;
  }
  const int64_t scores = problem.queries * problem.keys;
  params.bias = {
      from.attn_bias,
      {0, from.is_attn_bias_batched ? problem.heads * scores : 0, scores, problem.keys, 1}};
  params.stream = from.stream;
  return forward(params);
}

}  // namespace

Status run_memory_efficient_attention(const MemoryEfficientAttentionParams& params) {
  return run(params, params.sm);
}

Status run_memory_efficient_attention_sm50(const MemoryEfficientAttentionParams& params) {
  return run(params, 50);
}

Status run_memory_efficient_attention_sm70(const MemoryEfficientAttentionParams& params) {
  return run(params, 70);
}

Status run_memory_efficient_attention_sm75(const MemoryEfficientAttentionParams& params) {
  return run(params, 75);
}

Status run_memory_efficient_attention_sm80(const MemoryEfficientAttentionParams& params) {
  return run(params, 80);
}

Status run_memory_efficient_attention_sm90(const MemoryEfficientAttentionParams& params) {
  return run(params, 90);
}

}  // namespace fused_mha
