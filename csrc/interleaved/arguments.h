// How the GEMM kernels are shaped, and what the host passes to them.
#pragma once

#include <cutlass/fast_math.h>

#include "host/families.h"

namespace fused_mha::interleaved {

/// Whether the `Sq x Sk` matrix is a kernel's result or its left operand.
enum class Kind { kMakesMatrix, kReadsMatrix };

struct Tiling {
  int rows, columns, depth;
  int warps;
  int stages;
  int blocks;  ///< That a multiprocessor's registers must hold.
};

/// Small tiles are for short sequences, and for problems that would leave multiprocessors idle.
constexpr Tiling tiling_of(int family, Kind kind, bool is_small) {
  if (family == 50) return is_small ? Tiling{64, 64, 32, 4, 1, 3} : Tiling{128, 64, 32, 4, 1, 2};
  if (family < 80) return is_small ? Tiling{64, 64, 64, 4, 1, 4} : Tiling{128, 64, 64, 8, 1, 2};
  if (kind == Kind::kMakesMatrix) {
    return is_small ? Tiling{64, 64, 64, 4, 2, 5} : Tiling{64, 128, 64, 4, 3, 3};
  }
  return is_small ? Tiling{64, 64, 64, 4, 2, 7} : Tiling{128, 64, 64, 4, 3, 3};
}

/// One matrix for each item and head, whose columns are adjacent. Strides are in elements.
struct Matrices {
  void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0;
  const void* end = nullptr;  ///< Of the last matrix's last row.
  bool is_aligned = false;    ///< Every row is a whole number of aligned runs.
};

/// `c (+)= scale * a . b`, where `c` is `rows x columns`.
struct Product {
  Matrices a, b, c;
  int rows = 0, columns = 0, depth = 0;
  float scale = 1;
  bool accumulates = false;
  /// Slots of `c`'s width that lie before it and after it in each row, and become zero.
  int blanks_before = 0, blanks_after = 0;

  int blocks = 0;  ///< Per item and head; 0 leaves the product out.
  /// The tiles that a block makes, from top to bottom. So the blocks that share rows write them at
  /// the same time, and memory gets whole lines. Only `kMakesMatrix` takes several.
  int span = 1;
  cutlass::FastDivmod column_tiles;
};

/// Where a block's tiles lie in shared memory. Stages that it never uses leave room for other
/// blocks.
struct Memory {
  int b_offset, result_offset;
};

/// `kMakesMatrix` has only `direct`, whose `b` is stored transposed. In `kReadsMatrix`, it is the
/// `a` of `transposed` that is.
struct Arguments {
  Product direct, transposed;
  cutlass::FastDivmod blocks, heads;
  Memory memory;
};

/// A kernel's compiled form. It has no function if this build left it out.
struct Code {
  const void* function = nullptr;
  int a_bytes = 0, b_bytes = 0, result_bytes = 0;  ///< Of one tile in shared memory.
};

Code find_code(int family, DType dtype, Kind kind, bool is_small);

}  // namespace fused_mha::interleaved
