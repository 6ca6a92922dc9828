// Split float32 on Hopper: its tiles, their factors, and their products. See `core/split.cuh`.
#pragma once

#include "core/split.cuh"
#include "sm90/pipeline.cuh"

namespace fused_mha::sm90 {

template <int kRows, int kChannels>
struct Tile<float, kRows, kChannels> {
  using Part = Tile<cutlass::half_t, kRows, kChannels>;
  static constexpr int kParts = 2, kPanel = Part::kPanel, kPanels = Part::kPanels;

  Part high, low;

  CUTLASS_DEVICE Part& part(int index) { return index ? low : high; }
};

/// A tile that only one block reads comes as float32, and is split where it lies. To TMA a float is
/// two 16-bit elements, so each row has the same bytes before and after.
template <int kRows, int kChannels>
struct UnsplitTile {
  using Result = Tile<float, kRows, kChannels>;
  using Part = typename Result::Part;
  static constexpr int kParts = 1, kPanel = Part::kPanel, kPanels = 2 * Part::kPanels;

  union {
    cutlass::half_t panels[kPanels][kRows * kPanel];
    Result result;
  };

  CUTLASS_DEVICE UnsplitTile& part(int) { return *this; }

  /// Splits a warp's rows, times `count` `scales` if there are any. Returns what `unscale` takes.
  CUTLASS_DEVICE PerRow<float> split(int warp, const float* scales, int count) {
    constexpr int kRuns = kChannels / 32;  // Of each part, that a lane makes of a row.
    const Lane lane;
    const int first = 4 * lane.column(0);
    PerRow<float> factors;
    unroll<kLaneRows>([&](int r) {
      const int row = warp * kWarpRows + lane.row(r);
      Channels values[kRuns];
      float size = 0;
      unroll<kRuns>([&](int i) {
        unroll<2>([&](int half) {
          const unsigned channel = 32 * i + first + 4 * half;
          reinterpret_cast<uint4*>(&values[i])[half] = run(row, 2 * channel);
        });
      });
      if (scales) {
        unroll<kRuns * kLaneChannels>([&](int i) {
          const int channel = first + i / 8 * 32;
          if (channel < count) values[i / 8][i % 8] *= __ldg(scales + channel + i % 8);
        });
      }
      unroll<kRuns>([&](int i) { size = fmaxf(size, finite_size(values[i])); });
      const Binade binade(quad_reduce(size, [](float a, float b) { return fmaxf(a, b); }));
      factors[r] = binade.factor() * kPerUnitSquared;
      __syncwarp();
      unroll<kRuns>([&](int i) {
        const SplitRun parts = split_run(values[i], binade.scale());
        run(row, 32 * i + first) = parts.high;
        run(row, kChannels + 32 * i + first) = parts.low;
      });
    });
    cutlass::arch::fence_view_async_shared();
    return factors;
  }

 private:
  CUTLASS_DEVICE uint4& run(unsigned row, unsigned element) {
    const unsigned swizzle = Part::kIsNarrow ? row / 2 % 4 : row % 8;
    return reinterpret_cast<uint4&>(
        panels[element / kPanel][row * kPanel + (element % kPanel ^ 8 * swizzle)]);
  }
};

/// Starts `a . b^T` over channels, for the rows of warpgroup `group`.
template <Start kStart, class A, class B, class Fragment>
CUTLASS_DEVICE void start_scores(A& a, int group, B& b, Fragment& scores) {
  if constexpr (A::kParts == 1) {
    start_product<kStart, A::kDepth>(a.rows_of(group), b.view(), scores);
  } else {
    static_assert(kStart == Start::kFromZero);
    start_products(scores, [&] {
      issue_product<kStart>(a.low.rows_of(group), b.high.view(), scores);
      issue_product<Start::kFromAccumulator>(a.high.rows_of(group), b.low.view(), scores);
      issue_product<Start::kFromAccumulator>(a.high.rows_of(group), b.high.view(), scores);
    });
  }
}

/// Those of the rows of both streamed tiles. They travel with the tile of Q or K.
template <int kColumns>
struct alignas(16) StreamedFactors {
  float main[kColumns], value[kColumns];

  /// Returns the bytes that `barrier` is to expect.
  CUTLASS_DEVICE int load(const SplitFactors& split, RowSource rows, uint64_t* barrier) {
    const auto copy = [&](const RowFactors& from, float* to) {
      cute::SM90_BULK_COPY_G2S::copy(from.of(rows.work.item, rows.head, rows.offset) + rows.row,
                                     barrier, to, sizeof(main));
    };
    copy(split.streamed, main);
    copy(split.streamed_value, value);
    return sizeof(*this);
  }
};

template <>
struct StreamedFactors<0> {
  CUTLASS_DEVICE int load(const SplitFactors&, RowSource, uint64_t*) { return 0; }
};

/// Adds `values . tile` to a total, `kChunk` channels at a time: `take`, `start`, and `finish`.
template <int kDepth, int kChunk>
class SplitProduct {
 public:
  /// Uses up `values`.
  template <class Fragment>
  CUTLASS_DEVICE void take(Fragment& values, const float* factors) {
    factor_ = split_operand<2>(values, factors, high_, low_);
  }

  template <class Right>
  CUTLASS_DEVICE void start(Right& tile, int channel = 0) {
    const auto right = [&](auto& part) {
      return part.template transposed<kChunk>(channel / Right::kPanel);
    };
    fence_operand(high_);
    fence_operand(low_);
    start_products(product_, [&] {
      issue_product<Start::kFromZero>(low_, right(tile.high), product_);
      issue_product<Start::kFromAccumulator>(high_, right(tile.low), product_);
      issue_product<Start::kFromAccumulator>(high_, right(tile.high), product_);
    });
  }

  /// Waits for all products.
  template <class Right, class Total>
  CUTLASS_DEVICE void finish(Right& tile, Total& total) {
    unroll<kColumnsOf<Total> / kChunk>([&](int chunk) {
      if (chunk > 0) start(tile, chunk * kChunk);
      finish_products<0>(product_);
      add_scaled(total, chunk * kChunk, product_, factor_);
    });
  }

 private:
  Operand<cutlass::half_t, kDepth> high_, low_;
  PerRow<float> factor_{};
  Accumulator<kChunk> product_;
};

}  // namespace fused_mha::sm90
