// Turing: float16 on m16n8k8 tensor cores, fed by ldmatrix.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm75.hpp>

#include "arch/matrix.cuh"

namespace fused_mha {

/// Products in steps of 16 x 8 x 16, which `Step::fma(sums, a, b0, b1)` carries out.
template <class Step>
struct LdmatrixProducts {
  static constexpr bool kChains = true;

  /// `a` may be an array of `Operand`s.
  template <int kDepth, int kWidth, class A, class B, class Sums, size_t kBlocks>
  CUTLASS_DEVICE static void multiply(const A& a, B b, cute::array<Sums, kBlocks>& sums,
                                      int first = 0) {
    unroll<kDepth / 16>([&](int k) {
      uint4 rows[kBlocks];
      unroll<kBlocks>([&](int block) { rows[block] = left_block(a, block, k); });
      unroll<kWidth / 16>([&](int n) {
        const uint4 columns = load_block</*kIndexFirst=*/false>(b, 16 * n, 16 * k);
        unroll<kBlocks>([&](int block) {
          Step::fma(&sums[block](first / 2 + 8 * n), rows[block], columns.x, columns.y);
          Step::fma(&sums[block](first / 2 + 8 * n + 4), rows[block], columns.z, columns.w);
        });
      });
    });
  }

 private:
  /// A 16 x 16 block as four of 8 x 8, in which either the index or the depth varies first.
  template <bool kIndexFirst, class Side>
  CUTLASS_DEVICE static uint4 load_block(Side side, int index, int depth) {
    const int line = lane_index() % 8, first = lane_index() / 8 % 2, second = lane_index() / 16;
    index += 8 * (kIndexFirst ? first : second) + (Side::kByDepth ? line : 0);
    depth += 8 * (kIndexFirst ? second : first) + (Side::kByDepth ? 0 : line);
    using Load =
        std::conditional_t<Side::kByDepth, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
    uint4 words;
    Load::copy(side.template at<cute::uint128_t>(index, depth), words.x, words.y, words.z, words.w);
    return words;
  }

  template <class Side>
  CUTLASS_DEVICE static uint4 left_block(const Side& a, int block, int k) {
    return load_block</*kIndexFirst=*/true>(a, kWarpRows * block, 16 * k);
  }

  template <class Registers, size_t kBlocks>
  CUTLASS_DEVICE static uint4 left_block(const cute::array<Registers, kBlocks>& a, int block,
                                         int k) {
    const auto words = cute::recast<uint32_t const>(a[block]);
    return {words(4 * k), words(4 * k + 1), words(4 * k + 2), words(4 * k + 3)};
  }
};

struct TuringStep {
  CUTLASS_DEVICE static void fma(float* c, uint4 a, uint32_t b0, uint32_t b1) {
    using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
    Atom::fma(c[0], c[1], c[2], c[3], a.x, a.y, b0, c[0], c[1], c[2], c[3]);
    Atom::fma(c[0], c[1], c[2], c[3], a.z, a.w, b1, c[0], c[1], c[2], c[3]);
  }
};

template <class Element_>
struct Sm75 : LdmatrixProducts<TuringStep> {
  static_assert(std::is_same_v<Element_, cutlass::half_t>);

  using Element = Element_;
  using Stored = Element;
  static constexpr bool kAsyncLoads = false;
};

}  // namespace fused_mha
