// Chooses a decoding kernel, and its teams.
#pragma once

#include "host/plan.h"

namespace fused_mha::decode {

/// Whether a forward has so few queries that whole tiles of them would waste the GPU.
bool has_few_queries(const Params& params);

/// Null if none fits.
const Kernel* find_kernel(const Params& params, DeviceFacts device);

/// Its buffers have no addresses yet.
Decode make_decode(const Params& params, const Kernel& kernel, DeviceFacts device);

/// Finishes the units that several teams shared, and checks the lengths.
cudaError_t merge(const Params& params, const ForwardArguments<portable::Source>& arguments,
                  const Decode& decode);

}  // namespace fused_mha::decode
