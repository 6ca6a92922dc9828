#include "host/partition.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace fused_mha {
namespace {

using cutlass::ceil_div;

/// A kernel's work items before any split, and their lengths in steps.
struct Workload {
  int tiles, units;
  int first, last, longest;
  double mean;

  int items() const { return tiles * units; }
};

/// Takes packed items to be of equal length, and knows nothing of masks.
Workload measure(const Params& params, const Tiling& tiling) {
  const Problem& problem = params.problem;
  const auto length = [&](int64_t size, int64_t packed) {
    return static_cast<int>(is_packed(params) && packed ? (packed - 1) / problem.batch + 1 : size);
  };
  const bool owns_keys = tiling.owner() == Owner::kKeys;
  const Visibility by_query = Sequences(params).visibility(
      length(problem.queries, problem.packed_queries), length(problem.keys, problem.packed_keys));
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
double makespan(const Workload& load, double overhead, int splits, int blocks) {
  const double waves = static_cast<double>(load.items()) * splits / blocks;
  const double longest = ceil_div(load.longest, splits) + overhead;
  // Uneven items run longest first, so the blocks finish within one short item of each other.
  const double balanced =
      waves * (load.mean / splits + overhead) + std::min(load.first, load.last) / splits;
  return std::clamp(balanced, longest, std::ceil(waves) * longest);
}

/// Splits the walks of a backward pass when whole ones would leave multiprocessors idle.
int choose_splits(const Workload& load, int blocks, int most) {
  // Summing the parts costs a launch, and one trip through memory for each of them.
  constexpr double kStepsPerItem = 1.5, kStepsToSum = 3, kStepsPerPart = 0.04;
  constexpr int kWavesThatFill = 4;
  if (load.items() >= kWavesThatFill * blocks) return 1;
  int best = 1;
  double best_time = makespan(load, kStepsPerItem, 1, blocks);
  for (int splits = 2; splits <= most; ++splits) {
    const double time = makespan(load, kStepsPerItem, splits, blocks) + kStepsToSum +
                        kStepsPerPart * load.items() * splits;
    if (time < best_time) std::tie(best, best_time) = std::pair(splits, time);
  }
  return best;
}

}  // namespace

// The constants are fitted to an H100 at head size 64.
double forward_cost(const Params& params, const Kernel& kernel, DeviceFacts device) {
  const Tiling& tiling = kernel.tiling;
  constexpr double kLatencyInRows = 150, kLatencyInColumns = 14;
  const double height = 1.0 * tiling.rows / tiling.columns, steps_per_item = 0.3 + 0.75 * height;
  // Where a diagonal cuts tiles that are not square, whole warpgroups see nothing of their first.
  const bool varies_by_query =
      has_lists(params) &&
      (params.mask.strides.query || params.tile_map.strides.query || params.q_segment_ids.data ||
       (surveys_bias(params) && params.bias.strides.query));
  const double diagonal = !is_banded(params.problem) && !varies_by_query ? 0
                          : height == 1                                  ? 0.45
                                                                         : 0.75 * height;
  return (tiling.rows + kLatencyInRows) * (tiling.columns + kLatencyInColumns) *
         makespan(measure(params, tiling), steps_per_item + diagonal, 1,
                  resident_blocks(kernel, device));
}

bool saves_padding(const Params& params, const Kernel& small, const Kernel& large) {
  if (is_packed(params)) return false;  // Its lengths are only guessed.
  // What a score costs in a tile of one cell, against a larger one, on an H200.
  const bool is_forward = large.tiling.pass == Pass::kOut;
  const double cost = large.tiling.head_size > 64 ? (is_forward ? 1.15 : 1.07)
                      : is_forward                ? (large.tiling.rows > 128 ? 1.22 : 1.04)
                                                  : 1.16;
  const auto scores = [&](const Tiling& tiling) {
    const Workload load = measure(params, tiling);
    return load.mean * load.items() * tiling.rows * tiling.columns;
  };
  return cost * scores(small.tiling) < scores(large.tiling);
}

// Adding dQ in the pass of dK and dV saves two products per tile, but its float32 sums make four
// more trips through memory. On an H100 the two routes tie at about 11 keys per channel.
// The other families multiply at half the speed or less, so there the products are what counts.
bool should_add_grad_q(const Params& params, const Kernel& kernel) {
  if (kernel.family != 90) return true;
  if (is_scattered(params)) return false;
  const Tiling& tiling = kernel.tiling;
  constexpr double kKeysPerChannel = 11, kBytesThatStayInCache = 16 << 20;
  const Problem& problem = params.problem;
  const Workload load = measure(params, tiling);
  const double queries = 1.0 * problem.heads *
                         (is_packed(params) ? problem.packed_queries
                                            : problem.outer * problem.batch * problem.queries);
  const double keys_per_query = load.mean * load.items() * tiling.rows * tiling.columns / queries;
  // With few visited tiles one pass loses half; with many it would gain a tenth.
  return (!has_lists(params) && keys_per_query > kKeysPerChannel * tiling.head_size) ||
         queries * tiling.head_size * sizeof(float) <= kBytesThatStayInCache;
}

Partition make_partition(const Params& params, const Kernel& kernel, DeviceFacts device,
                         bool& is_ordered) {
  // Enough waves of short items to fill in around the longest, and few enough to share L2.
  constexpr int kTailWaves = 6;
  constexpr int kMostSplits = 32, kSlotsPerGroup = 16;
  // One block orders the slots. With more than these, the tail is too small a part to repay that.
  constexpr int kMostOrderedSlots = 1 << 14;
  constexpr double kBiasThatStaysInCache = 8 << 20;

  const Problem& problem = params.problem;
  const Tiling& tiling = kernel.tiling;
  const bool owns_keys = tiling.owner() == Owner::kKeys, is_forward = tiling.pass == Pass::kOut;
  const Workload load = measure(params, tiling);
  const int resident = resident_blocks(kernel, device);
  const Sequences sequences(params);
  const Side& side = owns_keys ? sequences.keys : sequences.queries;

  Partition partition;
  partition.heads = static_cast<int>(owns_keys ? problem.kv_heads : problem.heads);
  partition.last_tile_first = load.last > load.first;
  if (packs_slots(params, tiling.pass)) {
    partition.tiles = std::min(side.slots(tiling.rows), kSlotsPerGroup);
    partition.groups = ceil_div(side.slots(tiling.rows), partition.tiles);
  } else {
    partition.tiles = ceil_div(side.size, tiling.rows);
    partition.groups = side.items;
  }
  if (!is_forward && !is_packed(params))
    partition.splits = choose_splits(load, resident, kMostSplits);
  if (params.bias.data) {
    const PerDimension own = own_sizes(problem, params.bias.strides);
    partition.items_first =
        own[kBatch] == 1 && own[kHead] > 1 && volume(own) > kBiasThatStaysInCache;
  }

  const int shares = partition.heads * partition.splits;
  is_ordered = depends_on_data(params) && has_workspace(problem, tiling.pass) &&
               partition.work_items() > resident && partition.slots() <= kMostOrderedSlots;
  if (is_ordered) {
    partition.tail_units = std::min(ceil_div(kTailWaves * resident, partition.slots()), shares);
  } else if (is_banded(problem)) {
    partition.tail_units =
        std::min(ceil_div(kTailWaves * resident, partition.tiles), partition.groups * shares);
  }
  return partition;
}

BiasPartition make_bias_partition(const Problem& problem, const PerDimension& sizes,
                                  const Kernel& kernel, DeviceFacts device) {
  BiasPartition partition;
  const PerDimension all = score_sizes(problem),
                     tile{1, 1, 1, kernel.tiling.rows, kernel.tiling.columns};
  for (int d = 0; d < kDimensions; ++d) {
    (sizes[d] > 1 ? partition.kept : partition.summed)[d] =
        static_cast<int>((all[d] - 1) / tile[d] + 1);
  }
  const int members = partition.members(), resident = resident_blocks(kernel, device);
  const Workload load{partition.tiles(), 1, members, members, members, 1.0 * members};
  const int splits = choose_splits(load, resident, std::min(members, resident));
  partition.splits = ceil_div(members, ceil_div(members, splits));  // So that none is empty.
  return partition;
}

}  // namespace fused_mha
