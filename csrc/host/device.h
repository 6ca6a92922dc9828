// What the library knows of a GPU, and how it enters one.
#pragma once

#include "host/plan.h"

namespace fused_mha {

/// The facts to plan by: those of `device`, with `arch` in place of its own unless that is 0.
Status device_facts(int device, int arch, DeviceFacts& facts);

/// Makes a device current for a scope.
class DeviceGuard {
 public:
  DeviceGuard() = default;
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

  Status enter(int device);

 private:
  int previous_ = -1;
};

}  // namespace fused_mha
