#include "sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include "host/status.h"

namespace fused_mha::sm90 {
namespace {

constexpr int kRank = 5;
constexpr int64_t kElementBytes = 2;

/// Fetched through the runtime, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                   nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

Status make_tensor_map(const Problem& problem, const InputTensor& tensor, int box_rows,
                       TensorMap& map) {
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
  auto address = reinterpret_cast<uintptr_t>(tensor.view.data);
  if (tensor.has_lengths) {  // See `TensorMap`.
    address -= tensor.rows * strides[0];
    sizes[kRank - 1] = tensor.rows + 1;
    strides[kRank - 2] = strides[0];
  }

  const cuuint32_t box[kRank] = {kPanelChannels, cuuint32_t(box_rows), 1, 1, 1};
  const cuuint32_t steps[kRank] = {1, 1, 1, 1, 1};
  const CUresult result = encode(&map.descriptor, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank,
                                 reinterpret_cast<void*>(address), sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    return {Status::Code::kCudaError, "cuTensorMapEncodeTiled gave error " + std::to_string(result)};
  }
  map.rows = static_cast<int>(tensor.rows);
  map.has_lengths = tensor.has_lengths;
  return {};
}

}  // namespace fused_mha::sm90
