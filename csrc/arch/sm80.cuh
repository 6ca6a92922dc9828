// Ampere and later: float16 and bfloat16 on m16n8k16 tensor cores, with cp.async.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "arch/sm75.cuh"

namespace fused_mha {

template <class Element>
struct AmpereStep {
  CUTLASS_DEVICE static void fma(float* c, uint4 a, uint32_t b0, uint32_t b1) {
    using Atom = std::conditional_t<std::is_same_v<Element, cutlass::half_t>,
                                    cute::SM80_16x8x16_F32F16F16F32_TN,
                                    cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    Atom::fma(c[0], c[1], c[2], c[3], a.x, a.y, a.z, a.w, b0, b1, c[0], c[1], c[2], c[3]);
  }
};

template <class Element_>
struct Sm80 : LdmatrixProducts<AmpereStep<Element_>> {
  using Element = Element_;
  using Stored = Element;
  static constexpr bool kAsyncLoads = true;
};

}  // namespace fused_mha
