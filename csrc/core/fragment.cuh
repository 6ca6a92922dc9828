// A warp's 16 x N float32 accumulator, in the register layout that wgmma and mma.sync share.
//
// Lane `l` holds rows `l / 4` and `l / 4 + 8`, and of every 8 columns the pair at `2 * (l % 4)`.
// The four lanes that share a row are a quad.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/algorithm/clear.hpp>
#include <cute/arch/util.hpp>
#include <cute/tensor_impl.hpp>

namespace fused_mha {

inline constexpr unsigned kWholeWarp = 0xffffffff;
inline constexpr int kWarpRows = 16;
inline constexpr int kLaneRows = 2;

/// How far apart the threads of a quad are. A source file may set this for its kernel.
#if FUSED_MHA_SPREAD_QUADS
constexpr int kQuadStride = 2;
#else
constexpr int kQuadStride = 1;
#endif

CUTLASS_DEVICE int quad_lane() { return threadIdx.x / kQuadStride % 4; }

/// A thread's lane in this layout, which is its lane in the warp unless quads are spread.
CUTLASS_DEVICE int lane_index() {
  if constexpr (kQuadStride == 1) return threadIdx.x % 32;
  return quad_lane() + threadIdx.x % 2 * 4 + threadIdx.x % 32 / 8 * 8;
}

template <class T>
CUTLASS_DEVICE T quad_exchange(T value, int distance) {
  return __shfl_xor_sync(kWholeWarp, value, distance * kQuadStride);
}

/// Calls `body(0)` to `body(kCount - 1)`, with indices that the compiler knows.
template <int kCount, class Body>
CUTLASS_DEVICE void unroll(Body body) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < kCount; ++i) body(i);
}

/// Where this lane's row `r` is among the warp's 16.
CUTLASS_DEVICE int lane_row(int r) { return lane_index() / 4 + 8 * r; }

/// The same facts, for a branch inside a main loop. What follows from them is worked out there, and
/// is not hoisted into registers that the loop lacks.
struct Lane {
  unsigned index;

  CUTLASS_DEVICE Lane() {
    if constexpr (kQuadStride == 1) {
      asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
    } else {
      index = lane_index();
      asm volatile("" : "+r"(index));
    }
  }

  CUTLASS_DEVICE int row(int r) const { return index / 4 + 8 * r; }
  CUTLASS_DEVICE int column(int c) const { return index % 4 * 2 + (c / 2 * 8 + c % 2); }
};

/// One value for each of a lane's rows.
template <class T>
using PerRow = cute::array<T, kLaneRows>;

template <int kColumns>
using Accumulator = decltype(cute::make_tensor<float>(
    cute::Shape<cute::Shape<cute::_2, cute::_2, cute::Int<kColumns / 8>>, cute::_1, cute::_1>{}));

/// A 16 x kDepth left operand of a product, in registers.
template <class Element, int kDepth>
using Operand = decltype(cute::make_tensor<Element>(
    cute::Shape<cute::Shape<cute::_2, cute::_2, cute::_2>, cute::_1, cute::Int<kDepth / 16>>{}));

template <class Fragment>
inline constexpr int kColumnsOf = 2 * decltype(cute::size(std::declval<Fragment>()))::value;

/// An accumulator indexed by (this lane's row, this lane's column).
template <class Fragment>
CUTLASS_DEVICE auto by_row(Fragment& fragment) {
  using namespace cute;
  using Columns = Shape<_2, Int<kColumnsOf<Fragment> / 8>>;
  return make_tensor(fragment.data(), Layout<Shape<_2, Columns>, Stride<_2, Stride<_1, _4>>>{});
}

template <class Op>
CUTLASS_DEVICE float quad_reduce(float value, Op op) {
  value = op(value, quad_exchange(value, 1));
  return op(value, quad_exchange(value, 2));
}

/// Reduces this lane's share of row `r`, in two chains so that each hides the other's latency.
template <class Fragment, class Op>
CUTLASS_DEVICE float lane_reduce(Fragment& fragment, int r, Op op) {
  auto values = by_row(fragment);
  float even = values(r, 0), odd = values(r, 1);
  CUTLASS_PRAGMA_UNROLL
  for (int c = 2; c < cute::size<1>(values); c += 2) {
    even = op(even, values(r, c));
    odd = op(odd, values(r, c + 1));
  }
  return op(even, odd);
}

/// Replaces each `value` by `op(value, r, c)`, with indices as in `by_row`.
template <class Fragment, class Op>
CUTLASS_DEVICE void map_elements(Fragment& fragment, Op op) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < cute::size(fragment); ++i) {
    fragment(i) = op(fragment(i), i / 2 % 2, i / 4 * 2 + i % 2);
  }
}

/// From one float per column, the one of this lane's column `c`.
CUTLASS_DEVICE float column_value(const float* values, int c) {
  const float2 pair = reinterpret_cast<const float2*>(values)[c / 2 * 4 + quad_lane()];
  return c % 2 ? pair.y : pair.x;
}

template <class Element>
CUTLASS_DEVICE uint32_t pack(float low, float high) {
  const auto pair = cutlass::NumericArrayConverter<Element, float, 2>{}({low, high});
  return reinterpret_cast<const uint32_t&>(pair);
}

/// Rounds an accumulator into the left operand of the next product; no value changes lanes.
template <class Fragment, class Rounded>
CUTLASS_DEVICE void to_operand(const Fragment& fragment, Rounded& operand) {
  using Element = typename Rounded::value_type;
  if constexpr (std::is_same_v<Element, float>) {
    unroll<kColumnsOf<Fragment> / 2>([&](int i) { operand(i) = fragment(i); });
  } else {
    auto words = cute::recast<uint32_t>(operand);
    unroll<kColumnsOf<Fragment> / 4>(
        [&](int i) { words(i) = pack<Element>(fragment(2 * i), fragment(2 * i + 1)); });
  }
}

/// Bit `c` of word `r` belongs to this lane's element `(r, c)`. One instruction turns several bits
/// into predicates, so an element costs one select.
using LaneBits = PerRow<uint32_t>;

template <class Fragment, class Other>
CUTLASS_DEVICE void replace_unless(Fragment& fragment, LaneBits bits, Other other) {
  auto values = by_row(fragment);
  unroll<kLaneRows>([&](int r) {
    unroll<kColumnsOf<Fragment> / 4>([&](int c) {
      if (!(bits[r] & 1u << c)) values(r, c) = other(r, c);
    });
  });
}

template <class Rounded>
CUTLASS_DEVICE void zero_unless(Rounded& operand, LaneBits bits) {
  if constexpr (std::is_same_v<typename Rounded::value_type, float>) {
    replace_unless(operand, bits, [](int, int) { return 0.0f; });
  } else {
    auto words = cute::recast<uint32_t>(operand);
    unroll<kColumnsOf<Rounded> / 4>([&](int i) {
      // With the pair's bits at the top of a byte each, prmt can spread them over its halves.
      const int c = i / 2 * 2;
      uint32_t mask;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(mask)
          : "r"(bits[i % 2] << (7 - c % 8)), "r"(bits[i % 2] << (6 - c % 8)),
            "r"(0xcc88 + c / 8 * 0x1111));
      words(i) &= mask;
    });
  }
}

}  // namespace fused_mha
