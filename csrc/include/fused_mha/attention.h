// Exact fused attention on NVIDIA GPUs. Nothing here allocates or waits for the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace fused_mha {

enum class DType { kFloat16, kBFloat16, kFloat32 };

/// Which query and key line up on the causal diagonal.
enum class Causal { kNone, kBottomRight, kTopLeft };

enum class Direction { kForward, kBackward };

struct [[nodiscard]] Status {
  enum class Code { kOk, kInvalidArgument, kUnsupported, kCudaError };

  Code code = Code::kOk;
  std::string message;

  bool ok() const { return code == Code::kOk; }
  explicit operator bool() const { return ok(); }
};

/// Sizes and options: all that decides which kernels run.
struct Problem {
  DType dtype = DType::kFloat16;
  int arch = 0;  ///< Compute capability to plan for, as 90; 0 means the device's own.

  int64_t outer = 1;  ///< Two batch dimensions: item `o * batch + b` is at `(o, b)`.
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;

  float scale = 1.0f;
  Causal causal = Causal::kNone;
  int64_t window_left = -1;  ///< -1 leaves a side open.
  int64_t window_right = -1;
  int64_t query_position = 0;  ///< Where row 0 stands, when these rows are a shard of a sequence.
  int64_t key_position = 0;

  bool deterministic = false;  ///< Makes backward bitwise repeatable; forward always is.
  /// Forward then needs no workspace, but may balance uneven work less well.
  bool forward_without_workspace = false;
};

/// Strides of an `[outer, batch, row, head, channel]` tensor, in elements.
struct Strides {
  int64_t outer = 0;
  int64_t batch = 0;
  int64_t row = 0;
  int64_t head = 0;
  int64_t channel = 1;
};

template <class Pointer>
struct View {
  Pointer data = nullptr;
  Strides strides;
};

/// Needs adjacent channels, and an address and other strides that are multiples of 16 bytes.
using Input = View<const void*>;
/// Takes any strides and alignment.
using Output = View<void*>;

/// One length per item, on the device. Lengths need `outer == 1`.
struct Lengths {
  const void* data = nullptr;
  bool is_int64 = false;
};

struct Params {
  Problem problem;

  Input q, k, v;
  Lengths q_lengths, kv_lengths;
  Output out;            ///< Backward reads it, under the rule for an `Input`.
  float* lse = nullptr;  ///< `[item, head, query]`, contiguous. Only backward requires it.

  Input grad_out;
  const float* grad_lse = nullptr;  ///< Optional, laid out as `lse`.
  Output grad_q, grad_k, grad_v;

  void* workspace = nullptr;  ///< Aligned to 16 bytes; its contents do not matter.
  size_t workspace_size = 0;
  int device = -1;  ///< -1 means the current device.
  cudaStream_t stream = nullptr;
};

/// Whether this build has kernels for a compute capability, such as 86, and a dtype.
Status is_supported(int sm, DType dtype);

/// Depends on `problem` and `device` alone. It is 0 if the call would fail, and that then says why.
size_t workspace_bytes(const Params& params, Direction direction);

/// Enough for either direction.
size_t workspace_bytes(const Params& params);

/// These queue their work on `params.stream`. With bad parameters they launch nothing.
Status forward(const Params& params);
Status backward(const Params& params);

}  // namespace fused_mha
