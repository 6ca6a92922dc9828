// Products of tiles that may come in parts, and the left sides that kernels make for them.
#pragma once

#include "arch/matrix.cuh"
#include "core/split.cuh"

namespace fused_mha::portable {

/// One tile for an input as it is, or the parts of a split one.
template <class T, int kRows, int kColumns, int kParts>
struct Parts {
  using Tile = PaddedTile<T, kRows, kColumns>;

  Tile parts[kParts];

  CUTLASS_DEVICE auto from(int row, int column = 0) const {
    return each([&](const Tile& tile) { return tile.from(row, column); });
  }

  CUTLASS_DEVICE auto transposed_from(int column, int row = 0) const {
    return each([&](const Tile& tile) { return tile.transposed_from(column, row); });
  }

 private:
  template <class View>
  CUTLASS_DEVICE auto each(View view) const {
    cute::array<decltype(view(parts[0])), kParts> views;
    unroll<kParts>([&](int part) { views[part] = view(parts[part]); });
    return views;
  }
};

/// `Arch::multiply` for arrays of parts.
template <class Arch, int kDepth, int kWidth, class A, class B, size_t kParts, class Sums>
CUTLASS_DEVICE void multiply(const cute::array<A, kParts>& a, const cute::array<B, kParts>& b,
                             Sums& sums, int first = 0) {
  if constexpr (kParts == 2) {
    Arch::template multiply<kDepth, kWidth>(a[1], b[0], sums, first);
    Arch::template multiply<kDepth, kWidth>(a[0], b[1], sums, first);
  }
  Arch::template multiply<kDepth, kWidth>(a[0], b[0], sums, first);
}

/// Adds a split product from zero, times `factors(block)`, to `totals` from column `first` on.
template <class Arch, int kDepth, int kWidth, class A, class B, class Total, size_t kBlocks,
          class Factors>
CUTLASS_DEVICE void add_split_product(const A& a, const B& b, cute::array<Total, kBlocks>& totals,
                                      int first, Factors factors) {
  WarpSums<kBlocks * kWarpRows, kWidth> product;
  set_zero(product);
  multiply<Arch, kDepth, kWidth>(a, b, product);
  unroll<kBlocks>(
      [&](int block) { add_scaled(totals[block], first, product[block], factors(block)); });
}

/// Adds one chunk's share of a product over `kChannels` channels.
template <class Arch, int kChunk, int kChannels, class A, class B, size_t kParts, class Scores,
          size_t kBlocks>
CUTLASS_DEVICE void add_chunk(const cute::array<A, kParts>& a, const B& b,
                              cute::array<Scores, kBlocks>& scores) {
  if constexpr (kParts == 2 && kChannels > kChunk) {
    add_split_product<Arch, kChunk, kColumnsOf<Scores>>(a, b, scores, 0,
                                                        [](int) { return PerRow<float>{1, 1}; });
  } else {
    multiply<Arch, kChunk, kColumnsOf<Scores>>(a, b, scores);
  }
}

/// A `kRows x kColumns` left side that passes through shared memory. Warps write it in strips of
/// `kStrip` columns, and if it is split, each strip's rows have their own factors.
template <class Arch, int kRows, int kColumns, int kStrip, int kParts, bool kIsSplit>
struct SharedOperand {
  using Stored = typename Arch::Stored;
  static constexpr int kStrips = kColumns / kStrip;

  Parts<Stored, kRows, kColumns, kParts> tile;
  float factors[kIsSplit ? kStrips : 1][kIsSplit ? kRows : 1];

  /// Writes 16 rows of a strip, after `drop(operand)`. Only a split one reads `columns`.
  template <class Fragment, class Drop>
  CUTLASS_DEVICE void write(const Fragment& values, const float* columns, int row, int column,
                            Drop drop) {
    Operand<std::conditional_t<kIsSplit, float, Stored>, kStrip> operand;
    to_operand(values, operand);
    drop(operand);
    if constexpr (kIsSplit) {
      Operand<Stored, kStrip> parts[kParts];
      const PerRow<float> factor =
          split_operand<kParts>(operand, columns, parts[0], parts[kParts - 1]);
      unroll<kParts>([&](int part) { share(parts[part], tile.parts[part], row, column); });
      if (quad_lane() == 0)
        unroll<kLaneRows>([&](int r) { factors[column / kStrip][row + lane_row(r)] = factor[r]; });
    } else {
      share(operand, tile.parts[0], row, column);
    }
  }

  /// Adds its product with `right` to a warp's `part` of the result.
  template <class Right, class Part>
  CUTLASS_DEVICE void multiply_into(typename Part::Sums& sums, const Right& right,
                                    Part part) const {
    if constexpr (kIsSplit) {
      unroll<kStrips>([&](int strip) {
        add_split_product<Arch, kStrip, Part::kColumns>(
            tile.from(part.row, strip * kStrip), right.transposed_from(part.column, strip * kStrip),
            sums, 0, [&](int block) {
              const float* const own = factors[strip] + part.row + block * kWarpRows;
              return PerRow<float>{own[lane_row(0)], own[lane_row(1)]};
            });
      });
    } else {
      multiply<Arch, kColumns, Part::kColumns>(tile.from(part.row),
                                               right.transposed_from(part.column), sums);
    }
  }
};

}  // namespace fused_mha::portable
