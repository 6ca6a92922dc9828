// Attention forward under the names that ONNX Runtime's callers use. It needs no workspace.
#pragma once

#include "fused_mha/attention.h"

namespace fused_mha {

/// Tensors are dense, on the current device and aligned to 16 bytes, as are their heads.
struct MemoryEfficientAttentionParams {
  int32_t sm = 0;  ///< The GPU's compute capability, as 86; 0 means that of the current device.
  bool is_half = false;    ///< float16, or else float32.
  bool is_kv_bsnh = true;  ///< If false, K and V are `[B, N, max_sequence_length, H]`.
  int32_t batch_size = 0;
  int32_t num_heads = 0;
  int32_t sequence_length = 0;
  int32_t kv_sequence_length = 0;
  int32_t max_sequence_length = 0;  ///< The rows that K and V have room for.
  int32_t qk_head_size = 0;
  int32_t v_head_size = 0;
  bool causal = false;                ///< The last query lines up with the last key.
  bool is_attn_bias_batched = false;  ///< The bias is `[B, N, S, L]`, or else `[1, N, S, L]`.
  float scale = 1.0f;

  /// Optional, both or neither: `B + 1` offsets into packed rows, on the device. The two lengths
  /// above then bound each item's.
  const int32_t* seqstart_q_ptr = nullptr;
  const int32_t* seqstart_k_ptr = nullptr;
  const int32_t* seqlen_k_ptr = nullptr;  ///< Optional: the valid keys of each item, on the device.
  bool has_custom_right_padding = false;  ///< Requires `seqlen_k_ptr`, and ignores offsets.

  const void* query = nullptr;  ///< `[B, S, N, qk_head_size]`
  const void* key = nullptr;
  const void* value = nullptr;
  const void* attn_bias = nullptr;  ///< Optional, of the queries' type.
  void* output = nullptr;           ///< `[B, S, N, v_head_size]`
  void* workspace = nullptr;        ///< Not used.
  cudaStream_t stream = nullptr;

  static bool need_workspace(size_t /*v_head_size*/, bool /*is_float*/) { return false; }
};

Status run_memory_efficient_attention(const MemoryEfficientAttentionParams& params);

/// These ignore `params.sm`, and run the kernels written for the SM in their name.
Status run_memory_efficient_attention_sm50(const MemoryEfficientAttentionParams& params);
Status run_memory_efficient_attention_sm70(const MemoryEfficientAttentionParams& params);
Status run_memory_efficient_attention_sm75(const MemoryEfficientAttentionParams& params);
Status run_memory_efficient_attention_sm80(const MemoryEfficientAttentionParams& params);
Status run_memory_efficient_attention_sm90(const MemoryEfficientAttentionParams& params);

/// Whether such a GPU can run it at all. `is_supported` also asks what this build contains.
inline bool has_memory_efficient_attention(int32_t sm, bool is_half) {
  return sm >= (is_half ? 53 : 50);
}

}  // namespace fused_mha
