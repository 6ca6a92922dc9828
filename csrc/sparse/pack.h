// Makes a `TileMap` from the indices of CSR patterns.
#pragma once

#include "fused_mha/attention.h"

namespace fused_mha::sparse {

/// Patterns of `queries x keys`. They lie in `groups`, each with its own offsets from 0 to
/// `entries` and its own columns: all in one, or one in each.
struct Csr {
  Indices offsets, columns;
  int64_t groups, entries;
  int patterns, queries, keys;
};

/// `cells` is `[pattern, query cell, key cell]`. Each that has an entry must hold 1 plus the index
/// of its own bitmap, which is all zeros. Those that turn out empty or full are marked so. Bad
/// indices fail an assertion.
Status pack(const Csr& csr, int32_t* cells, uint32_t* bitmaps, int device, cudaStream_t stream);

}  // namespace fused_mha::sparse
