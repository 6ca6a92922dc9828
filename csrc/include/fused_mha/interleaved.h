// The products of unfused attention on interleaved, time-major projections, as MXNet defines them.
//
//   queries_keys_values   [S, B, H * 3 * D]     each head holds q, k and v in turn
//   keys_values           [Sk, B, H * 2 * D]    each head holds k and v
//   queries, out          [Sq, B, H * D]
//   scores, attention     [B * H, Sq, Sk]       scores include the factor 1 / sqrt(D)
//
// Any size and any alignment will do, and sums are float32. Every function queues its work on
// `params.stream` and needs no workspace. With bad parameters it launches nothing.
#pragma once

#include <array>
#include <optional>

#include "fused_mha/attention.h"

namespace fused_mha::interleaved {

struct Params {
  DType dtype = DType::kFloat16;
  int arch = 0;  ///< Compute capability to plan for, as 90; 0 means the device's own.

  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;  ///< Equal to `queries` in self-attention.
  int64_t heads = 0;
  int64_t head_size = 0;

  int device = -1;  ///< -1 means the current device.
  cudaStream_t stream = nullptr;
};

/// The elements of its last dimension are adjacent.
struct Input {
  const void* data = nullptr;
  /// Of the first two dimensions, in elements and not negative, unless the tensor is dense.
  std::optional<std::array<int64_t, 2>> strides;
};

/// A gradient's slots that the function does not read become zero with `kWrite`, and are left
/// untouched with `kAccumulate` (MXNet's `kAddTo`).
enum class Mode { kWrite, kAccumulate };

/// Dense. A gradient whose `data` is null is not computed.
struct Output {
  void* data = nullptr;
  Mode mode = Mode::kWrite;
};

Status selfatt_qk(const Params& params, Input queries_keys_values, Output scores);
Status selfatt_qk_backward(const Params& params, Input grad_scores, Input queries_keys_values,
                           Output grad_queries_keys_values);

Status selfatt_valatt(const Params& params, Input queries_keys_values, Input attention, Output out);
Status selfatt_valatt_backward(const Params& params, Input grad_out, Input queries_keys_values,
                               Input attention, Output grad_queries_keys_values,
                               Output grad_attention);

Status encdec_qk(const Params& params, Input queries, Input keys_values, Output scores);
Status encdec_qk_backward(const Params& params, Input grad_scores, Input queries, Input keys_values,
                          Output grad_queries, Output grad_keys_values);

Status encdec_valatt(const Params& params, Input keys_values, Input attention, Output out);
Status encdec_valatt_backward(const Params& params, Input grad_out, Input keys_values,
                              Input attention, Output grad_keys_values, Output grad_attention);

}  // namespace fused_mha::interleaved
