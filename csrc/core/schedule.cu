#include "core/schedule.h"

#include <cub/block/block_scan.cuh>

#include "core/fragment.cuh"
#include "core/launch.h"
#include "core/require.cuh"

namespace fused_mha {
namespace {

constexpr int kListThreads = 128, kOrderThreads = 512;

/// What the list kernel knows of each cell.
struct Findings {
  CellMap mask, bias;
  Ranges q_segments, kv_segments;

  /// The flags that a cell needs, with `kIsSeen` if anything in it may be visible.
  CUTLASS_DEVICE int of(const Work& work, int head, int query, int key) const {
    const auto state = [&](const CellMap& map) {
      return map.cells[map.index(work, head, query, key)];
    };
    const int masked = mask.cells ? state(mask) : TileMap::kFull;
    const int biased = bias.cells ? state(bias) : TileMap::kFull;
    bool is_hidden = masked == TileMap::kEmpty || biased == TileMap::kEmpty;
    int flags = (masked != TileMap::kFull ? Step::kMasked : 0) |
                (biased != TileMap::kFull ? Step::kBiased : 0);
    if (q_segments.data) {
      const longlong2 a = q_segments.at(work.item, query), b = kv_segments.at(work.item, key);
      is_hidden |= a.y < b.x || b.y < a.x;
      if (a.x != b.y || b.x != a.y) flags |= Step::kSegmented;
    }
    return flags | (is_hidden ? 0 : kIsSeen);
  }

  static constexpr int kIsSeen = Step::kEdge;
};

/// A warp makes one list. There are `items x heads x tiles` of them.
__global__ void __launch_bounds__(kListThreads, 1)
    list_kernel(Schedule schedule, Findings findings, int items, int heads, int query_heads) {
  await_earlier_kernels();
  const Scheduler& scheduler = schedule.scheduler;
  const int tiles = scheduler.partition().tiles, columns = schedule.columns;
  const int index = blockIdx.x * (kListThreads / 32) + threadIdx.x / 32;
  const int tile = index % tiles, head = index / tiles % heads, item = index / tiles / heads;
  if (item >= items) return;
  Work work;
  scheduler.describe(schedule.owner, item, head, tile * schedule.rows, work);
  const bool owns_keys = schedule.owner == Owner::kKeys;
  const int end_row = min(work.first_row + schedule.rows, work.visibility.rows);
  const Span seen = work.visibility.seen_by_any(work.first_row, schedule.rows);
  const int unsurveyed = findings.bias.cells ? 0 : schedule.flags & Step::kBiased;

  int* const list = scheduler.partition().lists.at(item, head, tile);
  int count = 0;
  for (int first = seen.begin / columns * columns; first < seen.end && seen.begin < seen.end;
       first += 32 * columns) {
    const int column = first + lane_index() * columns, end_column = min(column + columns, seen.end);
    int flags = unsurveyed;
    for (int repeat = 0; column < seen.end && repeat < query_heads; ++repeat) {
      for (int i = work.first_row / kCell; i * kCell < end_row; ++i) {
        for (int j = column / kCell; j * kCell < end_column; ++j) {
          flags |= owns_keys ? findings.of(work, work.column_head + repeat, j, i)
                             : findings.of(work, head, i, j);
        }
      }
    }
    const unsigned visited = __ballot_sync(kWholeWarp, flags & Findings::kIsSeen);
    if (flags & Findings::kIsSeen) {
      list[1 + count + __popc(visited & ~(~0u << lane_index()))] =
          column | (flags & ~Findings::kIsSeen);
    }
    count += __popc(visited);
  }
  if (lane_index() != 0) return;
  list[0] = count;
  if (count == 0)
    list[1] = schedule.flags;  // A kernel may still take one step, and find it hidden.
}

/// One block. Slots are sorted only by classes of length, four to an octave, so that neighbours
/// mostly stay together and share their operands in L2.
__global__ void __launch_bounds__(kOrderThreads) order_kernel(Schedule schedule, int* counter) {
  await_earlier_kernels();
  const Scheduler& scheduler = schedule.scheduler;
  const Partition& partition = scheduler.partition();
  const Sequences& sequences = scheduler.sequences;
  const int slots = partition.tiles * partition.groups;
  if (threadIdx.x == 0 && counter) *counter = 0;
  require_valid(sequences);

  if (partition.slot_items) {
    const Side side = schedule.owner == Owner::kKeys ? sequences.keys : sequences.queries;
    for (int item = threadIdx.x; item <= side.items; item += kOrderThreads) {
      const int end = item < side.items ? side.first_slot(item + 1, schedule.rows) : slots;
      for (int slot = side.first_slot(item, schedule.rows); slot < end; ++slot)
        partition.slot_items[slot] = item;
    }
  }
  if (!partition.order) return;

  using Scan = cub::BlockScan<int, kOrderThreads>;
  __shared__ Scan::TempStorage storage;
  __shared__ int places[kOrderThreads];
  const auto rank = [&](int slot) {
    Work work;
    scheduler.describe_slot(schedule.owner, schedule.rows, schedule.columns, slot / partition.tiles,
                            slot % partition.tiles, partition.heads - 1, work);
    constexpr int kTopRank = (127 + 32) * 4, kLastRank = 33 * 4;
    return min(kTopRank - (__float_as_int(work.exists() ? work.walk.remaining : 0) >> 21),
               kLastRank);
  };
  places[threadIdx.x] = 0;
  __syncthreads();
  const int first_rank = threadIdx.x < slots ? rank(threadIdx.x) : 0;
  const auto each_slot = [&](auto use) {
    for (int slot = threadIdx.x; slot < slots; slot += kOrderThreads) {
      use(slot, atomicAdd(&places[slot < kOrderThreads ? first_rank : rank(slot)], 1));
    }
    __syncthreads();
  };
  each_slot([](int, int) {});
  Scan(storage).ExclusiveSum(places[threadIdx.x], places[threadIdx.x]);
  __syncthreads();
  each_slot([&](int slot, int place) { partition.order[place] = slot; });
}

}  // namespace

cudaError_t make_schedule(const Params& params, const Survey& survey, const Schedule& schedule,
                          int* counter) {
  const Partition& partition = schedule.scheduler.partition();
  if (partition.lists.data) {
    const Findings findings{{survey.tile_map(params), params.problem},
                            {{survey.bias.data, survey.bias.strides()}, params.problem},
                            survey.q_segments,
                            survey.kv_segments};
    const int items = partition.lists.item_stride ? partition.groups : 1;
    const int heads = partition.lists.head_stride ? partition.heads : 1;
    const int query_heads =
        partition.lists.head_stride ? schedule.scheduler.repeats(schedule.owner) : 1;
    const int blocks = cutlass::ceil_div(items * heads * partition.tiles, kListThreads / 32);
    const cudaError_t error = launch(list_kernel, blocks, kListThreads, params, schedule, findings,
                                     items, heads, query_heads);
    if (error) return error;
  }
  const Sequences& sequences = schedule.scheduler.sequences;
  if (!counter && !partition.order && !sequences.queries.is_ragged() && !sequences.keys.is_ragged())
    return cudaSuccess;
  return launch(order_kernel, 1, kOrderThreads, params, schedule, counter);
}

}  // namespace fused_mha
