// `forward` and `backward` for a caller that makes one call many times.
#pragma once

#include "host/plan.h"

namespace fused_mha {

/// Fills an empty `plan`, and trusts any other. That must come from a call that succeeded, and
/// that differs from this one only in its stream and in the addresses of its tensors, which must
/// be aligned alike.
Status run(const Params& params, Direction direction, Plan& plan);

}  // namespace fused_mha
