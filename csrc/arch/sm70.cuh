// Volta: float16 on m8n8k4 tensor cores.
//
// One instruction is four 8 x 8 x 4 products, each by the eight lanes that share bits 2 and 3. Here
// bit 2 picks columns and bit 3 picks rows of a 16 x 16 block, and each product is fed just those
// rows and columns that make the result an `Accumulator` with spread quads.
#pragma once

#include <cute/arch/mma_sm70.hpp>

#include "arch/matrix.cuh"

namespace fused_mha {

template <class Element_>
struct Sm70 {
  static_assert(std::is_same_v<Element_, cutlass::half_t> && kQuadStride == 2);

  using Element = Element_;
  using Stored = Element;
  static constexpr bool kAsyncLoads = false, kChains = false;

  template <int kDepth, int kWidth, class A, class B, class Sums, size_t kBlocks>
  CUTLASS_DEVICE static void multiply(A a, B b, cute::array<Sums, kBlocks>& sums, int first = 0) {
    using Atom =
        std::conditional_t<B::kByDepth, cute::SM70_8x8x4_F32F16F16F32_TN,
                           std::conditional_t<A::kByDepth, cute::SM70_8x8x4_F32F16F16F32_TT,
                                              cute::SM70_8x8x4_F32F16F16F32_NT>>;
    static_assert(A::kByDepth || !B::kByDepth);
#pragma unroll 2
    for (int depth = 0; depth < kDepth; depth += 8) {
      uint4 rows[kBlocks];
      unroll<kBlocks>([&](int block) { rows[block] = load_a(a, block * kWarpRows, depth); });
      unroll<kWidth / 16>([&](int n) {
        const uint4 y = load_b(b, 16 * n, depth);
        unroll<2 * kBlocks>([&](int i) {
          const uint4 x = rows[i % kBlocks];
          const bool late = i / kBlocks;
          float* const c = &sums[i % kBlocks](first / 2 + 8 * n);
          Atom::fma(c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], late ? x.z : x.x,
                    late ? x.w : x.y, late ? y.z : y.x, late ? y.w : y.y, c[0], c[1], c[2], c[3],
                    c[4], c[5], c[6], c[7]);
        });
      });
    }
  }

 private:
  CUTLASS_DEVICE static int lane_bit(int bit) { return threadIdx.x >> bit & 1; }

  /// The operands of two instructions: a lane has one index at four depths, or the reverse.
  template <class Side>
  CUTLASS_DEVICE static uint4 load_a(Side a, int first, int depth) {
    if constexpr (Side::kByDepth) {
      return a.template at<uint4>(first + lane_row(lane_bit(1)), depth);
    } else {
      const int row = first + 2 * lane_bit(3) + 4 * lane_bit(4), k = depth + threadIdx.x % 4;
      return {a.template at<uint32_t>(row, k), a.template at<uint32_t>(row + 8, k),
              a.template at<uint32_t>(row, k + 4), a.template at<uint32_t>(row + 8, k + 4)};
    }
  }

  template <class Side>
  CUTLASS_DEVICE static uint4 load_b(Side b, int first, int depth) {
    const int column = first + 4 * lane_bit(2) + 8 * lane_bit(4);
    if constexpr (Side::kByDepth) {
      return b.template at<uint4>(column + threadIdx.x % 4, depth);
    } else {
      const uint2 early = b.template at<uint2>(column, depth + threadIdx.x % 4);
      const uint2 late = b.template at<uint2>(column, depth + threadIdx.x % 4 + 4);
      return {early.x, early.y, late.x, late.y};
    }
  }
};

}  // namespace fused_mha
