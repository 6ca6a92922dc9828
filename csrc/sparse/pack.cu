// The first kernel sets a bit for each entry, row by row, in the first half of its cell's bitmap.
// The second puts those bits in the order that the attention kernels read.
#include "core/cells.cuh"
#include "core/require.cuh"
#include "host/device.h"
#include "host/status.h"
#include "sparse/pack.h"

namespace fused_mha::sparse {
namespace {

constexpr int kWarps = kThreads / 32;

/// A warp takes one row.
template <class Index>
__global__ void __launch_bounds__(kThreads)
    mark_entries_kernel(Csr csr, const int32_t* cells, uint32_t* bitmaps) {
  const int64_t rows = int64_t{csr.patterns} * csr.queries,
                index = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (index >= rows) return;
  const int pattern = index / csr.queries, query = index % csr.queries;
  const int64_t group = csr.groups > 1 ? pattern : 0, row = csr.groups > 1 ? query : index;
  const Index* const offsets = static_cast<const Index*>(csr.offsets.data) + index + group;
  const int64_t begin = offsets[0], end = offsets[1];
  const bool is_last = row + 1 == (csr.groups > 1 ? csr.queries : rows);
  require((row ? begin >= 0 : begin == 0) && begin <= end &&
              (is_last ? end == csr.entries : end <= csr.entries),
          "the mask's crow_indices rise from 0 to its number of entries");

  const Index* const columns = static_cast<const Index*>(csr.columns.data) + group * csr.entries;
  cells += (int64_t{pattern} * cutlass::ceil_div(csr.queries, kCell) + query / kCell) *
           cutlass::ceil_div(csr.keys, kCell);
  constexpr int kAtOnce = 4;
  for (int64_t first = begin + lane_index(); first - lane_index() < end; first += 32 * kAtOnce) {
    Index keys[kAtOnce];
    // Past the end, the last entry comes again.
    unroll<kAtOnce>([&](int i) { keys[i] = __ldcs(columns + min(first + 32 * i, end - 1)); });
    unroll<kAtOnce>([&](int i) {
      require(keys[i] >= 0 && keys[i] < csr.keys, "0 <= the mask's col_indices < number of keys");
      // Sorted columns meet in few words, so a lane first takes over the bits of its neighbours.
      const int key = keys[i], word = key / 32;
      uint32_t bits = 1u << key % 32;
      const bool leads = __shfl_up_sync(kWholeWarp, word, 1) != word || lane_index() == 0;
      const uint32_t later_leaders = __ballot_sync(kWholeWarp, leads) >> lane_index() >> 1;
      const int followers = __ffs(later_leaders | 1u << (31 - lane_index())) - 1;
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t theirs = __shfl_down_sync(kWholeWarp, bits, distance);
        if (distance <= followers) bits |= theirs;
      }
      if (!leads) return;
      const int64_t bitmap = cells[key / kCell] - 1;
      atomicOr(bitmaps + bitmap * (2 * kBitmapWords) + query % kCell * 2 + word % 2, bits);
    });
  }
}

/// A warp takes one cell.
__global__ void __launch_bounds__(kThreads)
    order_bits_kernel(Csr csr, int32_t* cells, uint32_t* bitmaps, int count) {
  __shared__ uint64_t all_rows[kWarps][kCell];
  uint64_t* const rows = all_rows[threadIdx.x / 32];
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  const int cell = index < count ? cells[index] : TileMap::kEmpty;
  if (cell <= 0) return;
  const int across = cutlass::ceil_div(csr.keys, kCell),
            down = cutlass::ceil_div(csr.queries, kCell);
  const int keys = min(csr.keys - index % across * kCell, kCell);
  const int queries = min(csr.queries - index / across % down * kCell, kCell);

  uint32_t* const words = bitmaps + int64_t{cell - 1} * (2 * kBitmapWords);
  bool any = false, all = true;
  for (int row = lane_index(); row < queries; row += 32) {
    rows[row] = reinterpret_cast<const uint64_t*>(words)[row];
    any |= rows[row] != 0;
    all &= __popcll(rows[row]) == keys;
  }
  const int state = cell_state(any, all, cell);
  __syncwarp();
  if (lane_index() == 0) cells[index] = state;
  if (state > 0) write_bitmap(rows, queries, words);
}

}  // namespace

Status pack(const Csr& csr, int32_t* cells, uint32_t* bitmaps, int device, cudaStream_t stream) {
  DeviceScope scope;
  FUSED_MHA_TRY(scope.enter(device));
  const int64_t rows = int64_t{csr.patterns} * csr.queries;
  const int count =
      csr.patterns * cutlass::ceil_div(csr.queries, kCell) * cutlass::ceil_div(csr.keys, kCell);
  const auto mark =
      csr.columns.is_int64 ? mark_entries_kernel<int64_t> : mark_entries_kernel<int32_t>;
  mark<<<(rows - 1) / kWarps + 1, kThreads, 0, stream>>>(csr, cells, bitmaps);
  order_bits_kernel<<<cutlass::ceil_div(count, kWarps), kThreads, 0, stream>>>(csr, cells, bitmaps,
                                                                               count);
  return as_status(cudaGetLastError());
}

}  // namespace fused_mha::sparse
