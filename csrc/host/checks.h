// The rules that a call's sizes and options must meet. None of them looks at an address's value.
#pragma once

#include "fused_mha/attention.h"

namespace fused_mha {

Status check_target(int arch, DType dtype);
Status check_call(const Params& params, Direction direction, int arch);

}  // namespace fused_mha
