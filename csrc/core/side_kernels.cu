#include "core/side_kernels.h"

#include <cub/block/block_reduce.cuh>

#include "core/launch.cuh"
#include "core/store.cuh"

namespace fused_mha {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

/// Deals the 16-row blocks of all heads out to warps.
struct RowBlocks {
  struct Block {
    int item, unit;
    int first_row;  ///< Within the item.
    int slot_row;   ///< Within the unit.
    Extent extent;
    Corner corner;
  };

  int count;
  cutlass::FastDivmod batch, heads, per_head;
  Side side;

  RowBlocks(const Side& side, int units, int batch, int heads, int per_head)
      : count(units * per_head), batch(batch), heads(heads), per_head(per_head), side(side) {}

  int grid() const { return cutlass::ceil_div(count, kWarps); }

  /// Negative past the end. It runs backwards: the attention kernel before this one left its last
  /// items in L2, and the one after wants its first items there.
  CUTLASS_DEVICE int index() const { return count - 1 - (blockIdx.x * kWarps + threadIdx.x / 32); }

  /// Heads vary fastest, as they do in most tensors.
  CUTLASS_DEVICE Block at(int index) const {
    Block block{};
    Corner& corner = block.corner;
    int slot;
    block.item = per_head.divmod(slot, heads.divmod(corner.head, index));
    corner.outer = batch.divmod(corner.batch, block.item);
    block.unit = block.item * heads.divisor + corner.head;
    block.first_row = block.slot_row = slot * kWarpRows;
    if (side.is_packed()) {
      block.item = side.item_of_slot(slot, kWarpRows);
      block.first_row -= side.first_slot(block.item, kWarpRows) * kWarpRows;
    }
    block.extent = side.extent(block.item);
    corner.row = block.extent.offset + block.first_row;
    corner.end_row = block.extent.offset + block.extent.stored;
    return block;
  }
};

/// Forward's log-sum-exp with its residual.
struct SavedLse {
  const float *lse, *residual;
  RowLayout layout;

  explicit SavedLse(const Params& params)
      : lse(params.lse),
        residual(params.bias.data || params.alibi_slopes.data ? params.lse_residual : nullptr),
        layout(params) {}

  CUTLASS_DEVICE float2 at(int64_t index) const {
    return {lse[index], residual ? residual[index] : 0};
  }
};

struct PrepareBackward {
  RowBlocks blocks;
  Input out, grad_out;
  int channels;
  SavedLse lse;
  const float* grad_lse;
  float gain;
  RowStatistics statistics;
  int* counters;
  int counter_count;
  PartialSums grad_q_sums;
};

template <class Element>
__global__ void __launch_bounds__(kThreads) prepare_backward_kernel(PrepareBackward a) {
  if (blockIdx.x == 0 && threadIdx.x < a.counter_count) a.counters[threadIdx.x] = 0;
  if (a.blocks.index() < 0) return;
  const RowBlocks::Block own = a.blocks.at(a.blocks.index());
  const Corner& corner = own.corner;
  const int length = own.extent.offset + own.extent.length;

  // Eight lanes read a row in 16-byte runs, so a warp reads four rows at a time.
  constexpr int kRowLanes = 8, kRun = 16 / sizeof(Element), kPasses = kWarpRows * kRowLanes / 32;
  using Run = cutlass::AlignedArray<Element, kRun>;
  const int part = lane_index() % kRowLanes;
  const int first_row = corner.row + lane_index() / kRowLanes * kPasses;
  const auto rows_of = [&](const Input& input) {
    return row_address<const Element>(input, corner.outer, corner.batch, corner.head, first_row);
  };
  const Element *out = rows_of(a.out), *grad_out = rows_of(a.grad_out);

  float dots[kPasses] = {};
  int channel = part * kRun;
  for (; channel + kRun <= a.channels; channel += kRowLanes * kRun) {
    Run x[kPasses] = {}, y[kPasses] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      using Load = cutlass::arch::global_load<Run, sizeof(Run)>;
      const bool valid = first_row + pass < length;
      Load(x[pass], out + pass * a.out.strides.row + channel, valid);
      Load(y[pass], grad_out + pass * a.grad_out.strides.row + channel, valid);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < kRun; ++i) dots[pass] += float(x[pass][i]) * float(y[pass][i]);
    }
  }
  for (; channel < a.channels; ++channel) {  // A last, shorter run.
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (first_row + pass >= length) continue;
      dots[pass] += float(out[pass * a.out.strides.row + channel]) *
                    float(grad_out[pass * a.grad_out.strides.row + channel]);
    }
  }

  float delta = 0;
  CUTLASS_PRAGMA_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    CUTLASS_PRAGMA_UNROLL
    for (int distance = 1; distance < kRowLanes; distance *= 2) {
      dots[pass] += __shfl_xor_sync(kWholeWarp, dots[pass], distance);
    }
    if (part == pass) delta = dots[pass];
  }
  if (part < kPasses) {
    const int row = first_row + part;
    const int64_t from = a.lse.layout.at(own.item, corner.head, row);
    const int64_t to =
        int64_t{own.unit} * a.statistics.padded_rows + own.slot_row + row - corner.row;
    const float2 lse = row < length ? a.lse.at(from) : float2{-INFINITY, 0};
    const bool sees_nothing = lse.x == -INFINITY;
    a.statistics.lse_log2[to] = sees_nothing ? 0 : lse.x * kLog2E;
    a.statistics.minus_delta[to] =
        sees_nothing ? 0 : ((a.grad_lse ? a.grad_lse[from] : 0) - delta) / a.gain;
    if (a.statistics.exact_lse) a.statistics.exact_lse[to] = sees_nothing ? float2{} : lse;
  }

  if (corner.row < corner.end_row) {
    Accumulator<PartialSums::kBlockChannels> zeros;
    cute::clear(zeros);
    for (int block = 0; block < a.grad_q_sums.channel_blocks; ++block) {
      store_blocks(
          zeros, a.grad_q_sums.at(0, own.unit, own.slot_row, block * PartialSums::kBlockChannels));
    }
  }
}

/// A block sums one item and head.
__global__ void __launch_bounds__(kThreads)
    sum_sinks_kernel(Scheduler scheduler, int heads, PerItem<float> sinks, SavedLse saved,
                     RowStatistics statistics, float gain, float* gradient) {
  const int item = blockIdx.x / heads, head = blockIdx.x % heads;
  Work work;
  scheduler.describe(Owner::kQueries, item, head, 0, work);
  const float sink = of_item(sinks, item)[head];
  const float* const minus_delta =
      statistics.minus_delta + work.statistics_row +
      int64_t{scheduler.query_unit(item, head)} * statistics.padded_rows;
  float sum = 0;
#pragma unroll 4
  for (int row = threadIdx.x; row < work.visibility.rows; row += kThreads) {
    const float2 lse = saved.at(saved.layout.at(item, head, work.row_offset + row));
    sum += lse.x == -INFINITY ? 0 : expf(sink - lse.x - lse.y) * minus_delta[row];
  }
  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage storage;
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) gradient[blockIdx.x] = sum * gain;
}

template <class Fragment>
CUTLASS_DEVICE void fold_rows(Fragment& sums) {
  auto values = by_row(sums);
  unroll<kColumnsOf<Fragment> / 4>([&](int c) {
    values(0, c) += values(1, c);
    unroll<3>(
        [&](int bit) { values(0, c) += __shfl_xor_sync(kWholeWarp, values(0, c), 4 << bit); });
  });
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 3)
    round_sums_kernel(RowBlocks blocks, Gradient gradient, bool folds_rows) {
  if (blocks.index() < 0) return;
  RowBlocks::Block own = blocks.at(blocks.index());
  if (own.corner.row >= own.corner.end_row) return;
  const PartialSums& sums = gradient.sums;
  constexpr int kChannels = PartialSums::kBlockChannels;
  const int rows = folds_rows ? sums.row_blocks : 1;
  for (int block = blockIdx.y; block < sums.channel_blocks; block += gridDim.y) {
    Accumulator<kChannels> total;
    cute::clear(total);
    own.corner.channel = block * kChannels;
    if (sums.atomic) {
      load_atomic_sums(total, sums.at(0, own.unit, own.slot_row, own.corner.channel));
    } else {
      for (int split = 0; split < sums.splits; ++split) {
        CUTLASS_PRAGMA_NO_UNROLL
        for (int row = 0; row < rows; ++row) {
          add_blocks(total,
                     sums.at(split, own.unit, own.slot_row + row * kWarpRows, own.corner.channel));
        }
      }
    }
    if (folds_rows) fold_rows(total);
    store_rows<Element>(total, {gradient.factor, gradient.factor}, gradient.destination,
                        own.corner);
  }
}

}  // namespace

cudaError_t prepare_backward(const Params& params, const RowStatistics& statistics, int* counters,
                             int counter_count, const PartialSums& grad_q_sums) {
  const Problem& problem = params.problem;
  const Side side = Sequences(params).queries;
  const int heads = static_cast<int>(problem.heads);
  const RowBlocks blocks(side, heads * (side.is_packed() ? 1 : side.items),
                         static_cast<int>(problem.batch), heads,
                         statistics.padded_rows / kWarpRows);
  return launch(
      for_dtype(problem.dtype, [](auto x) { return &prepare_backward_kernel<decltype(x)>; }),
      blocks.grid(), kThreads, params,
      PrepareBackward{blocks, Input{params.out.data, params.out.strides}, params.grad_out,
                      static_cast<int>(problem.value_size), SavedLse(params), params.grad_lse,
                      Dropout(params).gain, statistics, counters, counters ? counter_count : 0,
                      grad_q_sums});
}

cudaError_t sum_sinks(const Params& params, const RowStatistics& statistics) {
  const Problem& problem = params.problem;
  return launch(sum_sinks_kernel, problem.outer * problem.batch * problem.heads, kThreads, params,
                Scheduler(params, {}, nullptr), problem.heads, params.sinks, SavedLse(params),
                statistics, Dropout(params).gain, params.grad_sinks);
}

cudaError_t round_sums(const Params& params, const Gradient& gradient, const SumsShape& shape) {
  // A head's few blocks of channels stay with one warp, and a bias's many do not.
  constexpr int kBlocksPerWarp = 4, kMostGridRows = 65535;
  const PartialSums& sums = gradient.sums;
  const RowBlocks blocks(shape.rows, sums.units, shape.batch, shape.heads,
                         shape.folds_rows ? 1 : sums.row_blocks);
  const bool spreads = sums.channel_blocks > kBlocksPerWarp;
  return launch(for_dtype(shape.dtype, [](auto x) { return &round_sums_kernel<decltype(x)>; }),
                dim3(blocks.grid(), spreads ? std::min(sums.channel_blocks, kMostGridRows) : 1),
                kThreads, params, blocks, gradient, shape.folds_rows);
}

}  // namespace fused_mha
