#include "core/side_kernels.h"

#include <cub/block/block_reduce.cuh>

#include "core/launch.h"
#include "core/row_blocks.cuh"
#include "core/runs.cuh"

namespace fused_mha {
namespace {

constexpr int kThreads = RowBlocks::kThreads;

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

  CUTLASS_DEVICE void begin() const {
    await_earlier_kernels();
    if (blockIdx.x == 0 && threadIdx.x < counter_count) counters[threadIdx.x] = 0;
  }

  /// For `kRows` rows, from `first` of the block on.
  template <int kRows>
  CUTLASS_DEVICE void write(const RowBlocks::Block& own, int first, float delta) const {
    const int64_t from = lse.layout.at(own.item, own.corner.head, own.corner.row + first);
    const int64_t to = int64_t{own.unit} * statistics.padded_rows + own.slot_row + first;
    float2 saved[kRows];
    float upstream[kRows];
    unroll<kRows>([&](int i) {
      const bool exists = own.first_row + first + i < own.extent.length;
      saved[i] = exists ? lse.at(from + i) : float2{-INFINITY, 0};
      upstream[i] = exists && grad_lse ? grad_lse[from + i] : 0;
    });
    using Floats = cute::array_aligned<float, kRows, kRows * sizeof(float)>;
    Floats lse_log2, minus_delta;
    unroll<kRows>([&](int i) {
      const bool sees_nothing = saved[i].x == -INFINITY;
      lse_log2[i] = sees_nothing ? 0 : saved[i].x * kLog2E;
      minus_delta[i] = sees_nothing ? 0 : (upstream[i] - delta) / gain;
      if (statistics.exact_lse) statistics.exact_lse[to + i] = sees_nothing ? float2{} : saved[i];
    });
    reinterpret_cast<Floats&>(statistics.lse_log2[to]) = lse_log2;
    reinterpret_cast<Floats&>(statistics.minus_delta[to]) = minus_delta;
  }
};

constexpr int kLanesWithoutDelta = 4;

__global__ void __launch_bounds__(kThreads) prepare_without_delta_kernel(PrepareBackward a) {
  a.begin();
  constexpr int kRows = kWarpRows / kLanesWithoutDelta;
  if (const int index = a.blocks.index(kLanesWithoutDelta); index >= 0)
    a.write<kRows>(a.blocks.at(index), threadIdx.x % kLanesWithoutDelta * kRows, 0);
}

template <class Element>
__global__ void __launch_bounds__(kThreads) prepare_backward_kernel(PrepareBackward a) {
  a.begin();
  if (a.blocks.index() < 0) return;
  const RowBlocks::Block own = a.blocks.at(a.blocks.index());
  const Corner& corner = own.corner;
  const int length = own.extent.offset + own.extent.length;

  // Eight lanes read a row in 16-byte runs, so a warp reads four rows at a time.
  constexpr int kRowLanes = 8, kRun = 16 / sizeof(Element), kPasses = kWarpRows * kRowLanes / 32;
  const int part = lane_index() % kRowLanes;
  const int first_row = corner.row + lane_index() / kRowLanes * kPasses;
  const auto rows_of = [&](const Input& input) {
    return row_address<const Element>(input, corner.outer, corner.batch, corner.head, first_row);
  };
  const Element *out = rows_of(a.out), *grad_out = rows_of(a.grad_out);

  float dots[kPasses] = {};
  int channel = part * kRun;
  for (; channel + kRun <= a.channels; channel += kRowLanes * kRun) {
    uint4 x[kPasses] = {}, y[kPasses] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      using Load = cutlass::arch::global_load<uint4, kRunBytes>;
      const bool valid = first_row + pass < length;
      Load(x[pass], out + pass * a.out.strides.row + channel, valid);
      Load(y[pass], grad_out + pass * a.grad_out.strides.row + channel, valid);
    }
    unroll<kPasses>(
        [&](int pass) { dots[pass] = add_products<Element>(x[pass], y[pass], dots[pass]); });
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
  if (part < kPasses) a.write<1>(own, first_row - corner.row + part, delta);

  if (corner.row < corner.end_row) {
    Accumulator<PartialSums::kBlockChannels> zeros;
    cute::clear(zeros);
    for (int block = 0; block < a.grad_q_sums.channel_blocks; ++block) {
      store_blocks(
          zeros, a.grad_q_sums.at(0, own.unit, own.slot_row, block * PartialSums::kBlockChannels));
    }
  }
}

struct FinishRowSums {
  Scheduler scheduler;
  int heads;
  PerItem<float> sinks;
  SavedLse lse;
  const float* grad_lse;
  float gain;
  RowStatistics statistics;
  RowSums sums;
  float *grad_sinks, *grad_slopes, *grad_row_bias;
};

/// A block takes one item and head.
///
/// With `m = grad_lse - delta`, a key's logit has the gradient `P * (dP + m)`, and the sink's
/// `p * m`. They add up to `grad_lse`. That gives the exact `m` from the one that was used.
__global__ void __launch_bounds__(kThreads) finish_row_sums_kernel(FinishRowSums a) {
  await_earlier_kernels();
  const int item = blockIdx.x / a.heads, head = blockIdx.x % a.heads;
  Work work;
  a.scheduler.describe(Owner::kQueries, item, head, 0, work);
  const float sink = a.sinks.data ? of_item(a.sinks, item)[head] : -INFINITY;
  const int64_t first =
      int64_t{a.scheduler.query_unit(item, head)} * a.statistics.padded_rows + work.statistics_row;
  float2 own{};  // Of the sink and the slope.
  for (int row = threadIdx.x; row < work.stored_rows; row += kThreads) {
    const int64_t index = a.lse.layout.at(item, head, work.row_offset + row);
    const float2 lse = row < work.visibility.rows ? a.lse.at(index) : float2{-INFINITY, 0};
    float of_keys = 0;
    if (lse.x != -INFINITY) {
      const auto total = [&](RowSums::Term term) {
        float sum = 0;
        for (int part = 0; part < a.sums.parts; ++part) sum += a.sums.of(term, part)[first + row];
        return sum * a.gain;
      };
      const float grad_lse = a.grad_lse ? a.grad_lse[index] : 0, p = expf(sink - lse.x - lse.y);
      const float used = a.statistics.minus_delta[first + row] * a.gain;
      const float error = grad_lse - total(RowSums::kGradScores) - p * used;
      const float of_sink = p * (used + error);
      own.x += of_sink;
      of_keys = grad_lse - of_sink;
      if (a.grad_slopes) {
        own.y -= total(RowSums::kGradScoresByDistance) +
                 error * total(RowSums::kProbabilitiesByDistance) / a.gain;
      }
    }
    if (a.grad_row_bias) a.grad_row_bias[index] = of_keys;
  }
  using Reduce = cub::BlockReduce<float2, kThreads>;
  __shared__ Reduce::TempStorage storage;
  own =
      Reduce(storage).Reduce(own, [](float2 u, float2 v) { return float2{u.x + v.x, u.y + v.y}; });
  if (threadIdx.x != 0) return;
  if (a.grad_sinks) a.grad_sinks[blockIdx.x] = own.x;
  if (a.grad_slopes) a.grad_slopes[blockIdx.x] = own.y;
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

constexpr int kFoldLanes = 8, kFoldParts = kThreads / kFoldLanes;

/// Adds all splits into the first. A block takes one cache line of each, and its parts take splits
/// in turn.
__global__ void __launch_bounds__(kThreads) fold_splits_kernel(PartialSums sums) {
  await_earlier_kernels();
  __shared__ float4 parts[kFoldParts][kFoldLanes];
  const int lane = threadIdx.x % kFoldLanes, part = threadIdx.x / kFoldLanes;
  float4* const own =
      reinterpret_cast<float4*>(sums.data) + int64_t{blockIdx.x} * kFoldLanes + lane;
  float4 total{};
  const auto add = [&](float4 term) {
    total = {total.x + term.x, total.y + term.y, total.z + term.z, total.w + term.w};
  };
#pragma unroll 4
  for (int split = part; split < sums.splits; split += kFoldParts)
    add(own[split * (sums.floats_per_split() / 4)]);
  parts[part][lane] = total;
  __syncthreads();
  if (part > 0) return;
  unroll<kFoldParts - 1>([&](int i) { add(parts[i + 1][lane]); });
  *own = total;
}

struct RoundJob {
  RowBlocks blocks;
  Gradient gradient;
  bool folds_rows;
};

using RoundJobs = cute::array<RoundJob, 3>;

template <class Element>
__global__ void __launch_bounds__(kThreads, 3)
    round_sums_kernel(const __grid_constant__ RoundJobs jobs) {
  await_earlier_kernels();
  const auto& [blocks, gradient, folds_rows] = jobs[blockIdx.z];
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
                     sums.at(split, own.unit, own.slot_row + row * kWarpRows, own.corner.channel),
                     [](const float4* from) { return __ldcs(from); });
        }
      }
    }
    if (folds_rows) fold_rows(total);
    store_rows<Element>(total, {gradient.factor, gradient.factor}, gradient.destination,
                        own.corner);
  }
}

}  // namespace

cudaError_t prepare_backward(const Params& params, const RowStatistics& statistics,
                             bool makes_delta, int* counters, int counter_count,
                             const PartialSums& grad_q_sums) {
  const Problem& problem = params.problem;
  const RowBlocks blocks = RowBlocks::padded(
      problem, Sequences(params).queries, static_cast<int>(problem.heads), statistics.padded_rows);
  return launch(
      makes_delta
          ? for_dtype(problem.dtype, [](auto x) { return &prepare_backward_kernel<decltype(x)>; })
          : prepare_without_delta_kernel,
      makes_delta ? blocks.grid() : blocks.grid(kLanesWithoutDelta), kThreads, params,
      PrepareBackward{blocks, Input{params.out.data, params.out.strides}, params.grad_out,
                      static_cast<int>(problem.value_size), SavedLse(params), params.grad_lse,
                      Dropout(params).gain, statistics, counters, counters ? counter_count : 0,
                      grad_q_sums});
}

cudaError_t finish_row_sums(const Params& params, const RowStatistics& statistics,
                            const RowSums& sums) {
  const Problem& problem = params.problem;
  return launch(
      finish_row_sums_kernel, problem.outer * problem.batch * problem.heads, kThreads, params,
      FinishRowSums{Scheduler(params, {}, nullptr), static_cast<int>(problem.heads), params.sinks,
                    SavedLse(params), params.grad_lse, Dropout(params).gain, statistics, sums,
                    params.grad_sinks, params.grad_alibi_slopes, params.grad_row_bias});
}

cudaError_t round_sums(const Params& params, DType dtype, std::initializer_list<Rounding> all) {
  // One warp would wait for so many splits longer than for another launch.
  constexpr int kManySplits = 12;
  // A head's few blocks of channels stay with one warp, unless warps are few. A bias's many do not.
  constexpr int kBlocksPerWarp = 4, kFewBlocks = 256, kMostGridRows = 65535;
  RoundJobs jobs;
  dim3 grid(0, 1, 0);
  int channel_blocks = 0;
  for (auto [gradient, shape] : all) {
    PartialSums& sums = gradient.sums;
    if (!sums.data) continue;
    if (sums.splits >= kManySplits) {
      if (const cudaError_t error = launch(
              fold_splits_kernel, sums.floats_per_split() / 4 / kFoldLanes, kThreads, params, sums))
        return error;
      sums.splits = 1;
    }
    const RowBlocks blocks(shape.rows, sums.units, shape.batch, shape.heads,
                           shape.folds_rows ? 1 : sums.row_blocks);
    jobs[grid.z++] = {blocks, gradient, shape.folds_rows};
    grid.x = std::max<int>(grid.x, blocks.grid());
    channel_blocks = std::max(channel_blocks, sums.channel_blocks);
  }
  if (channel_blocks > kBlocksPerWarp || grid.x < kFewBlocks)
    grid.y = std::min(channel_blocks, kMostGridRows);
  if (grid.z == 0) return cudaSuccess;
  return launch(for_dtype(dtype, [](auto x) { return &round_sums_kernel<decltype(x)>; }), grid,
                kThreads, params, jobs);
}

}  // namespace fused_mha
