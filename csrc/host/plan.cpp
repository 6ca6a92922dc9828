#include "host/plan.h"

#include <algorithm>

#include "decode/plan.h"
#include "host/lone_query.h"
#include "host/partition.h"
#include "host/status.h"
#include "short/plan.h"
#include "sparse/plan.h"

namespace fused_mha {
namespace {

using cutlass::ceil_div;
using cutlass::round_up;

/// The cheapest kernel for `pass` among those of the smallest head sizes that fit, or null.
const Kernel* find_kernel(const Params& params, Pass pass, Variant variant, int family,
                          DeviceFacts device) {
  const Problem& problem = params.problem;
  const auto is_better = [&](const Kernel& later, const Kernel& earlier) {
    if (family != 90) return earlier.blocks * earlier.code.shared_bytes > shared_bytes_of(device);
    const auto area = [](const Kernel& kernel) {
      return kernel.tiling.rows * kernel.tiling.columns;
    };
    if (is_scattered(params)) return area(later) < area(earlier);
    if (later.blocks > 1) return saves_padding(params, later, earlier);
    return pass == Pass::kOut &&
           forward_cost(params, later, device) < forward_cost(params, earlier, device);
  };
  const Kernel* best = nullptr;
  for (const Kernel& kernel : kernel_table()) {
    const Tiling& tiling = kernel.tiling;
    if (kernel.method != Method::kTiles || kernel.family != family || !kernel.serves(pass) ||
        tiling.variant != variant || !fits(kernel, problem, device)) {
      continue;
    }
    if (best &&
        (tiling.head_size != best->tiling.head_size || tiling.value_size > best->tiling.value_size))
      break;
    if (!best || is_better(kernel, *best)) best = &kernel;
  }
  return best;
}

/// A narrow variant is taken unless its head size is larger.
const Kernel* find_kernel(const Params& params, Pass pass, DeviceFacts device) {
  if (gathers(params)) return sparse::find_kernel(params, pass);
  const Problem& problem = params.problem;
  const int own = family_for(device.arch, problem.dtype, has_workspace(problem, pass));
  // A family may leave large heads to an older one.
  for (const int family : {own, std::min(own, 80), 50}) {
    const Kernel* const narrow =
        find_kernel(params, pass, variant_for(params, pass), family, device);
    const Kernel* const any = find_kernel(params, pass, Variant::kAny, family, device);
    if (any && (!narrow || any->tiling.head_size < narrow->tiling.head_size)) return any;
    if (narrow || !has_large_heads(problem)) return narrow;
  }
  return nullptr;
}

std::vector<Pass> choose_passes(const Params& params, Direction direction, DeviceFacts device) {
  if (direction == Direction::kForward) return {Pass::kOut};
  if (gathers(params)) return {Pass::kDq, Pass::kDkDv};
  const Kernel* const single = find_kernel(params, Pass::kDqDkDv, device);
  const Kernel* const pair = find_kernel(params, Pass::kDkDv, device);
  const bool sums_rows = needs_row_sums(params);
  if (single && pair && single->tiling.head_size == pair->tiling.head_size && !sums_rows &&
      !params.problem.deterministic && should_add_grad_q(params, *single)) {
    return {Pass::kDqDkDv};
  }
  std::vector passes =
      pair ? std::vector{Pass::kDq, Pass::kDkDv} : std::vector{Pass::kDq, Pass::kDk, Pass::kDv};
  // The pass that sums rows leaves out a softcap's slope, so its dQ must be made again.
  if (sums_rows && has_softcap(params.problem)) passes.push_back(Pass::kDq);
  return passes;
}

/// Float32 probabilities in backward are as exact as forward's only if both round a score alike.
/// Backward for few keys makes the softmax again, and so does not care.
bool must_walk_tiles(Params params, DeviceFacts device) {
  const Problem& problem = params.problem;
  if (problem.dtype != DType::kFloat32 || problem.is_inference || !params.lse || is_paged(params))
    return false;
  if (params.sinks.data || params.alibi_slopes.data) return true;
  if (params.bias.data && params.bias.strides.key == 0) return true;
  params.grad_bias = {const_cast<void*>(params.bias.data), params.bias.strides};
  return !few_keys::find_kernel(params, Direction::kBackward, device);
}

/// Lays a plan's buffers out in the workspace.
class Planner {
 public:
  Planner(const Params& params, DeviceFacts device, Plan& plan)
      : params_(params),
        problem_(params.problem),
        device_(device),
        plan_(plan),
        sequences_(params) {}

  Status add_launch(Pass pass) {
    const Kernel* const kernel = find_kernel(params_, pass, device_);
    if (!kernel)
      return unsupported("no kernel for SM " + std::to_string(device_.arch) + " fits this GPU");
    if (kernel->method == Method::kTiles && kernel->family != 90)
      plan_.arch = std::min(plan_.arch, 89);
    Launch& launch = plan_.launches.emplace_back(Launch{kernel, pass});
    if (kernel->method == Method::kGather) return cut_entries(launch);
    const int items = pass == Pass::kDbias ? cut_bias_pass(launch) : cut(launch);
    launch.blocks =
        kernel->is_persistent() ? std::min(items, resident_blocks(*kernel, device_)) : items;
    launch.counts = has_workspace(problem_, pass) && items > launch.blocks &&
                    (is_banded(problem_) || depends_on_data(params_));
    return {};
  }

  void add_short_launch(const Kernel& kernel) {
    Launch& launch = plan_.launches.emplace_back(Launch{&kernel, kernel.tiling.pass});
    few_keys::cut(params_, device_, launch);
    if (launch.pass == Pass::kOut) return;
    add_key_sums(launch);
    if (!params_.grad_bias.data) return;
    const int units = static_cast<int>(own_sizes(problem_, params_.grad_bias.strides)[kHead]);
    launch.bias_sums =
        reserve_sums(launch.blocks / units, units, sequences_.queries.size, kernel.tiling.columns);
  }

  void add_decode_launch(const Kernel& kernel) {
    Launch& launch = plan_.launches.emplace_back(Launch{&kernel, Pass::kOut});
    decode::Decode& decode = launch.decode = decode::make_decode(params_, kernel, device_);
    launch.blocks = decode.teams * static_cast<int>(problem_.kv_heads);
    decode.handovers = reserve<decode::Handover>(decode.handover_count);
    decode.partials = reserve<float>(size_t{2} * launch.blocks * decode.partial_rows * decode.line);
  }

  void add_counters() {
    const auto counts = [](const Launch& launch) { return launch.counts; };
    if (std::any_of(plan_.launches.begin(), plan_.launches.end(), counts)) {
      plan_.counters = reserve<int>(plan_.launches.size());
    }
  }

  void add_survey() {
    Survey& survey = plan_.survey;
    if (gathers(params_)) return;
    if (params_.mask.data) {
      survey.mask = reserve_cells(own_sizes(problem_, params_.mask.strides));
      if (params_.tile_map.cells) survey.both = reserve_cells(map_sizes(params_));
      survey.bitmaps =
          reserve<uint32_t>(static_cast<size_t>(surveyed_bitmaps(params_)) * 2 * kBitmapWords);
    }
    if (plan_.launches.front().kernel->method != Method::kTiles) return;  // The rest is for lists.
    if (surveys_bias(params_))
      survey.bias = reserve_cells(own_sizes(problem_, params_.bias.strides));
    if (params_.q_segment_ids.data) {
      survey.q_segments = reserve_ranges(params_.q_segment_ids, sequences_.queries);
      survey.kv_segments = reserve_ranges(params_.kv_segment_ids, sequences_.keys);
    }
  }

  void add_backward_buffers() {
    const Side& side = sequences_.queries;
    const int items = side.is_packed() ? 1 : side.items;
    const int queries = slotted_rows(side);
    const int units = items * static_cast<int>(problem_.heads);

    RowStatistics& statistics = plan_.statistics;
    statistics.padded_rows = padded_rows(Owner::kQueries);
    for (const Launch& launch : plan_.launches) {
      const Tiling& tiling = launch.kernel->tiling;
      const int splits = launch.partition.splits;
      if (launch.pass == Pass::kDqDkDv) {
        plan_.grad_q = reserve_sums(1, units, queries, tiling.head_size);
        plan_.grad_q.atomic = launch.kernel->family != 90;
      }
      if (splits > 1 && tiling.pass == Pass::kDq)
        plan_.grad_q = reserve_sums(splits, units, queries, tiling.head_size);
      add_key_sums(launch);
    }
    const int64_t rows = items * problem_.heads * statistics.padded_rows;
    statistics.lse_log2 = reserve<float>(rows);
    statistics.minus_delta = reserve<float>(rows);
    const auto takes_bias = [](const Launch& launch) {
      return takes(launch.kernel->tiling.variant, Variant::kBias);
    };
    if (gathers(params_) || std::any_of(plan_.launches.begin(), plan_.launches.end(), takes_bias))
      statistics.exact_lse = reserve<float2>(rows);

    Launch& first = plan_.launches.front();
    first.makes_delta = first.kernel->can_make_delta && first.partition.splits == 1;
    if (needs_row_sums(params_)) {
      first.row_sums = {nullptr, params_.grad_alibi_slopes ? RowSums::kTerms : 1,
                        first.partition.splits * RowSums::kPartsPerSplit, rows};
      first.row_sums.data = reserve<float>(first.row_sums.floats());
    }
  }

  void add_split(Direction direction) {
    if (!plan_.launches.front().kernel->tiling.is_split) return;
    Split& split = plan_.split;
    split.parts = split_parts(problem_.dtype);
    if (direction == Direction::kBackward || plan_.launches.front().kernel->family != 90)
      split.q = reserve_parts(Owner::kQueries, problem_.head_size);
    split.k = reserve_parts(Owner::kKeys, problem_.head_size);
    split.v = reserve_parts(Owner::kKeys, problem_.value_size);
    if (direction == Direction::kBackward)
      split.grad_out = reserve_parts(Owner::kQueries, problem_.value_size);

    const int kv_heads = static_cast<int>(problem_.kv_heads);
    const int pitch =
        static_cast<int>(std::max(split.k.view.strides.row, split.v.view.strides.row));
    const size_t entries =
        size_t{ChannelFactors::kTensors} * sequences_.keys.items * kv_heads * pitch;
    constexpr int kMostChannels =
        256;  // A kernel reads a factor for each channel that it may have.
    split.channels = {reserve<float>(entries + kMostChannels), kv_heads, pitch};
    const size_t start = plan_.workspace_bytes;
    split.scales_channels = reserve<int>(1);
    split.levels = {reserve<uint8_t>(entries), kv_heads, pitch};
    split.scratch_bytes = plan_.workspace_bytes - start;
  }

 private:
  const Side& side_of(Owner rows) const {
    return rows == Owner::kKeys ? sequences_.keys : sequences_.queries;
  }

  /// Packed items lie in slots of 16 rows, as one item.
  static int slotted_rows(const Side& side) {
    return side.is_packed() ? side.slots(PartialSums::kBlockRows) * PartialSums::kBlockRows
                            : side.size;
  }

  /// So many that any launch can read any tile whole. A packed one may start anywhere.
  int padded_rows(Owner rows) const {
    const Side& side = side_of(rows);
    int padded = 0;
    for (const Launch& launch : plan_.launches) {
      const Tiling& tiling = launch.kernel->tiling;
      const int tile = tiling.owner() == rows ? tiling.rows : tiling.columns;
      padded = std::max(padded,
                        side.is_packed() ? slotted_rows(side) + tile : round_up(side.size, tile));
    }
    return padded;
  }

  Split::Tensor reserve_parts(Owner rows, int64_t channels) {
    const Side& side = side_of(rows);
    const bool is_packed = side.is_packed();
    const int64_t heads = rows == Owner::kKeys ? problem_.kv_heads : problem_.heads;
    const int64_t items = is_packed ? 1 : side.items;
    const int64_t row = round_up(static_cast<int>(channels), kRunBytes / 2);
    const int64_t part = row * (is_packed ? side.total : side.size);
    const int64_t item = part * plan_.split.parts * heads, step = is_packed ? 0 : item;
    const int padded = padded_rows(rows);
    return {{reserve<uint16_t>(items * item), {step * problem_.batch, step, row, part}},
            {reserve<float>(items * heads * padded),
             is_packed ? PartialSums::kBlockRows : heads * padded, padded},
            padded};
  }

  template <class T>
  T* reserve(size_t count) {
    constexpr size_t kAlignment = 256;
    const uintptr_t base =
        params_.workspace ? reinterpret_cast<uintptr_t>(params_.workspace) : kAlignment;
    T* const address = reinterpret_cast<T*>(base + plan_.workspace_bytes);
    plan_.workspace_bytes += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return address;
  }

  PartialSums reserve_sums(int splits, int units, int rows, int channels) {
    PartialSums sums{nullptr, splits, units, ceil_div(rows, PartialSums::kBlockRows),
                     ceil_div(channels, PartialSums::kBlockChannels)};
    sums.data = reserve<float>(splits * sums.floats_per_split());
    return sums;
  }

  /// Items are never packed where there are splits.
  void add_key_sums(const Launch& launch) {
    const Tiling& tiling = launch.kernel->tiling;
    const auto sums = [&](int channels) {
      return reserve_sums(launch.partition.splits,
                          sequences_.keys.items * static_cast<int>(problem_.kv_heads),
                          sequences_.keys.size, channels);
    };
    if (launch.partition.splits == 1) return;
    if (tiling.makes_grad_k()) plan_.grad_k = sums(tiling.head_size);
    if (tiling.makes_grad_v()) plan_.grad_v = sums(tiling.value_size);
  }

  Cells reserve_cells(const PerDimension& sizes) {
    Cells cells;
    for (int d = 0; d < kDimensions; ++d)
      cells.sizes[d] = ceil_div(static_cast<int>(sizes[d]), d < kQuery ? 1 : kCell);
    cells.data = reserve<int>(cells.count());
    return cells;
  }

  Ranges reserve_ranges(const PerItem<int64_t>& ids, const Side& side) {
    const int items = ids.item_stride ? side.items : 1, each = ceil_div(side.size, kCell);
    return {reserve<longlong2>(int64_t{items} * each), items, each};
  }

  Lists reserve_lists(const Partition& partition, const Tiling& tiling) {
    bool by_item = is_ragged(params_) || params_.q_segment_ids.item_stride ||
                   params_.kv_segment_ids.item_stride;
    bool by_head = false;
    const auto note = [&](const PerDimension& sizes) {
      by_item |= sizes[kOuter] * sizes[kBatch] > 1;
      by_head |= sizes[kHead] > 1;
    };
    if (has_tile_map(params_)) note(map_sizes(params_));
    if (surveys_bias(params_)) note(own_sizes(problem_, params_.bias.strides));

    Lists lists;
    const Side& streamed = tiling.owner() == Owner::kKeys ? sequences_.queries : sequences_.keys;
    lists.tile_stride = 1 + ceil_div(streamed.size, tiling.columns);
    const int64_t per_head = int64_t{lists.tile_stride} * partition.tiles,
                  per_item = per_head * (by_head ? partition.heads : 1);
    lists.head_stride = by_head ? per_head : 0;
    lists.item_stride = by_item ? per_item : 0;
    lists.data = reserve<int>(per_item * (by_item ? partition.groups : 1));
    return lists;
  }

  Status cut_entries(Launch& launch) {
    launch.gather = sparse::make_gather(params_, launch.pass);
    launch.blocks = launch.gather.grid.blocks;
    sparse::Gather& gather = launch.gather;
    const int64_t units = sequences_.queries.items * problem_.heads;
    gather.partials = reserve<float>((units * gather.pieces << gather.lane_bits) *
                                     sparse::floats_per_lane(launch.kernel->tiling));
    if (launch.pass == Pass::kDq) gather.by_query = reserve<float4>(units * problem_.queries);
    if (launch.pass == Pass::kDkDv) gather.by_query = plan_.launches.front().gather.by_query;
    return {};
  }

  /// These return the number of work items.
  int cut(Launch& launch) {
    bool is_ordered;
    Partition& partition = launch.partition =
        make_partition(params_, *launch.kernel, device_, is_ordered);
    if (is_ordered) partition.order = reserve<int>(partition.slots());
    if (packs_slots(params_, launch.pass)) partition.slot_items = reserve<int>(partition.slots());
    if (has_lists(params_)) partition.lists = reserve_lists(partition, launch.kernel->tiling);
    return partition.work_items();
  }

  int cut_bias_pass(Launch& launch) {
    const PerDimension sizes = own_sizes(problem_, params_.grad_bias.strides);
    const BiasPartition& partition = launch.bias_partition =
        make_bias_partition(problem_, sizes, *launch.kernel, device_);
    if (partition.splits > 1 || sizes[kQuery] < problem_.queries) {
      const Tiling& tiling = launch.kernel->tiling;
      launch.bias_sums =
          reserve_sums(partition.splits, partition.units(),
                       std::min(partition.kept[kQuery] * tiling.rows, sequences_.queries.size),
                       partition.kept[kKey] * tiling.columns);
    }
    return partition.tiles() * partition.splits;
  }

  const Params& params_;
  const Problem& problem_;
  const DeviceFacts device_;
  Plan& plan_;
  const Sequences sequences_;
};

}  // namespace

Status make_plan(const Params& given, Direction direction, DeviceFacts device, Plan& plan) {
  FUSED_MHA_TRY(check_call(given, direction, device.arch));
  plan = {device.arch};
  const bool is_forward = direction == Direction::kForward;
  const bool has_choice = !is_forward || !must_walk_tiles(given, device);
  const bool turns_heads = is_forward && has_choice && heads_can_be_queries(given);
  const Params params = turns_heads ? with_heads_as_queries(given) : given;
  const Kernel* const for_few_keys =
      has_choice ? few_keys::find_kernel(params, direction, device) : nullptr;

  if (is_paged(given) ||
      (is_forward && has_choice && !for_few_keys && decode::has_few_queries(given))) {
    if (const Kernel* kernel = decode::find_kernel(given, device)) {
      Planner(given, device, plan).add_decode_launch(*kernel);
      return {};
    }
    if (is_paged(given)) return unsupported("no kernel for pages fits this GPU");
  }
  plan.heads_are_queries = turns_heads;
  Planner planner(params, device, plan);
  if (for_few_keys) {
    planner.add_short_launch(*for_few_keys);
    planner.add_survey();
    return {};
  }
  for (const Pass pass : choose_passes(params, direction, device))
    FUSED_MHA_TRY(planner.add_launch(pass));
  if (direction == Direction::kBackward) {
    if (params.grad_bias.data) FUSED_MHA_TRY(planner.add_launch(Pass::kDbias));
    planner.add_backward_buffers();
  }
  planner.add_counters();
  planner.add_survey();
  planner.add_split(direction);
  return {};
}

}  // namespace fused_mha
