#include "host/plan.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "host/status.h"
#ifdef TUNE
double knob(const char*, double);
#else
#define knob(name, value) value
#endif

namespace fused_mha {
namespace {

using cutlass::ceil_div;
using cutlass::round_up;

constexpr int kMaxHeadSize = 256;
constexpr int kMaxSplits = 32;
constexpr size_t kWorkspaceAlignment = 256;

Status check(const Problem& p, DeviceFacts device) {
  const auto sizes = {p.outer, p.batch, p.queries, p.keys, p.heads, p.kv_heads, p.head_size, p.value_size};
  if (std::min(sizes) < 0) return invalid("a size is negative");
  if (std::min(sizes) == 0) return unsupported("a size is 0");
  if (p.heads % p.kv_heads != 0) return invalid("heads is not a multiple of kv_heads");
  if (std::min(p.window_left, p.window_right) < -1) return invalid("a window side is below -1");
  if (!std::isfinite(p.scale)) return invalid("scale is not finite");

  if (device.arch != 90) {
    return unsupported("there are no kernels for SM " + std::to_string(device.arch));
  }
  if (p.dtype == DType::kFloat32) return unsupported("there are no kernels for float32");
  if (std::max(p.head_size, p.value_size) > kMaxHeadSize) {
    return unsupported("kernels take head sizes up to " + std::to_string(kMaxHeadSize));
  }
  if (std::max(p.queries, p.keys) > kMaxLength) {
    return unsupported("kernels take lengths up to " + std::to_string(kMaxLength));
  }
  // Work items, steps and row blocks are counted in ints, with a tile's padding on top.
  const double padded_rows = static_cast<double>(std::max(p.queries, p.keys)) + 256;
  if (padded_rows / PartialSums::kBlockRows * p.outer * p.batch * p.heads > INT_MAX / 4) {
    return unsupported("there are too many rows over all items and heads");
  }
  return {};
}

/// The length of a kernel's work items, in steps, before any split.
struct Steps {
  double mean;
  int first, last, longest;
};

Steps count_steps(const Problem& problem, const Tiling& tiling, int tiles) {
  Visibility visibility = Sequences(problem).visibility(0);
  int repeats = 1;
  if (tiling.owner() == Owner::kKeys) {
    visibility = visibility.transposed();
    repeats = static_cast<int>(problem.heads / problem.kv_heads);
  }
  const auto of_tile = [&](int tile) {
    return visibility.walk(tile * tiling.rows, tiling.rows, tiling.columns, repeats).remaining;
  };
  // Lengths are piecewise linear in the tile, so a few samples describe them.
  const int samples = std::min(tiles, 8);
  Steps steps{0, of_tile(0), of_tile(tiles - 1), 0};
  steps.longest = std::max(steps.first, steps.last);
  for (int sample = 0; sample < samples; ++sample) {
    const int length = of_tile((2 * sample + 1) * tiles / (2 * samples));
    steps.mean += static_cast<double>(length) / samples;
    steps.longest = std::max(steps.longest, length);
  }
  return steps;
}

/// How many steps the slowest block takes.
double makespan(int work_items, const Steps& steps, int splits, int multiprocessors) {
  constexpr double kStepsPerItem = 1.5;  // Loading the owned tile and storing the result.
  const int items = work_items * splits;
  const double longest = ceil_div(steps.longest, splits) + kStepsPerItem;
  const double mean = steps.mean / splits + kStepsPerItem;
  const double whole_waves = ceil_div(items, multiprocessors) * longest;
  const double balanced = std::max(longest, mean * items / multiprocessors) + (steps.first + steps.last == 2 * steps.longest ? longest : std::min(steps.first, steps.last) / splits);
  return std::min(whole_waves, balanced);
}

/// Splits the walks of a backward pass when whole ones would leave multiprocessors idle.
int choose_splits(int work_items, const Steps& steps, int multiprocessors) {
  // Summing the parts costs a launch, and one trip through memory for each of them.
  constexpr double kStepsToSum = 3, kStepsPerPart = 0.04;
  int best = 1;
  double best_time = makespan(work_items, steps, 1, multiprocessors);
  for (int splits = 2; splits <= kMaxSplits && work_items < 4 * multiprocessors; ++splits) {
    const double time = makespan(work_items, steps, splits, multiprocessors) + kStepsToSum +
                        kStepsPerPart * work_items * splits;
    if (time < best_time) std::tie(best, best_time) = std::pair(splits, time);
  }
  return best;
}

Launch plan_launch(const Problem& problem, const Kernel& kernel, DeviceFacts device, bool uneven) {
  const Tiling& tiling = kernel.tiling;
  const bool owns_keys = tiling.owner() == Owner::kKeys;
  Partition partition;
  partition.tiles = ceil_div(static_cast<int>(owns_keys ? problem.keys : problem.queries), tiling.rows);
  partition.units = static_cast<int>(problem.outer * problem.batch *
                                     (owns_keys ? problem.kv_heads : problem.heads));
  const Steps steps = count_steps(problem, tiling, partition.tiles);
  if (tiling.pass != Pass::kOut) {
    partition.splits = choose_splits(partition.work_items(), steps, device.multiprocessors);
    partition.splits = knob("splits", partition.splits);
    partition.units *= partition.splits;
  }
  partition.last_tile_first = steps.last > steps.first;
  if (uneven) {
    // Enough short items to fill in around the longest: they average half its length.
    const int tail_items = knob("tail", 6) * device.multiprocessors;
    partition.tail_units = std::min(ceil_div(tail_items, partition.tiles), partition.units);
  }
  return {&kernel, partition, std::min(partition.work_items(), device.multiprocessors)};
}

const Kernel* find_kernel(const Problem& problem, Pass pass) {
  for (const Kernel& kernel : built_kernels()) {
    const Tiling& tiling = kernel.tiling;
    if (tiling.pass == pass && tiling.head_size >= problem.head_size &&
        tiling.value_size >= problem.value_size) {
      return &kernel;
    }
  }
  return nullptr;
}

std::vector<const Kernel*> choose_kernels(const Problem& problem, Direction direction) {
  const auto find = [&](Pass pass) { return find_kernel(problem, pass); };
  if (direction == Direction::kForward) return {find(Pass::kOut)};
  if (!problem.deterministic && find(Pass::kDqDkDv)) return {find(Pass::kDqDkDv)};
  if (find(Pass::kDkDv)) return {find(Pass::kDkDv), find(Pass::kDq)};
  return {find(Pass::kDk), find(Pass::kDv), find(Pass::kDq)};
}

size_t reserve(Plan& plan, size_t bytes) {
  const size_t offset = plan.workspace_bytes;
  plan.workspace_bytes += (bytes + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment;
  return offset;
}

void plan_backward_workspace(const Problem& problem, Plan& plan) {
  const int items = static_cast<int>(problem.outer * problem.batch);
  const auto reserve_sums = [&](int splits, int64_t heads, int64_t rows, int channels) {
    const PartialSums sums{nullptr, splits, items * static_cast<int>(heads),
                           ceil_div(static_cast<int>(rows), PartialSums::kBlockRows),
                           channels / PartialSums::kBlockChannels};
    return PlannedSums{sums, reserve(plan, splits * sums.floats_per_split() * sizeof(float))};
  };

  for (const Launch& launch : plan.launches) {
    const Tiling& tiling = launch.kernel->tiling;
    const int query_tile = tiling.owner() == Owner::kKeys ? tiling.columns : tiling.rows;
    plan.padded_queries =
        std::max(plan.padded_queries, round_up(static_cast<int>(problem.queries), query_tile));

    const int splits = launch.partition.splits;
    if (tiling.pass == Pass::kDqDkDv) {
      plan.grad_q = reserve_sums(1, problem.heads, problem.queries, tiling.head_size);
    }
    if (splits == 1) continue;
    if (tiling.pass == Pass::kDq) {
      plan.grad_q = reserve_sums(splits, problem.heads, problem.queries, tiling.head_size);
    }
    if (tiling.makes_grad_k()) {
      plan.grad_k = reserve_sums(splits, problem.kv_heads, problem.keys, tiling.head_size);
    }
    if (tiling.makes_grad_v()) {
      plan.grad_v = reserve_sums(splits, problem.kv_heads, problem.keys, tiling.value_size);
    }
  }
  const size_t statistic_bytes = sizeof(float) * items * problem.heads * plan.padded_queries;
  plan.lse_log2_offset = reserve(plan, statistic_bytes);
  plan.minus_delta_offset = reserve(plan, statistic_bytes);
}

}  // namespace

Status make_plan(const Problem& problem, Direction direction, DeviceFacts device, Plan& plan) {
  FUSED_MHA_TRY(check(problem, device));
  plan = {};
  plan.uneven = problem.causal != Causal::kNone || problem.window_left >= 0 || problem.window_right >= 0;
  for (const Kernel* kernel : choose_kernels(problem, direction)) {
    if (!kernel) return unsupported("this build has no kernel for these head sizes");
    plan.launches.push_back(plan_launch(problem, *kernel, device, plan.uneven));
  }

  const Launch& first = plan.launches.front();
  if (direction == Direction::kBackward || first.partition.work_items() > first.blocks) {
    reserve(plan, plan.launches.size() * sizeof(int));
  }
  if (direction == Direction::kBackward) plan_backward_workspace(problem, plan);
  return {};
}

}  // namespace fused_mha
