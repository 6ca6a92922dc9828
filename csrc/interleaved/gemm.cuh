// A strided-batched GEMM on any architecture of `arch/`.
//
// A block makes one tile, or several below each other. Every thread both loads and computes, and a
// block-wide barrier comes before each step. With cp.async, later steps are on their way to a ring
// of stages meanwhile. The products are bound by memory, so other blocks cover a block's start and
// end.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "interleaved/window.cuh"

namespace fused_mha::interleaved {

/// An operand is stored either as (index, depth) or as (depth, index).
template <class Arch, int kCount, int kDepth, int kThreads, bool kByDepth>
struct Side {
  using Part = Window<Arch, kByDepth ? kCount : kDepth, kByDepth ? kDepth : kCount, kThreads>;
  using Tile = typename Part::Tile;

  const Matrices& all;
  typename Arch::Element* matrix;
  int count, depth;

  CUTLASS_DEVICE Part at(int index, int step) const {
    return kByDepth ? Part(all, matrix, count, depth, index, step * kDepth)
                    : Part(all, matrix, depth, count, step * kDepth, index);
  }

  CUTLASS_DEVICE static auto from(const Tile& tile, int index) {
    if constexpr (kByDepth) {
      return tile.from(index);
    } else {
      return tile.transposed_from(index);
    }
  }
};

template <class Arch, const Tiling& kTiling, bool kAByDepth, bool kBByDepth>
struct Gemm {
  using Element = typename Arch::Element;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kDepth = kTiling.depth;
  static constexpr int kThreads = 32 * kTiling.warps, kStages = kTiling.stages;
  static_assert(Arch::kAsyncLoads == (kStages > 1));

  using A = Side<Arch, kRows, kDepth, kThreads, kAByDepth>;
  using B = Side<Arch, kColumns, kDepth, kThreads, kBByDepth>;
  using C = Window<Arch, kRows, kColumns, kThreads>;
  using Part = WarpPart<kRows, kColumns, kTiling.warps>;

  using Result = typename C::ResultTile;

  static constexpr bool kMakesMatrix = kBByDepth;

  CUTLASS_DEVICE static void run(const Product& product, Memory memory, int item, int head,
                                 int block, char* shared) {
    const auto own = [&](const Matrices& all) {
      return static_cast<Element*>(all.data) + item * all.batch_stride + head * all.head_stride;
    };
    const A a{product.a, own(product.a), product.rows, product.depth};
    const B b{product.b, own(product.b), product.columns, product.depth};
    auto* const a_tiles = reinterpret_cast<typename A::Tile*>(shared);
    auto* const b_tiles = reinterpret_cast<typename B::Tile*>(shared + memory.b_offset);
    auto& result = *reinterpret_cast<Result*>(shared + memory.result_offset);
    const Part part(cutlass::canonical_warp_idx_sync());

    int column;
    const int span = kMakesMatrix ? product.span * kRows : kRows;
    const int first = product.column_tiles.divmod(column, block) * span;
    const int end = min(first + span, product.rows);
    column *= kColumns;

    // Each tile of rows starts its sum further back. So the blocks of the direct and the transposed
    // product read each part of the matrix at the same time, and it leaves memory only once.
    const int steps = max(cutlass::ceil_div(product.depth, kDepth), 1);
    const int lag = kMakesMatrix ? 0 : first / kDepth % steps;
    // With a single step, `b` stays where it is from tile to tile.
    const bool keeps_b = kMakesMatrix && steps == 1;

    Cursor loading{first}, working{first};
    const auto load = [&] {
      if (loading.row < end) {
        const int step = loading.step - lag + (loading.step < lag ? steps : 0);
        a.at(loading.row, step).load(a_tiles[loading.stage]);
        if (!keeps_b || loading.row == first) b.at(column, step).load(b_tiles[loading.stage]);
        loading.advance(steps);
      }
      if constexpr (Arch::kAsyncLoads) cute::cp_async_fence();
    };

    unroll<kStages - 1>([&](int) { load(); });
    do {
      const int row = working.row;
      const bool is_idle =
          row + part.row >= product.rows || column + part.column >= product.columns;
      typename Part::Sums sums;
      set_zero(sums);
      do {
        auto& a_tile = a_tiles[working.stage];
        auto& b_tile = b_tiles[keeps_b ? 0 : working.stage];
        if constexpr (Arch::kAsyncLoads) {
          asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
          // Offsets are the same in every step.
          a.at(0, 0).align(a_tile);
          if (!keeps_b || row == first) b.at(0, 0).align(b_tile);
        }
        __syncthreads();
        load();
        if constexpr (!Arch::kAsyncLoads) __syncthreads();
        if (!is_idle) {
          Arch::template multiply<kDepth, Part::kColumns>(A::from(a_tile, part.row),
                                                          B::from(b_tile, part.column), sums);
        }
        working.advance(steps);
      } while (working.step != 0);

      if (memory.result_offset == 0) __syncthreads();
      if (!is_idle) {
        unroll<Part::kBlocks>([&](int block) {
          map_elements(sums[block], [&](float sum, int, int) { return sum * product.scale; });
        });
        round_and_share(sums, result, part);
      }
      __syncthreads();
      store(product, own(product.c), row, column, result);
    } while (kMakesMatrix && working.row < end);
  }

 private:
  /// A place in the block's work.
  struct Cursor {
    int row, step = 0, stage = 0;

    CUTLASS_DEVICE void advance(int steps) {
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (++step < steps) return;
      step = 0;
      row += kRows;
    }
  };

  CUTLASS_DEVICE static void store(const Product& product, Element* matrix, int row, int column,
                                   Result& result) {
    const auto slot = [&](int index) {
      return C(product.c, matrix + int64_t{index} * product.columns, product.rows, product.columns,
               row, column);
    };
    if (product.accumulates) return slot(0).template store<false, true>(result);
    slot(0).template store<false, false>(result);
    if constexpr (!kAByDepth) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int index = -product.blanks_before; index <= product.blanks_after; ++index) {
        if (index != 0) slot(index).template store<true, false>(result);
      }
    }
  }
};

template <class Arch, int kFamily, Kind kKind, bool kIsSmall>
struct Gemms {
  static constexpr Tiling kTiling = tiling_of(kFamily, kKind, kIsSmall);
  static constexpr bool kMakesMatrix = kKind == Kind::kMakesMatrix;

  using Direct = Gemm<Arch, kTiling, true, kMakesMatrix>;
  using Transposed = Gemm<Arch, kTiling, false, false>;

  using Other = std::conditional_t<kMakesMatrix, Direct, Transposed>;
  static constexpr int kABytes =
      std::max(sizeof(typename Direct::A::Tile), sizeof(typename Other::A::Tile));
  static constexpr int kBBytes = sizeof(typename Direct::B::Tile);
};

/// Before SM 90, shared memory holds fewer blocks with stages, so each may have more registers.
#if __CUDA_ARCH__ < 900
constexpr bool kHoldsFewerBlocks = true;
#else
constexpr bool kHoldsFewerBlocks = false;
#endif

constexpr int resident_blocks(Tiling tiling) {
  return kHoldsFewerBlocks && tiling.stages > 1 ? tiling.blocks * 2 / 3 : tiling.blocks;
}

/// The blocks of one item and head are neighbours, so that they share operands in L2.
template <class Both>
__global__ void __launch_bounds__(Both::Direct::kThreads, resident_blocks(Both::kTiling))
    gemm_kernel(const Arguments arguments) {
  extern __shared__ __align__(128) char shared[];
  int block, head;
  const int item = arguments.heads.divmod(head, arguments.blocks.divmod(block, blockIdx.x));
  if (Both::kMakesMatrix || block < arguments.direct.blocks) {
    Both::Direct::run(arguments.direct, arguments.memory, item, head, block, shared);
  } else if constexpr (!Both::kMakesMatrix) {
    Both::Transposed::run(arguments.transposed, arguments.memory, item, head,
                          block - arguments.direct.blocks, shared);
  }
}

}  // namespace fused_mha::interleaved
