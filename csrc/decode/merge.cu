#include "core/launch.h"
#include "core/require.cuh"
#include "core/results.cuh"
#include "core/runs.cuh"
#include "decode/plan.h"

namespace fused_mha::decode {
namespace {

/// A lane's channels of one row, over some of its keys.
struct Part {
  Channels values;
  float peak, sum;

  CUTLASS_DEVICE static Part empty() { return {{}, -INFINITY, 0}; }

  CUTLASS_DEVICE void add(const Part& other) {
    const float higher = fmaxf(peak, other.peak);
    const float own = __expf(peak - or_zero(higher)), theirs = __expf(other.peak - or_zero(higher));
    unroll<kLaneChannels>(
        [&](int i) { values[i] = fmaf(values[i], own, other.values[i] * theirs); });
    sum = fmaf(sum, own, other.sum * theirs);
    peak = higher;
  }
};

/// Blocks take the rows of what one block of the first kernel handed over. Groups of lanes take
/// parts in turn.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const ForwardArguments<portable::Source> arguments, const Decode decode) {
  __shared__ Part of_threads[kThreads];
  await_earlier_kernels();
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y == 0) require_valid(arguments.scheduler.sequences);
  const Handover handover = decode.handovers[blockIdx.x];
  if (handover.parts == 0) return;
  const Work work = ItemWork(arguments.scheduler, handover.item, 1, 1).work;
  const int channels = decode.line - Decode::kLineTail;
  const int lane_bits = channels > 16 * kLaneChannels ? 5 : 4, groups = kThreads >> lane_bits;
  const int group = threadIdx.x >> lane_bits, lane = threadIdx.x - (group << lane_bits);
  const int channel = lane * kLaneChannels;

  for (int row = blockIdx.y; row < decode.partial_rows; row += gridDim.y) {
    int head;
    const int query = decode.group.divmod(head, handover.first_row + row);
    if (query >= work.stored_rows) return;
    head += decode.kv_heads.rem(blockIdx.x) * decode.group.divisor;

    // A round trip serves the 33 to 49 teams that an H100 has for 8 key heads.
    constexpr int kAtOnce = 7;
    Part total = Part::empty();
    for (int first = group; first < handover.parts; first += kAtOnce * groups) {
      Part parts[kAtOnce];
      unroll<kAtOnce>([&](int i) {
        const int part = first + i * groups;
        parts[i] = Part::empty();
        if (part >= handover.parts) return;
        const float* const line =
            decode.partial(handover.block + part * decode.kv_heads.divisor, part == 0, row);
        if (channel < channels) parts[i].values = reinterpret_cast<const Channels&>(line[channel]);
        parts[i].peak = line[channels];
        parts[i].sum = line[channels + 1];
      });
      unroll<kAtOnce>([&](int i) { total.add(parts[i]); });
    }
    __syncthreads();
    of_threads[threadIdx.x] = total;
    __syncthreads();
    if (group > 0) continue;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int other = 1; other < min(groups, handover.parts); ++other)
      total.add(of_threads[(other << lane_bits) + lane]);
    const float factor = close_row(arguments, work, head, query, total.peak, total.sum, lane == 0);
    const Destination& to = arguments.out;
    store_channels(
        factor == 0 ? Channels{} : total.values, factor, to,
        row_address<Element>(to.view, work.outer, work.batch, head, work.row_offset + query),
        channel);
  }
}

}  // namespace

cudaError_t merge(const Params& params, const ForwardArguments<portable::Source>& arguments,
                  const Decode& decode) {
  constexpr int kRowsAtOnce = 16;
  return launch(for_dtype(params.problem.dtype, [](auto x) { return &merge_kernel<decltype(x)>; }),
                dim3(decode.handover_count, std::min(decode.partial_rows, kRowsAtOnce)), kThreads,
                params, arguments, decode);
}

}  // namespace fused_mha::decode
