// Chooses the gather kernels, and how finely they cut hub rows.
#pragma once

#include "sparse/arguments.h"

namespace fused_mha::sparse {

const Kernel* find_kernel(const Params& params, Pass pass);

/// The launch for rows. Its buffers have no addresses yet.
Gather make_gather(const Params& params, Pass pass);

/// The launch that comes before that one, if it has `pieces`.
Gather for_pieces(Gather for_rows, const Problem& problem);

}  // namespace fused_mha::sparse
