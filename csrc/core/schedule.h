// Fills in, on the GPU, the parts of a `Partition` that depend on data.
#pragma once

#include "core/survey.h"

namespace fused_mha {

/// One attention kernel's view of the problem.
struct Schedule {
  Scheduler scheduler;
  Owner owner;
  int rows, columns;
  int flags;  ///< All that a `Step` of this problem can have.
};

/// Makes the lists and the order, if the partition has them. Also zeroes `counter` if given, and
/// fails a device assertion on a bad length or offset.
cudaError_t make_schedule(const Params& params, const Survey& survey, const Schedule& schedule,
                          int* counter);

}  // namespace fused_mha
