// Brings tiles of a bias through shared memory, where a kernel has room for them.
//
// A stage holds (query, key) in 16 bits. A float32 tile takes two stages, each with half its keys.
#pragma once

#include "core/runs.cuh"
#include "sm90/pipeline.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling, bool kExists = (kTiling.bias_stages > 0)>
struct StagedBias {
  static constexpr bool kOwnsKeys = kTiling.owner() == Owner::kKeys;
  static constexpr int kQueries = kOwnsKeys ? kTiling.columns : kTiling.rows;
  static constexpr int kKeys = kOwnsKeys ? kTiling.rows : kTiling.columns;
  static constexpr int kStages = kTiling.bias_stages;

  using Stage = Tile<Element, kQueries, kKeys>;
  using Scores = Accumulator<kTiling.columns>;
  using Tiles = Stage[kStages];
  using Barriers = StageBarriers<kStages>;

  CUTLASS_DEVICE static int parts(const Scoring& scoring) {
    return scoring.bias.is_float32 ? 2 : 1;
  }

  struct Producer : Loader<Stage, kStages> {
    CUTLASS_DEVICE Producer(Tiles& tiles, Barriers& barriers, const TensorMap& map)
        : Loader<Stage, kStages>(tiles, barriers, map, /*threads_read=*/true) {}

    CUTLASS_DEVICE void load(const Scoring& scoring, const Work& work, Step step, int repeat) {
      if (!scoring.bias_is_staged || !step.is(Step::kBiased)) return;
      const int head = kOwnsKeys ? work.column_head + repeat : work.head;
      const int query = kOwnsKeys ? step.column() : work.first_row;
      const int key = kOwnsKeys ? work.first_row : step.column();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int part = 0; part < parts(scoring); ++part) {
        this->load_box({key * parts(scoring) + part * kKeys, query, head, work.batch, work.outer});
      }
    }
  };

  struct Consumer : Reader<Stage, kStages> {
    using Reader<Stage, kStages>::Reader;

    /// With `kKeeps`, the tile stays until `discard`.
    template <bool kKeeps = false>
    CUTLASS_DEVICE void add(const Scoring& scoring, Scores& scores, int warp) {
      if (parts(scoring) == 1) return add_16_bits<kKeeps>(scoring, scores, warp);
      Reader<Stage, kStages> ahead = *this;
      unroll<2>([&](int part) {
        ahead.wait();
        read_floats(ahead.tile(), warp, part, adder(scoring, scores));
        ahead.advance();
        __syncwarp();
        if (!kKeeps) this->release();
      });
    }

    template <bool kKeeps = false>
    CUTLASS_DEVICE void add_16_bits(const Scoring& scoring, Scores& scores, int warp) {
      this->wait();
      read_16_bits(this->tile(), warp, adder(scoring, scores));
      __syncwarp();
      if (!kKeeps) this->release();
    }

    CUTLASS_DEVICE void discard(const Scoring& scoring) {
      for (int part = 0; scoring.bias_is_staged && part < parts(scoring); ++part) {
        this->wait();
        this->release();
      }
    }
  };

 private:
  CUTLASS_DEVICE static auto adder(const Scoring& scoring, Scores& scores) {
    return [&](int i, float2 pair) {
      scores(2 * i) = fmaf(scores(2 * i), scoring.before_sum, pair.x);
      scores(2 * i + 1) = fmaf(scores(2 * i + 1), scoring.before_sum, pair.y);
    };
  }

  template <class Use>
  CUTLASS_DEVICE static void read_16_bits(Stage& tile, int warp, Use use) {
    using Load = std::conditional_t<kOwnsKeys, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    const Lane lane;
    const int line = lane.index % 8, own = kWarpRows * warp + lane.index / 8 % 2 * 8;
    unroll<kTiling.columns / 16>([&](int k) {
      const int other = 16 * k + lane.index / 16 * 8;
      uint32_t words[4];
      Load::copy(
          tile.template at<cute::uint128_t>(kOwnsKeys ? other : own, line, kOwnsKeys ? own : other),
          words[0], words[1], words[2], words[3]);
      unroll<4>([&](int i) { use(4 * k + i, widen<Element>(words[i])); });
    });
  }

  template <class Use>
  CUTLASS_DEVICE static void read_floats(Stage& tile, int warp, int part, Use use) {
    const Lane lane;
    if constexpr (kOwnsKeys) {
      if (warp / kGroupWarps != part) return;
      unroll<kTiling.columns / 4>([&](int i) {
        const int channel = 2 * (warp % kGroupWarps * kWarpRows + lane.row(i % 2));
        use(i, {tile.template at<float>(i / 2 * 8, lane.column(0), channel),
                tile.template at<float>(i / 2 * 8, lane.column(1), channel)});
      });
    } else {
      unroll<kKeys / 8>([&](int i) {
        const int first = kWarpRows * warp + i % 2 * 8, channel = i / 2 * 16 + 2 * lane.column(0);
        use(part * kKeys / 8 + i, tile.template at<float2>(first, lane.row(0), channel));
      });
    }
  }
};

/// Takes its place in the other kernels.
template <class Element, const Tiling& kTiling>
struct StagedBias<Element, kTiling, false> {
  struct Nothing {
    template <class... Anything>
    CUTLASS_DEVICE Nothing(const Anything&...) {}

    CUTLASS_DEVICE void load(const Scoring&, const Work&, Step, int) {}
    CUTLASS_DEVICE void discard(const Scoring&) {}

    template <bool kKeeps = false, class... Anything>
    CUTLASS_DEVICE void add(const Anything&...) {}

    template <bool kKeeps = false, class... Anything>
    CUTLASS_DEVICE void add_16_bits(const Anything&...) {}

    CUTLASS_DEVICE void init(int) {}
  };

  using Tiles = Nothing;
  using Barriers = Nothing;
  using Producer = Nothing;
  using Consumer = Nothing;
};

}  // namespace fused_mha::sm90
