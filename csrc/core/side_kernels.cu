#include "core/side_kernels.h"

#include <algorithm>

#include "core/scale.h"
#include "core/store.cuh"

// Declared by <assert.h> only without NDEBUG, which the attention kernels need.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);

namespace fused_mha {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

/// Deals the 16-row blocks of all heads out to warps.
struct RowBlocks {
  struct Block {
    int item, unit;
    Corner corner;
  };

  int count;
  cutlass::FastDivmod batch, heads, per_head;

  RowBlocks(const Problem& problem, int units, int per_head)
      : count(units * per_head),
        batch(static_cast<int>(problem.batch)),
        heads(units / static_cast<int>(problem.outer * problem.batch)),
        per_head(per_head) {}

  int grid() const { return cutlass::ceil_div(count, kWarps); }

  /// Negative past the end. It runs backwards: the attention kernel before this one left its last
  /// items in L2, and the one after wants its first items there.
  CUTLASS_DEVICE int index() const { return count - 1 - (blockIdx.x * kWarps + threadIdx.x / 32); }

  /// Heads vary fastest, as they do in most tensors.
  CUTLASS_DEVICE Block at(int index) const {
    Block block{};
    block.item = per_head.divmod(block.corner.row, heads.divmod(block.corner.head, index));
    block.corner.row *= kWarpRows;
    block.corner.outer = batch.divmod(block.corner.batch, block.item);
    block.unit = block.item * heads.divisor + block.corner.head;
    return block;
  }
};

CUTLASS_DEVICE void check_length(const Lengths& lengths, int item, int size, const char* rule) {
  if (lengths.data && static_cast<uint64_t>(length_at(lengths, item)) > size) {
    __assertfail(rule, "fused_mha", __LINE__, "attention", sizeof(char));
  }
}

__global__ void prepare_forward_kernel(Sequences sequences, int items, int* counter) {
  const int item = blockIdx.x * kThreads + threadIdx.x;
  if (item == 0 && counter) *counter = 0;
  if (item >= items) return;
  check_length(sequences.q_lengths, item, sequences.queries, "0 <= q_lengths <= number of queries");
  check_length(sequences.kv_lengths, item, sequences.keys, "0 <= kv_lengths <= number of keys");
}

struct PrepareBackward {
  RowBlocks blocks;
  Sequences sequences;
  Input out, grad_out;
  int channels;
  const float *lse, *grad_lse;
  RowStatistics statistics;
  int* counters;
  int counter_count;
  PartialSums grad_q_sums;
};

template <class Element>
__global__ void __launch_bounds__(kThreads) prepare_backward_kernel(PrepareBackward a) {
  if (blockIdx.x == 0 && threadIdx.x < a.counter_count) a.counters[threadIdx.x] = 0;
  if (a.blocks.index() < 0) return;
  const auto [item, unit, corner] = a.blocks.at(a.blocks.index());
  const int length = a.sequences.query_count(item);

  // Eight lanes read a row in 16-byte runs, so a warp reads four rows at a time.
  constexpr int kRowLanes = 8, kRun = 16 / sizeof(Element), kPasses = kWarpRows * kRowLanes / 32;
  using Run = cutlass::AlignedArray<Element, kRun>;
  const int part = lane_index() % kRowLanes;
  const int first_row = corner.row + lane_index() / kRowLanes * kPasses;
  const auto rows_of = [&, corner = corner](const Input& input) {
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
    const int64_t from = int64_t{unit} * a.sequences.queries + row;
    const int64_t to = int64_t{unit} * a.statistics.padded_rows + row;
    const float lse = row < length ? a.lse[from] : -INFINITY;
    const bool sees_nothing = lse == -INFINITY;
    a.statistics.lse_log2[to] = sees_nothing ? 0 : lse * kLog2E;
    a.statistics.minus_delta[to] = sees_nothing ? 0 : (a.grad_lse ? a.grad_lse[from] : 0) - delta;
  }

  if (corner.row < a.sequences.queries) {
    Accumulator<PartialSums::kBlockChannels> zeros;
    cute::clear(zeros);
    for (int block = 0; block < a.grad_q_sums.channel_blocks; ++block) {
      store_blocks(zeros,
                   a.grad_q_sums.at(0, unit, corner.row, block * PartialSums::kBlockChannels));
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    round_sums_kernel(RowBlocks blocks, PartialSums sums, float factor, Destination destination) {
  if (blocks.index() < 0) return;
  auto [item, unit, corner] = blocks.at(blocks.index());
  for (int block = 0; block < sums.channel_blocks; ++block) {
    Accumulator<PartialSums::kBlockChannels> total;
    cute::clear(total);
    corner.channel = block * PartialSums::kBlockChannels;
    if (sums.atomic) {
      load_atomic_sums(total, sums.at(0, unit, corner.row, corner.channel));
    } else {
      for (int split = 0; split < sums.splits; ++split) {
        add_blocks(total, sums.at(split, unit, corner.row, corner.channel));
      }
    }
    store_rows<Element>(total, {factor, factor}, destination, corner);
  }
}

/// Calls `choose` with a value of the element type.
template <class Choose>
auto for_dtype(DType dtype, Choose choose) {
  return dtype == DType::kFloat16    ? choose(cutlass::half_t{})
         : dtype == DType::kBFloat16 ? choose(cutlass::bfloat16_t{})
                                     : choose(float{});
}

template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), int blocks, const Params& params,
                   Arguments... arguments) {
  void* pointers[] = {&arguments...};
  return cudaLaunchKernel(kernel, blocks, kThreads, pointers, 0, params.stream);
}

}  // namespace

cudaError_t prepare_forward(const Params& params, int* counter) {
  const bool has_lengths = params.q_lengths.data || params.kv_lengths.data;
  const int items = has_lengths ? static_cast<int>(params.problem.batch) : 1;
  return launch(prepare_forward_kernel, cutlass::ceil_div(items, kThreads), params,
                Sequences(params.problem, params.q_lengths, params.kv_lengths), items, counter);
}

cudaError_t prepare_backward(const Params& params, const RowStatistics& statistics, int* counters,
                             int counter_count, const PartialSums& grad_q_sums) {
  const Problem& problem = params.problem;
  const RowBlocks blocks(problem, static_cast<int>(problem.outer * problem.batch * problem.heads),
                         statistics.padded_rows / kWarpRows);
  return launch(
      for_dtype(problem.dtype, [](auto x) { return &prepare_backward_kernel<decltype(x)>; }),
      blocks.grid(), params,
      PrepareBackward{blocks, Sequences(problem, params.q_lengths, params.kv_lengths),
                      Input{params.out.data, params.out.strides}, params.grad_out,
                      static_cast<int>(problem.value_size), params.lse, params.grad_lse, statistics,
                      counters, counter_count, grad_q_sums});
}

cudaError_t round_sums(const Params& params, const PartialSums& sums, float factor,
                       const Destination& destination) {
  const RowBlocks blocks(params.problem, sums.units, sums.row_blocks);
  return launch(
      for_dtype(params.problem.dtype, [](auto x) { return &round_sums_kernel<decltype(x)>; }),
      blocks.grid(), params, blocks, sums, factor, destination);
}

}  // namespace fused_mha
