// Exact fused attention on NVIDIA GPUs. Nothing here allocates or waits for the GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace fused_mha {

enum class DType { kFloat16, kBFloat16, kFloat32 };

/// Which query and key line up on the causal diagonal.
enum class Causal { kNone, kBottomRight, kTopLeft };

enum class Direction { kForward, kBackward };

struct [[nodiscard]] Status {
  enum class Code { kOk, kInvalidArgument, kUnsupported, kCudaError };

  Code code = Code::kOk;
  std::string message;

  bool ok() const { return code == Code::kOk; }
  explicit operator bool() const { return ok(); }
};

/// Sizes and options.
struct Problem {
  DType dtype = DType::kFloat16;
  int arch = 0;  ///< Compute capability to plan for, as 90; 0 means the device's own.

  int64_t outer = 1;  ///< Two batch dimensions: item `o * batch + b` is at `(o, b)`.
  int64_t batch = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;
  /// With offsets, the rows of all items together; `queries` and `keys` then bound each item's.
  /// Forward also takes 0 for unknown, and then leaves alone what follows the last item.
  int64_t packed_queries = 0;
  int64_t packed_keys = 0;

  float scale = 1.0f;
  float softcap = 0;  ///< 0 turns it off.
  double dropout_p = 0;
  Causal causal = Causal::kNone;
  int64_t window_left = -1;  ///< -1 leaves a side open.
  int64_t window_right = -1;
  int64_t query_position = 0;  ///< Where row 0 stands, when these rows are a shard of a sequence.
  int64_t key_position = 0;

  bool deterministic = false;  ///< Makes backward bitwise repeatable; forward always is.
  /// Backward's `out` and `lse` are those of further keys too, as in ring attention. It then makes
  /// no gradient of sinks, slopes or a bias of rows.
  bool is_key_shard = false;
  /// Forward then needs no workspace. It may balance and skip work less well, takes no `mask`, and
  /// uses no tensor cores for float32, or for bfloat16 before SM 80.
  bool forward_without_workspace = false;
  /// No backward will read `lse`. A float32 forward of few queries or keys can then take faster
  /// kernels, which round their scores otherwise than backward's do.
  bool is_inference = false;
};

/// Strides of an `[outer, batch, row, head, channel]` tensor, in elements.
struct Strides {
  int64_t outer = 0;
  int64_t batch = 0;
  int64_t row = 0;
  int64_t head = 0;
  int64_t channel = 1;
};

template <class Pointer>
struct View {
  Pointer data = nullptr;
  Strides strides;
};

/// Needs adjacent channels, and an address and other strides that are multiples of 16 bytes.
using Input = View<const void*>;
/// Takes any strides and alignment.
using Output = View<void*>;

/// Strides of an `[outer, batch, head, query, key]` tensor, in elements. 0 broadcasts.
struct ScoreStrides {
  int64_t outer = 0;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;
};

/// Is fastest with adjacent keys, and an address and other strides that are multiples of 16 bytes.
struct Bias {
  const void* data = nullptr;
  ScoreStrides strides;
  bool is_float32 = false;  ///< Or else of the problem's dtype.
};

/// Has the bias's type, and is summed along its strides of 0. The bias must broadcast there too,
/// and that must not be along keys: `grad_row_bias` is for that.
struct BiasGradient {
  void* data = nullptr;
  ScoreStrides strides;
};

/// Integers of 1, 2, 4 or 8 bytes. Zero hides.
struct Mask {
  const void* data = nullptr;
  ScoreStrides strides;
  int element_bytes = 1;
};

/// A mask that was analysed before, as cells of 64 queries x 64 keys.
///
/// A cell is `kEmpty`, `kFull`, or 1 plus the index of its bitmap. A bitmap is 128 words with
/// queries as rows, and then 128 with keys as rows. Row `16a + 8b + c` and column `8d + 2e + f` are
/// bit `16b + 2d + f` of word `32a + 4c + e`, which is how a warp holds them.
struct TileMap {
  static constexpr int kCellSize = 64;
  static constexpr int32_t kEmpty = 0, kFull = -1;

  /// A hint for speed.
  enum class Spread : uint8_t {
    kAny,
    kScattered,  ///< Most cells in use have empty neighbours.
    kPartial,    ///< Nearly all cells have a bitmap.
  };

  const int32_t* cells = nullptr;
  ScoreStrides strides;
  const uint32_t* bitmaps = nullptr;
  int64_t bitmap_count = 0;  ///< Required beside a `Mask`. No two cells may then share a bitmap.
  Spread spread = Spread::kAny;
};

/// A very sparse mask, as lists of the visible scores. None may be listed twice.
///
/// Each pattern has `queries + 1` offsets into `keys`, as CSR has. Then follow `keys + 1` offsets
/// into `queries`, of its transpose, which only backward reads.
struct EntryLists {
  const int64_t* offsets = nullptr;
  ScoreStrides strides;  ///< Of the offsets of a pattern, by `outer`, `batch` and `head`.
  const int32_t *keys = nullptr, *queries = nullptr;
  int64_t entries = 0;  ///< Of all patterns.
};

/// Adjacent integers on the device.
struct Indices {
  const void* data = nullptr;
  bool is_int64 = false;
};

/// K and V as a pool of pages: their `batch` strides lead from page to page. Key `j` of an item is
/// row `j % size` of page `table[item * item_stride + j / size]`.
struct Pages {
  Indices table;
  int64_t item_stride = 0;
  int64_t size = 0, count = 0;
};

/// Adjacent values for each item, one per head or per row.
template <class T>
struct PerItem {
  const T* data = nullptr;
  int64_t item_stride = 0;
};

/// Pairs of random words on the device. Each serves so many items in turn, or all if that is 0.
struct Seeds {
  const uint32_t* data = nullptr;
  int64_t items_each = 0;
};

/// Everything is optional but `q`, `k`, `v` and `out`, and what backward is said to require.
struct Params {
  Problem problem;

  Input q, k, v;
  Output out;  ///< Backward reads it, under the rule for an `Input`.
  /// `[item, head, query]`, or `[head, packed query]`, contiguous. Backward requires it.
  float* lse = nullptr;
  /// Likewise: what rounding took from `lse`. Backward requires it with a bias or slopes.
  float* lse_residual = nullptr;

  /// One per item. The two batch dimensions of the inputs must then have the strides of one.
  Indices q_lengths, kv_lengths;
  /// Both or neither: each item's first row, from 0, and then the end of the last. They need
  /// `outer == 1`, and take the place of batch strides.
  Indices q_offsets, kv_offsets;

  /// Forward only. They need `outer == 1` and `kv_lengths`, and take the place of `kv_offsets`.
  Pages pages;

  Mask mask;
  TileMap tile_map;
  EntryLists entry_lists;  ///< In place of `tile_map`.
  PerItem<int64_t> q_segment_ids, kv_segment_ids;
  Bias bias;
  PerItem<float> alibi_slopes, sinks;
  Seeds seeds;  ///< Dropout requires them.

  Input grad_out;  ///< Backward requires these four.
  Output grad_q, grad_k, grad_v;
  const float* grad_lse = nullptr;  ///< Laid out as `lse`.
  BiasGradient grad_bias;
  /// In its place with `entry_lists`: float32 for each item, head and entry, the last by `key`.
  BiasGradient grad_entry_bias;
  float* grad_row_bias = nullptr;  ///< Of a bias that is the same for all keys, laid out as `lse`.
  float* grad_sinks = nullptr;     ///< These two are `[item, head]`, contiguous.
  float* grad_alibi_slopes = nullptr;

  void* workspace = nullptr;  ///< Aligned to 16 bytes; its contents do not matter.
  size_t workspace_size = 0;
  int device = -1;  ///< -1 means the current device.
  cudaStream_t stream = nullptr;
};

/// Whether this build has kernels for a compute capability, such as 86, and a dtype.
Status is_supported(int sm, DType dtype);

/// Of the addresses, it depends only on which are null and on the bias's alignment. It is 0 if the
/// call would fail, and that then says why.
size_t workspace_bytes(const Params& params, Direction direction);

/// Enough for either direction.
size_t workspace_bytes(const Params& params);

/// These queue their work on `params.stream`. With bad parameters they launch nothing.
Status forward(const Params& params);
Status backward(const Params& params);

}  // namespace fused_mha
