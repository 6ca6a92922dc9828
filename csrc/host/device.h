// What the library knows of a GPU, and how it enters one.
#pragma once

#include "host/plan.h"

namespace fused_mha {

/// Makes a device current for a scope.
class DeviceScope {
 public:
  DeviceScope() = default;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  /// A negative `device` means the current one.
  Status enter(int device);

  /// The facts to plan by, with `arch` in place of the device's own unless that is 0.
  Status facts(int arch, DeviceFacts& facts) const;

 private:
  int device_ = -1, previous_ = -1;
};

Status no_kernels(int family);

/// These ready a kernel for a launch on the current device, or say why this build cannot.
Status load_kernel(const Kernel& kernel, DType dtype);
Status load_function(const void* function, int shared_bytes, int family);

/// Whether `device` can run this build's kernels for `arch` and `dtype`.
Status runs_on(int device, int arch, DType dtype);

}  // namespace fused_mha
