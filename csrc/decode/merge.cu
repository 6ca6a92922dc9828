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

  /// Past L1, which must not keep what a rehearsal reads.
  CUTLASS_DEVICE static Part load(const float* line, int channel, int channels) {
    const float4* const own = reinterpret_cast<const float4*>(line + channel);
    const float4 a = __ldcg(own), b = __ldcg(own + 1);
    const float2 totals = __ldcg(reinterpret_cast<const float2*>(line + channels));
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, totals.x, totals.y};
  }

  template <int kCount>
  CUTLASS_DEVICE void add(const Part (&others)[kCount]) {
    float higher = peak;
    unroll<kCount>([&](int i) { higher = fmaxf(higher, others[i].peak); });
    const auto factor = [&](float lower) { return fast_exp2((lower - or_zero(higher)) * kLog2E); };
    const float own = factor(peak);
    unroll<kLaneChannels>([&](int c) { values[c] *= own; });
    sum *= own;
    peak = higher;
    unroll<kCount>([&](int i) {
      const float theirs = factor(others[i].peak);
      unroll<kLaneChannels>(
          [&](int c) { values[c] = fmaf(others[i].values[c], theirs, values[c]); });
      sum = fmaf(others[i].sum, theirs, sum);
    });
  }
};

/// Groups of lanes take a row's parts in turn.
template <class Element>
CUTLASS_DEVICE void merge_rows(const ForwardArguments<portable::Source>& arguments,
                               const Decode& decode, Handover handover, bool stores) {
  __shared__ Part of_threads[kThreads];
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

    // A round trip serves the 33 teams that an H100 has for 8 key heads.
    constexpr int kAtOnce = 5;
    Part total = Part::empty();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = group; first < handover.parts; first += kAtOnce * groups) {
      Part parts[kAtOnce];
      unroll<kAtOnce>([&](int i) {
        // With no branch, all loads start at once. What is read twice counts for nothing.
        const int wanted = first + i * groups, part = wanted < handover.parts ? wanted : first;
        parts[i] = Part::load(
            decode.partial(handover.block + part * decode.kv_heads.divisor, part == 0, row),
            channel < channels ? channel : 0, channels);
        if (part != wanted) parts[i] = Part::empty();
      });
      total.add(parts);
    }
    __syncthreads();
    of_threads[threadIdx.x] = total;
    __syncthreads();
    if (group > 0) continue;
    total = Part::empty();
    constexpr int kFewestGroups = kThreads / 32;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < min(groups, handover.parts); first += kFewestGroups) {
      Part parts[kFewestGroups];
      unroll<kFewestGroups>(
          [&](int i) { parts[i] = of_threads[((first + i) << lane_bits) + lane]; });
      total.add(parts);
    }
    const float factor =
        close_row(arguments, work, head, query, total.peak, total.sum, stores && lane == 0);
    const Destination& to = arguments.out;
    store_channels(
        factor == 0 ? Channels{} : total.values, factor, to,
        row_address<Element>(to.view, work.outer, work.batch, head, work.row_offset + query),
        stores ? channel : to.channels);
  }
}

/// Blocks take the rows of what one block of the first kernel handed over.
///
/// Fetching this code from memory takes longer than running it. So while the first kernel runs,
/// some blocks rehearse it on whatever the workspace holds, and store nothing.
template <class Element>
__global__ void __launch_bounds__(kThreads, 4)
    merge_kernel(const ForwardArguments<portable::Source> arguments, const Decode decode) {
  admit_next_kernel();
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y == 0) require_valid(arguments.scheduler.sequences);
  const bool rehearses = blockIdx.y * gridDim.x + blockIdx.x < decode.rehearsals;
  CUTLASS_PRAGMA_NO_UNROLL
  for (int is_real = !rehearses; is_real < 2; ++is_real) {
    if (is_real) wait_for_earlier_kernels();
    const int4 words = __ldcg(reinterpret_cast<const int4*>(decode.handovers + blockIdx.x));
    const Handover handover =
        is_real ? Handover{words.x, words.y, words.z, words.w} : Handover{0, 0, 0, 1};
    if (handover.parts > 0) merge_rows<Element>(arguments, decode, handover, is_real);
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
