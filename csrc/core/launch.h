// Launches a call's kernels one after another.
//
// With the sm90 family, a kernel may start before the one in front of it ends, which hides its
// launch. So every kernel of such a call must `await_earlier_kernels` before it touches memory.
#pragma once

#include <cutlass/numeric_types.h>

#include "host/families.h"

namespace fused_mha {

/// Calls `choose` with a value of the element type.
template <class Choose>
auto for_dtype(DType dtype, Choose choose) {
  return dtype == DType::kFloat16    ? choose(cutlass::half_t{})
         : dtype == DType::kBFloat16 ? choose(cutlass::bfloat16_t{})
                                     : choose(float{});
}

/// `params.problem.arch` is the one that was planned for.
inline cudaError_t launch_function(const void* kernel, dim3 blocks, int threads, int shared_bytes,
                                   const Params& params, void** arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const Problem& problem = params.problem;
  const bool overlaps =
      family_for(problem.arch, problem.dtype, !problem.forward_without_workspace) == 90;
  const cudaLaunchConfig_t config{blocks,        dim3(threads), size_t(shared_bytes),
                                  params.stream, &overlap,      overlaps};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), dim3 blocks, int threads, const Params& params,
                   std::decay_t<Arguments>... arguments) {
  void* pointers[] = {&arguments...};
  return launch_function(reinterpret_cast<const void*>(kernel), blocks, threads, 0, params,
                         pointers);
}

#ifdef __CUDACC__
CUTLASS_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

CUTLASS_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

CUTLASS_DEVICE void await_earlier_kernels() {
  admit_next_kernel();
  wait_for_earlier_kernels();
}
#endif

}  // namespace fused_mha
