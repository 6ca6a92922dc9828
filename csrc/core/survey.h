// One pass at memory speed over whatever may hide keys, in cells of 64 queries x 64 keys.
#pragma once

#include <cuda/std/array>

#include "core/bias_scheduler.h"
#include "core/masks.h"

namespace fused_mha {

/// One int for each cell, without copies along the dimensions that broadcast.
struct Cells {
  int* data = nullptr;
  int sizes[kDimensions] = {};

  CUTLASS_HOST_DEVICE int64_t count() const {
    return int64_t{sizes[kOuter]} * sizes[kBatch] * sizes[kHead] * sizes[kQuery] * sizes[kKey];
  }

  CUTLASS_HOST_DEVICE cuda::std::array<int, kDimensions> coordinates(int index) const {
    cuda::std::array<int, kDimensions> at;
    for (int d = kDimensions - 1; d >= 0; index /= sizes[d--]) at[d] = index % sizes[d];
    return at;
  }

  ScoreStrides strides() const {
    int64_t strides[kDimensions], step = 1;
    for (int d = kDimensions - 1; d >= 0; step *= sizes[d--]) strides[d] = sizes[d] > 1 ? step : 0;
    return {strides[kOuter], strides[kBatch], strides[kHead], strides[kQuery], strides[kKey]};
  }
};

/// The least and the greatest of every 64 segment ids.
struct Ranges {
  longlong2* data = nullptr;
  int items = 0, each = 0;

  CUTLASS_HOST_DEVICE longlong2& at(int item, int cell) const {
    return data[(items > 1 ? int64_t{item} * each : 0) + cell];
  }
};

/// Each part exists only if its input is surveyed.
struct Survey {
  Cells mask;  ///< With `bitmaps`, a `TileMap`.
  /// Of the mask and a given map together. After the mask's own `bitmaps` comes a copy of the map's
  /// for each place that shares it.
  Cells both;
  uint32_t* bitmaps = nullptr;
  Cells bias;  ///< `TileMap::kEmpty` where it hides all, `kFull` where it is all 0, and else 1.
  Ranges q_segments, kv_segments;

  TileMap tile_map(const Params& params) const {
    const Cells& cells = both.data ? both : mask;
    return cells.data ? TileMap{cells.data, cells.strides(), bitmaps} : params.tile_map;
  }
};

cudaError_t make_survey(const Params& params, const Survey& survey);

}  // namespace fused_mha
