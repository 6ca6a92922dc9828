#include "host/device.h"

#include "host/status.h"

namespace fused_mha {

Status device_facts(int device, int arch, DeviceFacts& facts) {
  int major, minor;
  FUSED_MHA_TRY(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  FUSED_MHA_TRY(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  facts.arch = arch != 0 ? arch : 10 * major + minor;
  return as_status(
      cudaDeviceGetAttribute(&facts.multiprocessors, cudaDevAttrMultiProcessorCount, device));
}

Status DeviceGuard::enter(int device) {
  int current;
  FUSED_MHA_TRY(cudaGetDevice(&current));
  if (current != device) previous_ = current;
  // Even for the current device: a new thread has no context yet, and the TMA encoder needs one.
  return as_status(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

}  // namespace fused_mha
