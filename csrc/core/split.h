// Inputs that a family's tensor cores do not take, rewritten for their float16 products.
//
//   x[row, channel] = row_factor * channel_factor * (high + low) / kSplitUnit
//
// Both factors are powers of two, so they cost no accuracy. `high` and `low` are float16, with 22
// bits between them; bfloat16 needs only `high`. A row's factor is the size of its largest element.
// Channels' factors are 1 unless a channel is far smaller than that in all rows. Those of Q and K,
// and those of dO and V, are reciprocal, and so drop out of the sums over channels.
#pragma once

#include "core/scheduler.h"

namespace fused_mha {

/// A row's largest element lands in [2^14, 2^15), which leaves `low` 17 binades of full precision.
inline constexpr int kSplitExponent = 14;
inline constexpr float kSplitUnit = 1 << kSplitExponent;

constexpr int split_parts(DType dtype) { return dtype == DType::kFloat32 ? 2 : 1; }

/// Laid out as `RowStatistics` are. Finite everywhere, and 0 for padding.
struct RowFactors {
  float* data = nullptr;
  int64_t item_stride = 0, head_stride = 0;

  /// `offset` is that of a packed item.
  CUTLASS_HOST_DEVICE float* of(int item, int head, int offset) const {
    return data + item * item_stride + head * head_stride + (offset & -PartialSums::kBlockRows);
  }
};

/// A table with a line of channels for each item, key head and `Tensor`.
template <class T>
struct PerChannel {
  /// `kValue` is V in forward, and dO in backward.
  enum Tensor { kQ, kK, kValue, kTensors };

  T* data = nullptr;
  int kv_heads = 0, pitch = 0;

  CUTLASS_HOST_DEVICE T* of(int item, int kv_head, int tensor) const {
    return data + ((int64_t{item} * kv_heads + kv_head) * kTensors + tensor) * pitch;
  }
};

using ChannelFactors = PerChannel<float>;

/// What an attention kernel needs to undo the scaling. In forward, only Q is owned.
struct SplitFactors {
  RowFactors owned, owned_value, streamed, streamed_value;
  ChannelFactors channels;
  const int* scales_channels = nullptr;  ///< Whether any channel's factor is not 1.
};

/// The workspace of the split inputs.
struct Split {
  /// A head's parts are adjacent heads of `view`. Rows are padded with zeros to whole runs.
  struct Tensor {
    Output view;
    RowFactors factors;
    int padded_rows = 0;
  };

  int parts = 0;  ///< 0 if the inputs are taken as they are.
  Tensor q, k, v, grad_out;
  ChannelFactors channels;

  /// These two are adjacent, and `scratch_bytes` long together.
  int* scales_channels = nullptr;
  PerChannel<uint8_t> levels;
  size_t scratch_bytes = 0;
};

/// Splits K and V, and those of Q and dO that it has room for.
cudaError_t split_inputs(const Params& params, const Split& split);

}  // namespace fused_mha
