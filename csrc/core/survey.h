// One pass at memory speed over whatever may hide keys, in cells of 64 queries x 64 keys.
#pragma once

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
  uint32_t* bitmaps = nullptr;
  Cells bias;  ///< `TileMap::kEmpty` where it hides all, `kFull` where it is all 0, and else 1.
  Ranges q_segments, kv_segments;

  TileMap tile_map(const Params& params) const {
    return mask.data ? TileMap{mask.data, mask.strides(), bitmaps} : params.tile_map;
  }
};

cudaError_t make_survey(const Params& params, const Survey& survey);

}  // namespace fused_mha
