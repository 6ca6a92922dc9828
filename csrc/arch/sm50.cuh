// Any GPU, any dtype: float32 multiply-adds on tiles that are widened as they are loaded.
//
// Quads are spread, since a 16-byte shared load costs half when lanes 1 or 2 apart share addresses.
#pragma once

#include "arch/matrix.cuh"

namespace fused_mha {

template <class Element_>
struct Sm50 {
  using Element = Element_;
  using Stored = float;
  static constexpr bool kAsyncLoads = false, kChains = false;

  template <int kDepth, int kWidth, class A, class B, class Sums, size_t kBlocks>
  CUTLASS_DEVICE static void multiply(A a, B b, cute::array<Sums, kBlocks>& sums, int first = 0) {
    if constexpr (!std::is_same_v<Element, float>) {
      add_product<kDepth, kWidth>(a, b, 0, sums, first);
    } else {
      // Long sums would lose accuracy by one term at a time. Channels are grouped alike in every
      // kernel, so that backward gets forward's scores to the bit.
      constexpr int kGroup = B::kByDepth && kDepth > kChannelGroup ? kChannelGroup : kDepth;
      static_assert(kDepth % kGroup == 0);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int start = 0; start < kDepth; start += kGroup) {
        WarpSums<kBlocks * kWarpRows, kWidth> group;
        set_zero(group);
        add_product<kGroup, kWidth>(a, b, start, group, 0);
        unroll<kBlocks>([&](int block) {
          unroll<kWidth / 2>([&](int i) { sums[block](first / 2 + i) += group[block](i); });
        });
      }
    }
  }

 private:
  static constexpr int kStep = 4, kChannelGroup = 32;
  using Run = cute::array_aligned<float, kStep>;

  template <int kDepth, int kWidth, class A, class B, class Sums, size_t kBlocks>
  CUTLASS_DEVICE static void add_product(A a, B b, int start, cute::array<Sums, kBlocks>& sums,
                                         int first) {
    // Rolled, since a step is already long. Two of the widest at once would spill registers.
    constexpr int kStepsAtOnce = B::kByDepth && kWidth >= 64 ? 1 : 2;
#pragma unroll kStepsAtOnce
    for (int depth = start; depth < start + kDepth; depth += kStep) {
      Run rows[kBlocks][kLaneRows];
      unroll<kBlocks * kLaneRows>([&](int i) {
        rows[i / 2][i % 2] = load_row(a, i / 2 * kWarpRows + lane_row(i % 2), depth);
      });
      unroll<kWidth / 8>([&](int pair) {
        const cute::array<Run, 2> columns = load_pair(b, 8 * pair + 2 * quad_lane(), depth);
        unroll<kStep * kBlocks * 4>([&](int i) {
          const int k = i / (4 * kBlocks), block = i / 4 % kBlocks, r = i / 2 % 2, c = i % 2;
          float& sum = sums[block](first / 2 + 4 * pair + 2 * r + c);
          sum = fmaf(rows[block][r][k], columns[c][k], sum);
        });
      });
    }
  }

  template <class Side>
  CUTLASS_DEVICE static Run load_row(Side side, int index, int depth) {
    if constexpr (Side::kByDepth) {
      const float4 four = side.template at<float4>(index, depth);
      return {{four.x, four.y, four.z, four.w}};
    } else {
      Run run;
      unroll<kStep>([&](int k) { run[k] = side.at(index, depth + k); });
      return run;
    }
  }

  template <class Side>
  CUTLASS_DEVICE static cute::array<Run, 2> load_pair(Side side, int index, int depth) {
    if constexpr (Side::kByDepth) {
      return {load_row(side, index, depth), load_row(side, index + 1, depth)};
    } else {
      cute::array<Run, 2> runs;
      unroll<kStep>([&](int k) {
        const float2 two = side.template at<float2>(index, depth + k);
        runs[0][k] = two.x;
        runs[1][k] = two.y;
      });
      return runs;
    }
  }
};

}  // namespace fused_mha
