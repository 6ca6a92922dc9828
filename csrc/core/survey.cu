#include <cub/warp/warp_reduce.cuh>

#include "core/cells.cuh"
#include "core/launch.h"
#include "core/runs.cuh"
#include "core/survey.h"

namespace fused_mha {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kStripThreads = 1024;

/// A tensor over the scores, of which a warp reads one cell at a time.
struct Source {
  const void* data;
  ScoreStrides strides;
  int queries, keys;
  Cells cells;

  template <class T>
  struct Cell {
    const T* corner;
    int rows;  ///< That may differ.
    int keys;
  };

  template <class T>
  CUTLASS_DEVICE Cell<T> cell(int index) const {
    const auto at = cells.coordinates(index);
    const int query = at[kQuery] * kCell, key = at[kKey] * kCell;
    return {static_cast<const T*>(data) + head_offset(strides, at[kOuter], at[kBatch], at[kHead]) +
                offset_in_head(strides, Owner::kQueries, query, key),
            strides.query == 0 ? 1 : min(queries - query, kCell), min(keys - key, kCell)};
  }

  /// Calls `use(row, early, late)` with two elements of each row, 32 keys apart. Past the last key,
  /// the last one stands in.
  template <class T, class Load, class Use>
  CUTLASS_DEVICE void read(const Cell<T>& cell, Load load, Use use) const {
    const T *early = cell.corner + min(lane_index(), cell.keys - 1) * strides.key,
            *late = cell.corner + min(lane_index() + 32, cell.keys - 1) * strides.key;
    constexpr int kRowsAtOnce = 16;
    int row = 0;
    const auto take = [&](auto count) {
      decltype(load(early)) values[count][2];
      unroll<count>([&](int i) {
        values[i][0] = load(early);
        values[i][1] = load(late);
        early += strides.query;
        late += strides.query;
      });
      unroll<count>([&](int i) { use(row++, values[i][0], values[i][1]); });
    };
    while (row + kRowsAtOnce <= cell.rows) take(cute::Int<kRowsAtOnce>{});
    while (row < cell.rows) take(cute::_1{});
  }
};

/// One bit for each byte of a run, set if that is not 0.
CUTLASS_DEVICE uint32_t nonzero_bytes(uint4 run) {
  const auto four = [](uint32_t word) { return __vsetne4(word, 0) * 0x10204080 >> 28; };
  return four(run.x) | four(run.y) << 4 | four(run.z) << 8 | four(run.w) << 12;
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_mask_kernel(Source mask, uint32_t* bitmaps) {
  await_earlier_kernels();
  __shared__ uint2 all_rows[kWarps][kCell];
  uint2* const rows = all_rows[threadIdx.x / 32];
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  if (index >= mask.cells.count()) return;

  const Source::Cell<T> from = mask.cell<T>(index);
  const int count = from.rows;
  bool any = false, all = true;
  if (sizeof(T) == 1 && from.keys == kCell && mask.strides.key == 1 &&
      run_offset(from.corner) == 0 && mask.strides.query % kRunBytes == 0) {
    // A quad reads a row.
    uint4 runs[kCell / 8];
    unroll<kCell / 8>([&](int i) {
      const T* const row = from.corner + min(8 * i + lane_row(0), count - 1) * mask.strides.query;
      runs[i] = __ldg(reinterpret_cast<const uint4*>(row) + quad_lane());
    });
    unroll<kCell / 8>([&](int i) {
      const uint16_t bits = nonzero_bytes(runs[i]);
      any |= bits != 0;
      all &= bits == 0xffff;
      reinterpret_cast<uint16_t*>(rows)[32 * i + lane_index()] = bits;
    });
  } else {
    mask.read(
        from, [](const T* address) { return __ldg(address); },
        [&](int row, T early, T late) {
          any |= early != 0 || late != 0;
          all &= early != 0 && late != 0;
          const uint2 bits{__ballot_sync(kWholeWarp, early != 0),
                           __ballot_sync(kWholeWarp, late != 0)};
          if (lane_index() == 0) rows[row] = bits;
        });
  }
  const int cell = cell_state(any, all, index + 1);
  if (lane_index() == 0) mask.cells.data[index] = cell;
  if (cell <= 0) return;

  __syncwarp();
  write_bitmap(reinterpret_cast<const uint64_t*>(rows), count,
               bitmaps + int64_t{index} * (2 * kBitmapWords));
}

/// Makes the cells of what both a surveyed mask and a given map show. A warp takes one.
__global__ void __launch_bounds__(kThreads)
    intersect_kernel(Survey survey, ScoreStrides of_mask, TileMap map) {
  await_earlier_kernels();
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  if (index >= survey.both.count()) return;
  const auto at = survey.both.coordinates(index);
  const auto offset = [&](const ScoreStrides& strides) {
    return head_offset(strides, at[kOuter], at[kBatch], at[kHead]) +
           offset_in_head(strides, Owner::kQueries, at[kQuery], at[kKey]);
  };
  const int masked = survey.mask.data[offset(of_mask)], mapped = map.cells[offset(map.strides)];
  int cell = mapped == TileMap::kEmpty ? mapped : masked;
  if (cell != TileMap::kEmpty && mapped > 0) {
    const ScoreStrides& s = map.strides;
    const int64_t strides[] = {s.outer, s.batch, s.head, s.query, s.key};
    int sharer = 0;
    unroll<kDimensions>(
        [&](int d) { sharer = strides[d] ? sharer : sharer * survey.both.sizes[d] + at[d]; });
    cell = survey.mask.count() + sharer * map.bitmap_count + mapped;
    for (int word = lane_index(); word < 2 * kBitmapWords; word += 32) {
      const auto of = [&](int64_t number) { return (number - 1) * (2 * kBitmapWords) + word; };
      survey.bitmaps[of(cell)] =
          map.bitmaps[of(mapped)] & (masked > 0 ? survey.bitmaps[of(masked)] : ~0u);
    }
  }
  if (lane_index() == 0) survey.both.data[index] = cell;
}

/// A block takes one row of cells.
///
/// Models also hide keys by the lowest float32 or bfloat16. That is a number, but its weight is 0
/// beside any ordinary entry. So with `skips_floor`, such cells are empty if each row has one.
template <class T>
__global__ void __launch_bounds__(kStripThreads) survey_bias_kernel(Source bias, bool skips_floor) {
  await_earlier_kernels();
  constexpr float kFloor = -1e38f, kOrdinary = -1e30f;
  constexpr int kOther = 1, kAllFloor = 2;
  __shared__ unsigned long long rows_without_ordinary;
  if (threadIdx.x == 0) rows_without_ordinary = ~0ull;
  __syncthreads();

  const int count = bias.cells.sizes[kKey], first = blockIdx.x * count;
  for (int cell = threadIdx.x / 32; cell < count; cell += blockDim.x / 32) {
    bool is_zero = true, is_floor = true, is_hidden = true;
    uint64_t ordinary = 0;
    const Source::Cell<T> from = bias.cell<T>(first + cell);
    bias.read(
        from, [](const T* address) { return load_as_float(address); },
        [&](int row, float early, float late) {
          is_zero &= early == 0 && late == 0;
          is_floor &= early <= kFloor && late <= kFloor;
          is_hidden &= early == -INFINITY && late == -INFINITY;
          ordinary |= uint64_t{__any_sync(kWholeWarp, fmaxf(early, late) > kOrdinary) != 0} << row;
        });
    const int state = __all_sync(kWholeWarp, is_hidden)  ? TileMap::kEmpty
                      : __all_sync(kWholeWarp, is_floor) ? kAllFloor
                      : __all_sync(kWholeWarp, is_zero)  ? TileMap::kFull
                                                         : kOther;
    if (lane_index() == 0) {
      bias.cells.data[first + cell] = state;
      atomicAnd(&rows_without_ordinary, ~ordinary & ~0ull >> (kCell - from.rows));
    }
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < count; cell += blockDim.x) {
    int& state = bias.cells.data[first + cell];
    if (state == kAllFloor)
      state = skips_floor && rows_without_ordinary == 0 ? TileMap::kEmpty : kOther;
  }
}

struct Ids {
  PerItem<int64_t> ids;
  int size;
  Ranges ranges;
};

__global__ void __launch_bounds__(kThreads) segment_ranges_kernel(Ids queries, Ids keys) {
  await_earlier_kernels();
  const auto [ids, size, ranges] = blockIdx.y ? keys : queries;
  const int index = blockIdx.x * kWarps + threadIdx.x / 32, item = index / ranges.each,
            cell = index % ranges.each;
  if (item >= ranges.items) return;
  const auto id = [&, ids = ids, size = size](int lane) {
    return of_item(ids, item)[min(cell * kCell + lane, size - 1)];
  };
  const auto widen = [](longlong2 a, longlong2 b) {
    return longlong2{min(a.x, b.x), max(a.y, b.y)};
  };
  const long long early = id(lane_index()), late = id(lane_index() + 32);
  using Reduce = cub::WarpReduce<longlong2>;
  __shared__ Reduce::TempStorage storage[kWarps];
  const longlong2 range =
      Reduce(storage[threadIdx.x / 32]).Reduce(widen({early, early}, {late, late}), widen);
  if (lane_index() == 0) ranges.at(item, cell) = range;
}

/// Whether any key is hidden in a way that the survey of the bias does not see.
bool hides_otherwise(const Params& params) {
  const Problem& problem = params.problem;
  return problem.causal != Causal::kNone || problem.window_left >= 0 || problem.window_right >= 0 ||
         params.kv_lengths.data || params.mask.data || params.tile_map.cells ||
         params.q_segment_ids.data;
}

}  // namespace

cudaError_t make_survey(const Params& params, const Survey& survey) {
  const int queries = static_cast<int>(params.problem.queries),
            keys = static_cast<int>(params.problem.keys);
  cudaError_t error = cudaSuccess;
  if (survey.mask.data) {
    const int bytes = params.mask.element_bytes;
    const auto kernel = bytes == 1   ? pack_mask_kernel<uint8_t>
                        : bytes == 2 ? pack_mask_kernel<uint16_t>
                        : bytes == 4 ? pack_mask_kernel<uint32_t>
                                     : pack_mask_kernel<unsigned long long>;
    error = launch(
        kernel, cutlass::ceil_div(static_cast<int>(survey.mask.count()), kWarps), kThreads, params,
        Source{params.mask.data, params.mask.strides, queries, keys, survey.mask}, survey.bitmaps);
  }
  if (!error && survey.both.data) {
    error =
        launch(intersect_kernel, cutlass::ceil_div(static_cast<int>(survey.both.count()), kWarps),
               kThreads, params, survey, survey.mask.strides(), params.tile_map);
  }
  if (!error && survey.bias.data) {
    const DType dtype = params.bias.is_float32 ? DType::kFloat32 : params.problem.dtype;
    const int cells = survey.bias.sizes[kKey];
    error = launch(for_dtype(dtype, [](auto x) { return &survey_bias_kernel<decltype(x)>; }),
                   survey.bias.count() / cells, 32 * std::min(cells, kStripThreads / 32), params,
                   Source{params.bias.data, params.bias.strides, queries, keys, survey.bias},
                   !hides_otherwise(params));
  }
  if (!error && survey.q_segments.data) {
    const Ranges &q = survey.q_segments, &kv = survey.kv_segments;
    const int blocks = cutlass::ceil_div(std::max(q.items * q.each, kv.items * kv.each), kWarps);
    error = launch(segment_ranges_kernel, dim3(blocks, 2), kThreads, params,
                   Ids{params.q_segment_ids, queries, q}, Ids{params.kv_segment_ids, keys, kv});
  }
  return error;
}

}  // namespace fused_mha
