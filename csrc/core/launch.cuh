// What the small kernels have in common.
#pragma once

#include <cutlass/numeric_types.h>

#include "fused_mha/attention.h"

namespace fused_mha {

/// Calls `choose` with a value of the element type.
template <class Choose>
auto for_dtype(DType dtype, Choose choose) {
  return dtype == DType::kFloat16    ? choose(cutlass::half_t{})
         : dtype == DType::kBFloat16 ? choose(cutlass::bfloat16_t{})
                                     : choose(float{});
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), dim3 blocks, int threads, const Params& params,
                   std::decay_t<Arguments>... arguments) {
  void* pointers[] = {&arguments...};
  return cudaLaunchKernel(kernel, blocks, threads, pointers, 0, params.stream);
}

}  // namespace fused_mha
