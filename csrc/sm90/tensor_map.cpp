#include "sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <climits>
#include <numeric>

#include "host/status.h"

namespace fused_mha::sm90 {
namespace {

constexpr int kRank = 5;
constexpr int64_t kElementBytes = 2;
/// `kEndRow` steps of this size come back to the same 64-bit address.
constexpr cuuint64_t kWrapBytes = UINT64_MAX / TensorMap::kEndRow + 1;

/// Fetched through the runtime, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                   nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

Status make_tensor_map(const Problem& problem, const InputTensor& tensor, int box_rows,
                       int box_channels, TensorMap& map) {
  static const auto encode = find_encoder();
  if (!encode) return {Status::Code::kCudaError, "the driver has no cuTensorMapEncodeTiled"};

  // A dimension of size 1 may carry any stride, which TMA would refuse.
  const auto bytes = [](int64_t size, int64_t stride) -> cuuint64_t {
    return size == 1 ? 0 : stride * kElementBytes;
  };
  const Strides& from = tensor.view.strides;
  cuuint64_t sizes[kRank] = {cuuint64_t(tensor.channels), cuuint64_t(tensor.rows),
                             cuuint64_t(tensor.heads), cuuint64_t(problem.batch),
                             cuuint64_t(problem.outer)};
  cuuint64_t strides[kRank - 1] = {bytes(tensor.rows, from.row), bytes(tensor.heads, from.head),
                                   bytes(problem.batch, from.batch),
                                   bytes(problem.outer, from.outer)};
  map = {{}, tensor.has_lengths, 1, 0};
  if (tensor.has_lengths) {  // See `TensorMap`.
    const cuuint64_t row_bytes = strides[0], item_bytes = strides[problem.batch == 1 ? 3 : 2];
    const cuuint64_t unit = std::max<cuuint64_t>(std::gcd(row_bytes, item_bytes), 16);
    const cuuint64_t units =
        ((problem.outer * problem.batch - 1) * item_bytes + tensor.rows * row_bytes) / unit + 1;
    if (units > INT_MAX) return unsupported("with lengths, these strides may span only 32 GB");
    map.item_step = static_cast<int>(item_bytes / unit);
    map.row_step = static_cast<int>(row_bytes / unit);
    sizes[1] = TensorMap::kEndRow;
    sizes[3] = units;
    strides[2] = unit;
    sizes[4] = TensorMap::kEndRow + 1;
    strides[3] = -row_bytes % kWrapBytes;
  }

  const cuuint32_t box[kRank] = {cuuint32_t(box_channels), cuuint32_t(box_rows), 1, 1, 1};
  const cuuint32_t steps[kRank] = {1, 1, 1, 1, 1};
  const CUresult result = encode(
      &map.descriptor, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(tensor.view.data),
      sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_channels == kPanelChannels ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    return {Status::Code::kCudaError,
            "cuTensorMapEncodeTiled gave error " + std::to_string(result)};
  }
  return {};
}

}  // namespace fused_mha::sm90
