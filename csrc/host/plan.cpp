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
  const std::pair<const char*, int64_t> sizes[] = {
      {"outer", p.outer},         {"batch", p.batch},          {"queries", p.queries},
      {"keys", p.keys},           {"heads", p.heads},          {"kv_heads", p.kv_heads},
      {"head_size", p.head_size}, {"value_size", p.value_size}};
  const auto [name, smallest] = *std::min_element(
      std::begin(sizes), std::end(sizes), [](auto a, auto b) { return a.second < b.second; });
  if (smallest < 0) return invalid(std::string(name) + " is negative");
  if (smallest == 0) return unsupported(std::string(name) + " is 0");
  if (p.heads % p.kv_heads != 0) return invalid("heads is not a multiple of kv_heads");
  if (std::min(p.window_left, p.window_right) < -1) return invalid("a window side is below -1");
  if (!std::isfinite(p.scale)) return invalid("scale is not finite");

  FUSED_MHA_TRY(check_target(device.arch, p.dtype));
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

/// At their register counts, a multiprocessor holds about 256 threads.
int blocks_by_registers(const Kernel& kernel) { return std::max(256 / kernel.threads, 1); }

int resident_blocks(const Kernel& kernel, DeviceFacts device) {
  return device.multiprocessors * blocks_by_registers(kernel);
}

/// How many steps the slowest block takes, if opening and closing an item costs `overhead` steps.
double makespan(const Workload& load, double overhead, int splits, int blocks) {
  const double waves = static_cast<double>(load.items()) * splits / blocks;
  const double longest = ceil_div(load.longest, splits) + overhead;
  // Uneven items run longest first, so the blocks finish within one short item of each other.
  const double balanced =
      waves * (load.mean / splits + overhead) + std::min(load.first, load.last) / splits;
  return std::clamp(balanced, longest, std::ceil(waves) * longest);
}

bool is_uneven(const Problem& problem) {
  return problem.causal != Causal::kNone || problem.window_left >= 0 || problem.window_right >= 0;
}

/// Ranks sm90 forward kernels of one head size. The constants are fitted to an H100 at head
/// size 64.
double forward_cost(const Problem& problem, const Kernel& kernel, DeviceFacts device) {
  const Tiling& tiling = kernel.tiling;
  constexpr double kLatencyInRows = 150;  // A step of 192 rows takes 1.23 times one of 128.
  constexpr double kStepsPerItem = 1.05;
  // Where a diagonal cuts tiles that are not square, whole warpgroups see nothing of their first.
  const double diagonal = !is_uneven(problem) ? 0 : tiling.rows == tiling.columns ? 0.45 : 1.5;
  return (tiling.rows + kLatencyInRows) * tiling.columns *
         makespan(measure(problem, tiling), kStepsPerItem + diagonal, 1,
                  resident_blocks(kernel, device));
}

/// Splits the walks of a backward pass when whole ones would leave multiprocessors idle.
int choose_splits(const Workload& load, int blocks) {
  // Summing the parts costs a launch, and one trip through memory for each of them.
  constexpr double kStepsPerItem = 1.5, kStepsToSum = 3, kStepsPerPart = 0.04;
  constexpr int kWavesThatFill = 4;
  if (load.items() >= kWavesThatFill * blocks) return 1;
  int best = 1;
  double best_time = makespan(load, kStepsPerItem, 1, blocks);
  for (int splits = 2; splits <= kMaxSplits; ++splits) {
    const double time = makespan(load, kStepsPerItem, splits, blocks) + kStepsToSum +
                        kStepsPerPart * load.items() * splits;
    if (time < best_time) std::tie(best, best_time) = std::pair(splits, time);
  }
  return best;
}

Launch plan_launch(const Problem& problem, const Kernel& kernel, Pass pass, DeviceFacts device) {
  // Enough waves of short items to fill in around the longest, and few enough to share L2.
  constexpr int kTailWaves = 6;
  const Workload load = measure(problem, kernel.tiling);
  const int resident = resident_blocks(kernel, device);
  Partition partition;
  partition.tiles = load.tiles;
  partition.splits = pass == Pass::kOut ? 1 : choose_splits(load, resident);
  partition.units = load.units * partition.splits;
  partition.last_tile_first = load.last > load.first;
  if (is_uneven(problem)) {
    partition.tail_units = std::min(ceil_div(kTailWaves * resident, load.tiles), partition.units);
  }
  const int items = partition.work_items();
  const int blocks = kernel.is_persistent() ? std::min(items, resident) : items;
  const bool has_workspace = pass != Pass::kOut || !problem.forward_without_workspace;
  return {&kernel, pass, partition, blocks, has_workspace && items > blocks};
}

/// The cheapest kernel for `pass` among those of the smallest head sizes that fit, or null.
const Kernel* find_kernel(const Problem& problem, Pass pass, DeviceFacts device) {
  const int family = family_for(device.arch, problem.dtype);
  const int shared_bytes = std::min(device.shared_bytes, shared_memory_limit(device.arch));
  const auto leaves_room_idle = [&](const Kernel& kernel) {
    return blocks_by_registers(kernel) * kernel.code.shared_bytes > shared_bytes;
  };
  const Kernel* best = nullptr;
  for (const Kernel& kernel : kernel_table()) {
    const Tiling& tiling = kernel.tiling;
    if (kernel.family != family || !kernel.serves(pass) ||
        kernel.code.shared_bytes > shared_bytes || tiling.head_size < problem.head_size ||
        tiling.value_size < problem.value_size) {
      continue;
    }
    if (best && tiling.head_size != best->tiling.head_size) break;
    if (!best || leaves_room_idle(*best) ||
        (family == 90 && pass == Pass::kOut &&
         forward_cost(problem, kernel, device) < forward_cost(problem, *best, device))) {
      best = &kernel;
    }
  }
  return best;
}

/// Adding dQ in the pass of dK and dV saves two products per tile, but its float32 sums make four
/// more trips through memory. On an H100 the two routes tie at about 9 keys per channel.
/// The other families multiply at half the speed or less, so there the products are what counts.
bool should_add_grad_q(const Problem& problem, const Kernel& kernel) {
  if (kernel.family != 90) return true;
  const Tiling& tiling = kernel.tiling;
  constexpr double kKeysPerChannel = 9, kBytesThatStayInCache = 16 << 20;
  const Workload load = measure(problem, tiling);
  const double queries =
      static_cast<double>(problem.outer * problem.batch * problem.heads) * problem.queries;
  const double keys_per_query = load.mean * load.items() * tiling.rows * tiling.columns / queries;
  return keys_per_query > kKeysPerChannel * tiling.head_size ||
         queries * tiling.head_size * sizeof(float) <= kBytesThatStayInCache;
}

std::vector<Pass> choose_passes(const Problem& problem, Direction direction, DeviceFacts device) {
  if (direction == Direction::kForward) return {Pass::kOut};
  const Kernel* const single = find_kernel(problem, Pass::kDqDkDv, device);
  if (single && !problem.deterministic && should_add_grad_q(problem, *single))
    return {Pass::kDqDkDv};
  if (find_kernel(problem, Pass::kDkDv, device)) return {Pass::kDkDv, Pass::kDq};
  return {Pass::kDk, Pass::kDv, Pass::kDq};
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
    if (launch.pass == Pass::kDqDkDv) {
      plan.grad_q = reserve_sums(1, problem.heads, problem.queries, tiling.head_size);
      plan.grad_q.sums.atomic = launch.kernel->family != 90;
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

Status check_target(int arch, DType dtype) {
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16 && dtype != DType::kFloat32) {
    return invalid("dtype is not a DType");
  }
  if (arch >= kOldestArch) return {};
  return unsupported("there are no kernels for SM " + std::to_string(arch));
}

Status make_plan(const Problem& problem, Direction direction, DeviceFacts device, Plan& plan) {
  FUSED_MHA_TRY(check(problem, device));
  plan = {};
  plan.uneven = is_uneven(problem);
  for (const Pass pass : choose_passes(problem, direction, device)) {
    const Kernel* const kernel = find_kernel(problem, pass, device);
    if (!kernel)
      return unsupported("no kernel for SM " + std::to_string(device.arch) + " fits this GPU");
    plan.launches.push_back(plan_launch(problem, *kernel, pass, device));
  }

  if (direction == Direction::kBackward || plan.launches.front().may_count) {
    reserve(plan, plan.launches.size() * sizeof(int));
  }
  if (direction == Direction::kBackward) plan_backward_workspace(problem, plan);
  return {};
}

}  // namespace fused_mha
