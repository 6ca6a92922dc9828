#include "host/device.h"

#include "host/status.h"

namespace fused_mha {
namespace {

/// Any built kernel of the family that serves `arch` and `dtype`.
Status find_built(int arch, DType dtype, const Kernel*& found) {
  FUSED_MHA_TRY(check_target(arch, dtype));
  const int family = family_for(arch, dtype, /*may_split=*/true);
  for (const Kernel& kernel : kernel_table()) {
    found = &kernel;
    // The largest heads' kernels are also built for later GPUs.
    if (kernel.method == Method::kTiles && kernel.family == family &&
        kernel.tiling.head_size <= 256 && kernel.function(dtype))
      return {};
  }
  return no_kernels(family);
}

}  // namespace

Status DeviceScope::enter(int device) {
  FUSED_MHA_TRY(cudaGetDevice(&previous_));
  device_ = device < 0 ? previous_ : device;
  // Even for the current device: a new thread has no context yet, and the TMA encoder needs one.
  return as_status(cudaSetDevice(device_));
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Status DeviceScope::facts(int arch, DeviceFacts& facts) const {
  int major, minor;
  FUSED_MHA_TRY(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device_));
  FUSED_MHA_TRY(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device_));
  facts.arch = arch != 0 ? arch : 10 * major + minor;
  FUSED_MHA_TRY(cudaDeviceGetAttribute(&facts.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                       device_));
  return as_status(
      cudaDeviceGetAttribute(&facts.multiprocessors, cudaDevAttrMultiProcessorCount, device_));
}

Status no_kernels(int family) {
  return unsupported("this build has no sm" + std::to_string(family) + " kernels");
}

Status load_kernel(const Kernel& kernel, DType dtype) {
  if (!kernel.function(dtype)) return unsupported(std::string("this build has no ") + kernel.name);
  return load_function(kernel.function(dtype), kernel.code.shared_bytes, kernel.family);
}

Status load_function(const void* function, int shared_bytes, int family) {
  const cudaError_t error =
      cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (error != cudaErrorNoKernelImageForDevice && error != cudaErrorInvalidDeviceFunction) {
    return as_status(error);
  }
  cudaGetLastError();  // This is an answer, and must not fail the caller's next check.
  return unsupported("this build's sm" + std::to_string(family) +
                     " kernels were not compiled for this GPU");
}

Status runs_on(int device, int arch, DType dtype) {
  const Kernel* kernel;
  FUSED_MHA_TRY(find_built(arch, dtype, kernel));
  DeviceScope scope;
  FUSED_MHA_TRY(scope.enter(device));
  return load_kernel(*kernel, dtype);
}

Status is_supported(int sm, DType dtype) {
  const Kernel* kernel;
  return find_built(sm, dtype, kernel);
}

}  // namespace fused_mha
