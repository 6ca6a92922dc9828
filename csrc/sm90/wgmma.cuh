// Swizzled shared-memory tiles, and one warpgroup's asynchronous products over them.
#pragma once

#include <cute/tensor.hpp>

#include "core/runs.cuh"
#include "core/store.cuh"
#include "sm90/arguments.h"

namespace fused_mha::sm90 {

/// `kRows x kUsed`, stored as panels of up to 64 channels, as TMA writes and wgmma reads them.
/// The last panel is filled up with zeros, which products leave out.
template <class Element, int kRows, int kUsed>
struct alignas(1024) Tile {
  static constexpr int kDepth = kUsed, kChannels = stored_channels(kUsed);
  static constexpr int kPanel = panel_channels(kChannels), kPanels = kChannels / kPanel, kParts = 1;
  static constexpr bool kIsNarrow = kPanel < kPanelChannels;

  Element panels[kPanels][kRows * kPanel];

  CUTLASS_DEVICE Tile& part(int) { return *this; }

  /// Row `first + line`, where `first` is a multiple of 8 and `line` is below 8.
  template <class Word>
  CUTLASS_DEVICE Word& at(int first, int line, unsigned channel) {
    static_assert(!kIsNarrow);
    return reinterpret_cast<Word&>(
        panels[channel / kPanel][(first + line) * kPanel + (channel % kPanel ^ 8 * line)]);
  }

  /// As (row, channel), for products that sum over channels.
  CUTLASS_DEVICE auto view() {
    using namespace cute;
    using Atom = std::conditional_t<kIsNarrow, GMMA::Layout_K_SW64_Atom<Element>,
                                    GMMA::Layout_K_SW128_Atom<Element>>;
    return make_tensor(make_smem_ptr(panels[0]),
                       tile_to_shape(Atom{}, Shape<Int<kRows>, Int<kChannels>>{}));
  }

  /// The 64 rows of warpgroup `group`.
  CUTLASS_DEVICE auto rows_of(int group) {
    using namespace cute;
    return local_tile(view(), Shape<Int<kGroupRows>, Int<kChannels>>{}, make_coord(group, _0{}));
  }

  /// `kCount` channels from panel `first` on as (channel, row), for products that sum over rows.
  template <int kCount = kChannels>
  CUTLASS_DEVICE auto transposed(int first = 0) {
    using namespace cute;
    using Atom = std::conditional_t<kIsNarrow, GMMA::Layout_MN_SW64_Atom<Element>,
                                    GMMA::Layout_MN_SW128_Atom<Element>>;
    return make_tensor(
        make_smem_ptr(panels[first]),
        tile_to_shape(Atom{}, Shape<Int<kCount>, Int<kRows>>{}, cute::Step<_2, _1>{}));
  }
};

/// The dot product of one row of two tiles, by the quad that holds that row.
template <class Element, int kRows, int kUsed>
CUTLASS_DEVICE float dot_rows(Tile<Element, kRows, kUsed>& a, Tile<Element, kRows, kUsed>& b,
                              unsigned row) {
  constexpr int kChannels = stored_channels(kUsed);
  // Both have one swizzle, so any order of runs will do. This one has no bank conflicts.
  constexpr unsigned kRowRuns = panel_channels(kChannels) * sizeof(Element) / kRunBytes;
  float sum = 0;
  unroll<kChannels / 32>([&](int i) {
    const auto run = [&](auto& tile) {
      const int half = (row + i) % (kRowRuns / 4);
      return reinterpret_cast<const uint4*>(
          tile.panels[i / 2])[row * kRowRuns + 4 * half + quad_lane()];
    };
    sum += add_products<Element>(run(a), run(b), 0);
  });
  return quad_reduce(sum, cutlass::plus<float>{});
}

enum class Start { kFromZero, kFromAccumulator };

using cute::GMMA::Major;

/// By where the left side is. `sm90/odd_widths.cuh` has more.
template <int kWidth, class Element, Major kA, Major kB>
struct Instructions {
  using Shape = cute::Shape<cute::Int<kGroupRows>, cute::Int<kWidth>, cute::_16>;
  using FromShared = decltype(cute::GMMA::ss_op_selector<Element, Element, float, Shape, kA, kB>());
  using FromRegisters =
      decltype(cute::GMMA::rs_op_selector<Element, Element, float, Shape, Major::K, kB>());
};

template <class Side>
constexpr Major major_of() {
  if constexpr (cute::is_rmem<Side>::value) {
    return Major::K;
  } else {
    return typename Side::layout_type{}(cute::_0{}, cute::_1{}) == 1 ? Major::K : Major::MN;
  }
}

/// Indexed by step of 16 in depth.
template <class Side>
CUTLASS_DEVICE auto descriptors(const Side& side) {
  using namespace cute;
  return make_tensor<GMMA::smem_desc<major_of<Side>()>>(
      zipped_divide(side, make_shape(size<0>(side), _16{})));
}

template <class Instruction, class Fragment, size_t... kIndices, class... Sides>
CUTLASS_DEVICE void issue(Fragment& accumulator, std::index_sequence<kIndices...>, bool adds,
                          Sides... sides) {
  using cute::GMMA::ScaleOut;
  Instruction::fma(sides..., accumulator.data()[kIndices]...,
                   adds ? ScaleOut::One : ScaleOut::Zero);
}

/// `accumulator (+)= a . b^T`, both given as (row, depth), within `start_products`. `a` may be an
/// `Operand` that has passed `fence_operand`. It stops at any `kDepth`, and at the accumulator's
/// width.
template <Start kStart, int kDepth = 0, class A, class B, class Fragment>
CUTLASS_DEVICE void issue_product(const A& a, const B& b, Fragment& accumulator) {
  using Choice =
      Instructions<kColumnsOf<Fragment>, typename B::value_type, major_of<A>(), major_of<B>()>;
  constexpr std::make_index_sequence<kColumnsOf<Fragment> / 2> kIndices;
  const auto right = descriptors(b);
  const auto left = [&] {
    if constexpr (cute::is_rmem<A>::value) {
      return reinterpret_cast<const uint32_t*>(a.data());
    } else {
      return descriptors(a);
    }
  }();
  CUTLASS_PRAGMA_UNROLL
  for (int k = 0; k < (kDepth ? kDepth : int(cute::size<1>(b))) / 16; ++k) {
    const bool adds = k > 0 || kStart == Start::kFromAccumulator;
    if constexpr (cute::is_rmem<A>::value) {
      issue<typename Choice::FromRegisters>(accumulator, kIndices, adds, left[4 * k],
                                            left[4 * k + 1], left[4 * k + 2], left[4 * k + 3],
                                            uint64_t{right(k)});
    } else {
      issue<typename Choice::FromShared>(accumulator, kIndices, adds, uint64_t{left(k)},
                                         uint64_t{right(k)});
    }
  }
}

template <class Registers>
CUTLASS_DEVICE void fence_operand(Registers& operand) {
  auto words = cute::recast<uint32_t>(operand);
  cute::warpgroup_fence_operand(words);
}

/// What `issue()` starts counts as one product.
template <class Fragment, class Issue>
CUTLASS_DEVICE void start_products(Fragment& accumulator, Issue issue) {
  cute::warpgroup_fence_operand(accumulator);
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
}

template <Start kStart, int kDepth = 0, class A, class B, class Fragment>
CUTLASS_DEVICE void start_product(A&& a, B&& b, Fragment& accumulator) {
  if constexpr (cute::is_rmem<cute::remove_cvref_t<A>>::value) fence_operand(a);
  start_products(accumulator, [&] { issue_product<kStart, kDepth>(a, b, accumulator); });
}

/// Waits until only the latest `kRunning` products run. `results` are those of the others.
template <int kRunning, class... Fragments>
CUTLASS_DEVICE void finish_products(Fragments&... results) {
  cute::warpgroup_wait<kRunning>();
  (cute::warpgroup_fence_operand(results), ...);
}

/// The same values with zeros after them, up to a width that the stores take.
template <class Fragment>
CUTLASS_DEVICE decltype(auto) storable(Fragment& fragment) {
  constexpr int kColumns = kColumnsOf<Fragment>;
  if constexpr (kColumns % kStoreColumns == 0) {
    return fragment;
  } else {
    Accumulator<cutlass::round_up(kColumns, kStoreColumns)> wide;
    unroll<kColumnsOf<decltype(wide)> / 2>(
        [&](int i) { wide(i) = i < kColumns / 2 ? fragment(i) : 0; });
    return wide;
  }
}

/// Where this lane points `stmatrix` for 16 x 16 block `k` of its warp's rows.
template <class SharedTile>
CUTLASS_DEVICE cute::uint128_t& matrix_row(SharedTile& tile, int warp, int k) {
  auto elements = cute::as_position_independent_swizzle_tensor(tile.view());
  return reinterpret_cast<cute::uint128_t&>(
      elements(kWarpRows * warp + lane_index() % 16, 16 * k + lane_index() / 16 * 8));
}

template <class Registers, class SharedTile>
CUTLASS_DEVICE void store_operand(Registers& operand, SharedTile& tile, int warp) {
  auto words = cute::recast<uint32_t>(operand);
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < cute::size(words); i += 4) {
    cute::SM90_U32x4_STSM_N::copy(words(i), words(i + 1), words(i + 2), words(i + 3),
                                  matrix_row(tile, warp, i / 4));
  }
}

}  // namespace fused_mha::sm90
