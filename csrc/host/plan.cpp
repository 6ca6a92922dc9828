#include "host/plan.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <tuple>

#include "host/status.h"

namespace fused_mha {
namespace {

using cutlass::ceil_div;
using cutlass::round_up;

constexpr int kMaxHeadSize = 256;
constexpr int kMaxSplits = 32;
constexpr size_t kWorkspaceAlignment = 256;

Status check(const Problem& p, DeviceFacts device) {
  const auto sizes = {p.outer, p.batch,    p.queries,   p.keys,
                      p.heads, p.kv_heads, p.head_size, p.value_size};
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

/// A kernel's work items before any split, and their lengths in steps.
struct Workload {
  int tiles, units;
  int first, last, longest;
  double mean;

  int items() const { return tiles * units; }
};

Workload measure(const Problem& problem, const Tiling& tiling) {
  const bool owns_keys = tiling.owner() == Owner::kKeys;
  const Visibility by_query = Sequences(problem).visibility(0);
  const Visibility visibility = owns_keys ? by_query.transposed() : by_query;
  const int repeats = owns_keys ? static_cast<int>(problem.heads / problem.kv_heads) : 1;
  const auto steps = [&](int tile) {
    return visibility.walk(tile * tiling.rows, tiling.rows, tiling.columns, repeats).remaining;
  };

  Workload load{};
  load.tiles = ceil_div(visibility.rows, tiling.rows);
  load.units = static_cast<int>(problem.outer * problem.batch * problem.heads / repeats);
  load.first = steps(0);
  load.last = steps(load.tiles - 1);
  load.longest = std::max(load.first, load.last);
  // Lengths are piecewise linear in the tile, so a few samples describe them.
  const int samples = std::min(load.tiles, 16);
  for (int sample = 0; sample < samples; ++sample) {
    const int length = steps((2 * sample + 1) * load.tiles / (2 * samples));
    load.mean += static_cast<double>(length) / samples;
    load.longest = std::max(load.longest, length);
  }
  return load;
}

/// How many steps the slowest block takes, if opening and closing an item costs `overhead` steps.
double makespan(const Workload& load, double overhead, int splits, DeviceFacts device) {
  const double waves = static_cast<double>(load.items()) * splits / device.multiprocessors;
  const double longest = ceil_div(load.longest, splits) + overhead;
  // Uneven items run longest first, so the blocks finish within one short item of each other.
  const double balanced =
      waves * (load.mean / splits + overhead) + std::min(load.first, load.last) / splits;
  return std::clamp(balanced, longest, std::ceil(waves) * longest);
}

bool is_uneven(const Problem& problem) {
  return problem.causal != Causal::kNone || problem.window_left >= 0 || problem.window_right >= 0;
}

/// Ranks forward kernels of one head size. The constants are fitted to an H100 at head size 64.
double forward_cost(const Problem& problem, const Tiling& tiling, DeviceFacts device) {
  constexpr double kLatencyInRows = 150;  // A step of 192 rows takes 1.23 times one of 128.
  constexpr double kStepsPerItem = 1.05;
  // Where a diagonal cuts tiles that are not square, whole warpgroups see nothing of their first.
  const double diagonal = !is_uneven(problem) ? 0 : tiling.rows == tiling.columns ? 0.45 : 1.5;
  return (tiling.rows + kLatencyInRows) * tiling.columns *
         makespan(measure(problem, tiling), kStepsPerItem + diagonal, 1, device);
}

/// Splits the walks of a backward pass when whole ones would leave multiprocessors idle.
int choose_splits(const Workload& load, DeviceFacts device) {
  // Summing the parts costs a launch, and one trip through memory for each of them.
  constexpr double kStepsPerItem = 1.5, kStepsToSum = 3, kStepsPerPart = 0.04;
  constexpr int kWavesThatFill = 4;
  if (load.items() >= kWavesThatFill * device.multiprocessors) return 1;
  int best = 1;
  double best_time = makespan(load, kStepsPerItem, 1, device);
  for (int splits = 2; splits <= kMaxSplits; ++splits) {
    const double time = makespan(load, kStepsPerItem, splits, device) + kStepsToSum +
                        kStepsPerPart * load.items() * splits;
    if (time < best_time) std::tie(best, best_time) = std::pair(splits, time);
  }
  return best;
}

Launch plan_launch(const Problem& problem, const Kernel& kernel, DeviceFacts device) {
  // Enough waves of short items to fill in around the longest, and few enough to share L2.
  constexpr int kTailWaves = 6;
  const Workload load = measure(problem, kernel.tiling);
  Partition partition;
  partition.tiles = load.tiles;
  partition.splits = kernel.tiling.pass == Pass::kOut ? 1 : choose_splits(load, device);
  partition.units = load.units * partition.splits;
  partition.last_tile_first = load.last > load.first;
  if (is_uneven(problem)) {
    partition.tail_units =
        std::min(ceil_div(kTailWaves * device.multiprocessors, load.tiles), partition.units);
  }
  return {&kernel, partition, std::min(partition.work_items(), device.multiprocessors)};
}

/// The cheapest kernel for `pass` among those of the smallest head sizes that fit, or null.
const Kernel* find_kernel(const Problem& problem, Pass pass, DeviceFacts device) {
  const Kernel* best = nullptr;
  for (const Kernel& kernel : built_kernels()) {
    const Tiling& tiling = kernel.tiling;
    if (tiling.pass != pass || tiling.head_size < problem.head_size ||
        tiling.value_size < problem.value_size) {
      continue;
    }
    if (best && tiling.head_size != best->tiling.head_size) break;
    if (!best || (pass == Pass::kOut && forward_cost(problem, tiling, device) <
                                            forward_cost(problem, best->tiling, device))) {
      best = &kernel;
    }
  }
  return best;
}

/// Adding dQ in the pass of dK and dV saves two products per tile, but its float32 sums make four
/// more trips through memory. On an H100 the two routes tie at about 9 keys per channel.
bool should_add_grad_q(const Problem& problem, const Tiling& tiling) {
  constexpr double kKeysPerChannel = 9, kBytesThatStayInCache = 16 << 20;
  const Workload load = measure(problem, tiling);
  const double queries =
      static_cast<double>(problem.outer * problem.batch * problem.heads) * problem.queries;
  const double keys_per_query = load.mean * load.items() * tiling.rows * tiling.columns / queries;
  return keys_per_query > kKeysPerChannel * tiling.head_size ||
         queries * tiling.head_size * sizeof(float) <= kBytesThatStayInCache;
}

std::vector<const Kernel*> choose_kernels(const Problem& problem, Direction direction,
                                          DeviceFacts device) {
  const auto find = [&](Pass pass) { return find_kernel(problem, pass, device); };
  if (direction == Direction::kForward) return {find(Pass::kOut)};
  const Kernel* const single = problem.deterministic ? nullptr : find(Pass::kDqDkDv);
  if (single && should_add_grad_q(problem, single->tiling)) return {single};
  if (find(Pass::kDkDv)) return {find(Pass::kDkDv), find(Pass::kDq)};
  return {find(Pass::kDk), find(Pass::kDv), find(Pass::kDq)};
}

size_t reserve(Plan& plan, size_t bytes) {
  const size_t offset = plan.workspace_bytes;
  plan.workspace_bytes +=
      (bytes + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment;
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
  plan.uneven = is_uneven(problem);
  for (const Kernel* kernel : choose_kernels(problem, direction, device)) {
    if (!kernel) return unsupported("this build has no kernel for these head sizes");
    plan.launches.push_back(plan_launch(problem, *kernel, device));
  }

  const Launch& first = plan.launches.front();
  if (direction == Direction::kBackward || first.partition.work_items() > first.blocks) {
    reserve(plan, plan.launches.size() * sizeof(int));
  }
  if (direction == Direction::kBackward) plan_backward_workspace(problem, plan);
  return {};
}

}  // namespace fused_mha
