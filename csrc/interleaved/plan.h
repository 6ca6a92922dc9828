// Chooses a GEMM kernel, and cuts one or two products into its blocks. It needs no GPU.
#pragma once

#include "fused_mha/interleaved.h"
#include "host/plan.h"
#include "interleaved/arguments.h"

namespace fused_mha::interleaved {

struct Plan {
  int family;
  const void* function;  ///< Null if this build left it out.
  Arguments arguments;
  int blocks, threads, shared_bytes;
};

/// A product without a result is left out.
Plan make_plan(const Params& params, DeviceFacts device, Kind kind, const Product& direct,
               const Product& transposed);

}  // namespace fused_mha::interleaved
