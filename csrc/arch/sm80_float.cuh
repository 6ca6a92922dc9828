// Ampere and later: float32 on TF32 tensor cores, split into two parts as it is read.
//
// TF32 has float32's range, so this needs no factors and no pass before it. It multiplies at half
// the speed of split float16, and serves the kernels that memory bounds.
#pragma once

#include "arch/sm80.cuh"

namespace fused_mha {

template <>
struct Sm80<float> {
  using Element = float;
  using Stored = float;
  static constexpr bool kAsyncLoads = true, kChains = true;

  /// Tensor cores truncate their sums. So the product starts from zero, with its small terms apart.
  template <int kDepth, int kWidth, class A, class B, class Sums>
  CUTLASS_DEVICE static void multiply(const A& a, B b, cute::array<Sums, 1>& sums, int first = 0) {
    constexpr int kAtOnce = kWidth % 64 == 0 ? 64 : kWidth;
    unroll<kWidth / kAtOnce>([&](int part) {
      Accumulator<kAtOnce> large, small;
      cute::clear(large);
      cute::clear(small);
      unroll<kDepth / 8>([&](int k) {
        const Split x(left(a, 8 * k));
        unroll<kAtOnce / 16>([&](int n) {
          const Split y(right(b, part * kAtOnce + 16 * n, 8 * k));
          unroll<2>([&](int i) {
            step(&small(8 * n + 4 * i), x.low, y.high + 2 * i);
            step(&large(8 * n + 4 * i), x.high, y.high + 2 * i);
          });
          unroll<2>([&](int i) { step(&small(8 * n + 4 * i), x.high, y.low + 2 * i); });
        });
      });
      unroll<kAtOnce / 2>(
          [&](int i) { sums[0]((first + part * kAtOnce) / 2 + i) += large(i) + small(i); });
    });
  }

 private:
  struct Split {
    uint32_t high[4], low[4];

    CUTLASS_DEVICE explicit Split(float4 four) {
      const float values[] = {four.x, four.y, four.z, four.w};
      unroll<4>([&](int i) {
#if __CUDA_ARCH__ >= 900
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(high[i]) : "f"(values[i]));
#else
        constexpr uint32_t kLastBit = 1 << 13;
        high[i] = (__float_as_uint(values[i]) + kLastBit / 2) & -kLastBit;
#endif
        low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
      });
    }
  };

  CUTLASS_DEVICE static void step(float* c, const uint32_t* a, const uint32_t* b) {
    cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0],
                                             b[1], c[0], c[1], c[2], c[3]);
  }

  // A lane holds two of every 8 depths. Where both sides run along the depth they are 4 apart, as
  // ldmatrix gives them. Otherwise they are adjacent, as in an accumulator.

  template <class Side>
  CUTLASS_DEVICE static float4 load_matrices(Side side, int index, int depth) {
    uint4 words;
    cute::SM75_U32x4_LDSM_N::copy(
        side.template at<cute::uint128_t>(index + lane_index() % 8, depth), words.x, words.y,
        words.z, words.w);
    return reinterpret_cast<const float4&>(words);
  }

  template <class Side>
  CUTLASS_DEVICE static float element(Side side, int index, int depth) {
    return side.template at<float>(index + lane_row(0), depth + 2 * quad_lane());
  }

  template <class Side>
  CUTLASS_DEVICE static float4 left(const Side& a, int depth) {
    if constexpr (Side::kByDepth) {
      return load_matrices(a, lane_index() / 8 % 2 * 8, depth + lane_index() / 16 * 4);
    } else {
      return {element(a, 0, depth), element(a, 8, depth), element(a, 0, depth + 1),
              element(a, 8, depth + 1)};
    }
  }

  template <class Registers>
  CUTLASS_DEVICE static float4 left(const cute::array<Registers, 1>& a, int depth) {
    return {a[0](depth / 2), a[0](depth / 2 + 2), a[0](depth / 2 + 1), a[0](depth / 2 + 3)};
  }

  template <class Side>
  CUTLASS_DEVICE static float4 right(Side b, int index, int depth) {
    if constexpr (Side::kByDepth) {
      return load_matrices(b, index + lane_index() / 16 * 8, depth + lane_index() / 8 % 2 * 4);
    } else {
      return {element(b, index, depth), element(b, index, depth + 1), element(b, index + 8, depth),
              element(b, index + 8, depth + 1)};
    }
  }
};

}  // namespace fused_mha
