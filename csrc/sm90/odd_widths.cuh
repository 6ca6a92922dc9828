// The wgmma instructions whose width is no multiple of 32. CuTe's own switch for them would triple
// a kernel's time to compile, and even this header is included only where it is needed.
#pragma once

#include "sm90/wgmma.cuh"

// It needs the declarations from above.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace fused_mha::sm90 {

#define FUSED_MHA_WIDTH(N)                                                                        \
  template <class Element, Major kA, Major kB>                                                    \
  struct Instructions<N, Element, kA, kB> {                                                       \
    static constexpr bool kIsHalf = std::is_same_v<Element, cutlass::half_t>;                     \
    using FromShared =                                                                            \
        std::conditional_t<kIsHalf, cute::SM90::GMMA::MMA_64x##N##x16_F32F16F16_SS<kA, kB>,       \
                           cute::SM90::GMMA::MMA_64x##N##x16_F32BF16BF16_SS<kA, kB>>;             \
    using FromRegisters =                                                                         \
        std::conditional_t<kIsHalf, cute::SM90::GMMA::MMA_64x##N##x16_F32F16F16_RS<Major::K, kB>, \
                           cute::SM90::GMMA::MMA_64x##N##x16_F32BF16BF16_RS<Major::K, kB>>;       \
  };

FUSED_MHA_WIDTH(48)
FUSED_MHA_WIDTH(80)
#undef FUSED_MHA_WIDTH

}  // namespace fused_mha::sm90
