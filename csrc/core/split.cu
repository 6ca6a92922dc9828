// Makes the split inputs of `core/split.h`.
//
// The first kernel takes all channels' factors to be 1, and notes how small each channel is. The
// second chooses the factors, and splits a key head's tensors again if they are not all 1.
#include "core/launch.h"
#include "core/row_blocks.cuh"
#include "core/split.cuh"

namespace fused_mha {
namespace {

constexpr int kThreads = RowBlocks::kThreads;

/// A channel's level counts how many times it is so many binades below its row's largest element.
/// A byte has a bit for each level at which some block of rows has found the channel.
constexpr int kLevelBinades = 12, kLevels = 8;

struct Job {
  Input from;
  Split::Tensor to;
  RowBlocks blocks;
  int channels;
  int group;                   ///< Heads per key head.
  int tensor;                  ///< In the tables of channels.
  bool is_reciprocal = false;  ///< It leaves the levels to another, and has the inverse factors.
};

struct Jobs {
  Job each[4];
  int count;
  PerChannel<uint8_t> levels;
  ChannelFactors factors;
  int* scales_channels;
};

/// A warp splits 16 rows, times `scales` if there are any. Otherwise it notes the levels.
template <class Element, bool kScales>
CUTLASS_DEVICE void split_block(const Jobs& jobs, const Job& job, const RowBlocks::Block& block,
                                const float* scales) {
  constexpr int kParts = kPartsOf<Element, true>, kPassesAtOnce = 4;
  const int row_bits = max(32 - __clz((job.channels - 1) / kLaneChannels), 1);
  const int row_lanes = 1 << row_bits, pass_rows = 32 >> row_bits;
  const int channel = lane_index() % row_lanes * kLaneChannels;
  const Corner& corner = block.corner;
  const int rows = min(block.extent.length - block.first_row, kWarpRows);
  const Element* const from =
      row_address<const Element>(job.from, corner.outer, corner.batch, corner.head, corner.row);
  cutlass::half_t* const to = row_address<cutlass::half_t>(job.to.view, corner.outer, corner.batch,
                                                           corner.head * kParts, corner.row);
  float* const factors =
      job.to.factors.of(block.item, corner.head, block.extent.offset) + block.first_row;

  Channels largest{};
  for (int first = 0; first < kWarpRows; first += kPassesAtOnce * pass_rows) {
    const auto row_of = [&](int pass) {
      return first + pass * pass_rows + (lane_index() >> row_bits);
    };
    StoredChannels<Element> loaded[kPassesAtOnce];
    unroll<kPassesAtOnce>([&](int pass) {
      loaded[pass].load(from + row_of(pass) * job.from.strides.row + channel,
                        row_of(pass) < rows ? job.channels - channel : 0);
    });
    unroll<kPassesAtOnce>([&](int pass) {
      Channels values = loaded[pass].widened();
      if (kScales && channel < job.channels)
        unroll<kLaneChannels>([&](int i) { values[i] *= scales[channel + i]; });
      float size = finite_size(values);
      for (int distance = 1; distance < row_lanes; distance *= 2)
        size = fmaxf(size, __shfl_xor_sync(kWholeWarp, size, distance));
      const Binade binade(size);
      unroll<kLaneChannels>(
          [&](int i) { largest[i] = fmaxf(largest[i], fabsf(values[i] * binade.scale())); });
      const SplitRun parts = split_run(values, binade.scale());

      const int row = row_of(pass);
      if (channel == 0 && row < kWarpRows) factors[row] = row < rows ? binade.factor() : 0;
      if (row >= rows || channel >= job.channels) return;
      cutlass::half_t* const run = to + row * job.to.view.strides.row + channel;
      *reinterpret_cast<uint4*>(run) = parts.high;
      if (kParts == 2) *reinterpret_cast<uint4*>(run + job.to.view.strides.head) = parts.low;
    });
  }
  if (kScales || job.is_reciprocal) return;

  unsigned long long bits = 0;
  unroll<kLaneChannels>([&](int i) {
    const int binades = max(127 + kSplitExponent - (__float_as_int(largest[i]) >> 23), 0);
    const int level = min(binades / kLevelBinades, kLevels - 1);
    bits |= uint64_t{uint32_t{largest[i] > 0} << level} << kLevels * i;
  });
  for (int distance = row_lanes; distance < 32; distance *= 2)
    bits |= __shfl_xor_sync(kWholeWarp, bits, distance);
  if (bits == 0 || lane_index() >= row_lanes) return;
  uint8_t* const levels = jobs.levels.of(block.item, corner.head / job.group, job.tensor);
  atomicOr(reinterpret_cast<unsigned long long*>(levels + channel), bits);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 3) split_kernel(const Jobs jobs) {
  await_earlier_kernels();
  const Job& job = jobs.each[blockIdx.y];
  if (const int index = job.blocks.index(); index >= 0)
    split_block<Element, false>(jobs, job, job.blocks.at(index), nullptr);
}

/// `gridDim.y` blocks share each item's key head.
template <class Element>
__global__ void __launch_bounds__(kThreads, 2) balance_kernel(const Jobs jobs) {
  static_assert(kThreads >= 256, "a thread for each channel");
  __shared__ float factors[ChannelFactors::kTensors][kThreads], scales[kThreads];
  await_earlier_kernels();
  const int item = blockIdx.x / jobs.levels.kv_heads, kv_head = blockIdx.x % jobs.levels.kv_heads;
  const int channel = threadIdx.x;
  const auto level = [&](int tensor) {
    return channel < jobs.levels.pitch
               ? max(__ffs(jobs.levels.of(item, kv_head, tensor)[channel]) - 1, 0)
               : 0;
  };
  // Q and K meet halfway, since each is also summed over rows, where its small channels count.
  // A forward kernel that splits Q itself gives it all of K's factor.
  const int of_keys = (level(ChannelFactors::kQ) - level(ChannelFactors::kK)) * kLevelBinades /
                      (jobs.count == 2 ? 1 : 2);
  const int exponents[] = {-of_keys, of_keys, -level(ChannelFactors::kValue) * kLevelBinades};
  unroll<ChannelFactors::kTensors>([&](int tensor) {
    factors[tensor][channel] = __int_as_float((127 + exponents[tensor]) << 23);
    if (blockIdx.y == 0 && channel < jobs.factors.pitch)
      jobs.factors.of(item, kv_head, tensor)[channel] = factors[tensor][channel];
  });

  if (!__syncthreads_or(of_keys | exponents[ChannelFactors::kValue])) return;
  if (threadIdx.x == 0) *jobs.scales_channels = 1;

  for (int index = 0; index < jobs.count; ++index) {
    const Job& job = jobs.each[index];
    const float factor = factors[job.tensor][channel];
    if (!__syncthreads_or(factor != 1)) continue;
    scales[channel] = job.is_reciprocal ? factor : 1 / factor;
    __syncthreads();
    const int blocks = cutlass::ceil_div(job.blocks.side.extent(item).length, kWarpRows);
    for (int i = (blockIdx.y * kThreads + threadIdx.x) / 32; i < blocks * job.group;
         i += gridDim.y * kThreads / 32) {
      const int head = kv_head * job.group + i % job.group;
      split_block<Element, true>(jobs, job, job.blocks.of(item, head, i / job.group), scales);
    }
  }
}

}  // namespace

cudaError_t split_inputs(const Params& params, const Split& split) {
  const Problem& problem = params.problem;
  const Sequences sequences(params);
  const auto job = [&](const Input& from, const Split::Tensor& to, bool has_queries,
                       int64_t channels, int tensor) {
    const int heads = static_cast<int>(has_queries ? problem.heads : problem.kv_heads);
    return Job{from,
               to,
               RowBlocks::padded(problem, has_queries ? sequences.queries : sequences.keys, heads,
                                 to.padded_rows),
               static_cast<int>(channels),
               heads / static_cast<int>(problem.kv_heads),
               tensor};
  };
  const bool has_q = split.q.view.data, is_backward = split.grad_out.view.data;
  const Job keys = job(params.k, split.k, false, problem.head_size, ChannelFactors::kK);
  Jobs jobs{{job(params.v, split.v, false, problem.value_size, ChannelFactors::kValue), keys,
             has_q ? job(params.q, split.q, true, problem.head_size, ChannelFactors::kQ) : keys,
             is_backward ? job(params.grad_out, split.grad_out, true, problem.value_size,
                               ChannelFactors::kValue)
                         : keys},
            2 + has_q + is_backward,
            split.levels,
            split.channels,
            split.scales_channels};
  jobs.each[0].is_reciprocal = is_backward;

  constexpr int kBlocksThatFill = 512;
  const int units = static_cast<int>(problem.outer * problem.batch * problem.kv_heads);
  const int blocks = std::max(jobs.each[1].blocks.grid(), jobs.each[2].blocks.grid());
  const bool is_float = problem.dtype == DType::kFloat32;
  cudaError_t error = cudaMemsetAsync(split.scales_channels, 0, split.scratch_bytes, params.stream);
  if (error) return error;
  error = launch(is_float ? split_kernel<float> : split_kernel<cutlass::bfloat16_t>,
                 dim3(blocks, jobs.count), kThreads, params, jobs);
  if (error) return error;
  return launch(is_float ? balance_kernel<float> : balance_kernel<cutlass::bfloat16_t>,
                dim3(units, cutlass::ceil_div(std::min(blocks, kBlocksThatFill), units)), kThreads,
                params, jobs);
}

}  // namespace fused_mha
