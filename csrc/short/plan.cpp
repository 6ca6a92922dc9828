#include "short/plan.h"

#include "host/features.h"

namespace fused_mha::few_keys {
namespace {

using cutlass::ceil_div;

int steps_per_head(const Problem& problem, const Kernel& kernel) {
  return static_cast<int>(problem.heads / problem.kv_heads) *
         ceil_div(static_cast<int>(problem.queries), kernel.tiling.rows);
}

/// A block can sum the gradient of a bias if all its steps have the same part of it.
bool can_sum_scores(const Params& params, const Kernel& kernel) {
  const PerDimension sizes = own_sizes(params.problem, params.grad_bias.strides);
  return sizes[kOuter] * sizes[kBatch] == 1 && steps_per_head(params.problem, kernel) == 1;
}

}  // namespace

const Kernel* find_kernel(const Params& params, Direction direction, DeviceFacts device) {
  const Problem& problem = params.problem;
  const bool is_backward = direction == Direction::kBackward;
  if (device.arch < 80 || is_packed(params) || is_paged(params) || gathers(params) ||
      (is_backward && (needs_row_sums(params) || problem.is_key_shard)))
    return nullptr;
  if ((problem.head_size | problem.value_size) * element_bytes(problem.dtype) % kRunBytes != 0)
    return nullptr;
  const Pass pass = is_backward ? Pass::kDqDkDv : Pass::kOut;
  const Variant variant = variant_for(params, pass, /*needs_staging=*/false);
  const auto size = [](const Kernel& kernel) {
    return kernel.tiling.columns * kernel.tiling.columns * kernel.tiling.head_size;
  };
  const Kernel* best = nullptr;
  for (const Kernel& kernel : kernel_table()) {
    const fused_mha::Tiling& tiling = kernel.tiling;
    if (kernel.method != Method::kShort || tiling.pass != pass || tiling.columns < problem.keys ||
        !takes(tiling.variant, variant) || !fits(kernel, problem, device) ||
        (!kernel.accumulates && steps_per_head(problem, kernel) > 1) ||
        (is_backward && params.grad_bias.data && !can_sum_scores(params, kernel))) {
      continue;
    }
    if (!best || size(kernel) < size(*best)) best = &kernel;
  }
  return best;
}

void cut(const Params& params, DeviceFacts device, Launch& launch) {
  // Backward's splits are summed by two more kernels.
  constexpr int kMostSplits = 1024;
  const double steps_per_unit = launch.pass == Pass::kOut ? 0.5 : 1.5,
               steps_to_sum = launch.pass == Pass::kOut ? 0 : 3;
  const Problem& problem = params.problem;
  const Kernel& kernel = *launch.kernel;
  const int kv_heads = static_cast<int>(problem.kv_heads);
  const int heads = static_cast<int>(problem.outer * problem.batch) * kv_heads;
  const int steps = steps_per_head(problem, kernel), resident = resident_blocks(kernel, device);

  const auto time = [&](int splits) {
    return std::ceil(1.0 * heads * splits / resident) * (ceil_div(steps, splits) + steps_per_unit) +
           (splits > 1) * steps_to_sum;
  };
  int best = 1;
  for (int splits = 2; splits <= std::min({steps, kMostSplits, 4 * resident / heads}); ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  const int per_unit = ceil_div(steps, best), splits = ceil_div(steps, per_unit);

  launch.steps = {heads * splits, steps,
                  per_unit,       kv_heads,
                  splits,         ceil_div(static_cast<int>(problem.queries), kernel.tiling.rows)};
  launch.partition.heads = kv_heads;
  launch.partition.splits = splits;
  // A block then stays with one head, and with its bias.
  const int period = params.bias.data ? kv_heads : 1;
  launch.blocks = std::min(heads * splits, std::max(resident / period, 1) * period);
}

}  // namespace fused_mha::few_keys
