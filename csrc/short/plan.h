// Chooses a kernel for few keys, and cuts its work.
#pragma once

#include "host/plan.h"

namespace fused_mha::few_keys {

/// Null if the call is better served by tiles, or asks for what only they do.
const Kernel* find_kernel(const Params& params, Direction direction, DeviceFacts device);

/// Sets the launch's steps, splits and blocks.
void cut(const Params& params, DeviceFacts device, Launch& launch);

}  // namespace fused_mha::few_keys
