// Moves a tile between shared memory and a matrix whose rows may start at any element.
//
// Global memory is always accessed in aligned runs, which are shifted into place on chip. Only the
// ends of a row are left to single elements.
#pragma once

#include <cutlass/arch/memory.h>

#include "arch/matrix.cuh"
#include "core/runs.cuh"
#include "interleaved/arguments.h"

namespace fused_mha::interleaved {

/// A thread's part of `kRows x kColumns` of a matrix: one run in each of several rows.
template <class Arch, int kRows, int kColumns, int kThreads>
class Window {
  using Element = typename Arch::Element;
  using Stored = typename Arch::Stored;

  static constexpr int kBytes = sizeof(Element);
  static constexpr int kRun = kRunBytes / kBytes, kRowRuns = kColumns / kRun;
  static constexpr int kPassRows = kThreads / kRowRuns, kPasses = kRows / kPassRows;
  static_assert(kRowRuns <= 32 && kRows % kPassRows == 0);
  static_assert(kPassRows % kRun == 0, "all of a thread's rows have the same offset");

 public:
  struct RawTile : SwizzledTile<Element, kRows, kColumns> {
    uint4 last_runs[kRows];  // A row that starts inside a run needs one more.
  };
  using Tile = std::conditional_t<Arch::kAsyncLoads, RawTile, PaddedTile<Stored, kRows, kColumns>>;
  using ResultTile = PaddedTile<Element, kRows, kColumns>;

  /// The window's corner is `(row, column)` of a matrix with `rows x columns`.
  CUTLASS_DEVICE Window(const Matrices& all, Element* matrix, int rows, int columns, int row,
                        int column)
      : all_(all),
        start_(matrix + (row + own_row()) * all.row_stride + column),
        rows_(rows - row - own_row()),
        columns_(min(columns - column, kColumns + kRun)) {}

  /// What is past the matrix becomes zero. With cp.async, `align` must follow once it has landed.
  CUTLASS_DEVICE void load(Tile& to) const {
    const int offset = all_.is_aligned ? 0 : run_offset(start_);
    const Element* const run = start_ + (own_column() - offset / kBytes);
    const int bytes = offset + (columns_ - own_column()) * kBytes;  // From `run` to the row's end.
    if constexpr (Arch::kAsyncLoads) {
      const auto count = [](int bytes) { return min(max(bytes, 0), kRunBytes); };
      const bool has_whole_runs = all_.is_aligned || columns_ == kColumns + kRun;
      const Element* const lowest = start_ + min(rows_ - 1, kRows) * all_.row_stride;
      const bool is_near_end = !has_whole_runs && lowest + (columns_ + kRun) > all_.end;
      if (has_whole_runs) {
        const int rows = bytes > 0 ? rows_ : 0;
        each_pass(run, [&](int pass, const Element* from) {
          copy_run_async_if(pass * kPassRows < rows, from, place(to, pass));
        });
        if (all_.is_aligned) return;
      } else if (is_near_end) {
        CUTLASS_PRAGMA_NO_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          copy_near_end(run + pass * pass_stride(), place(to, pass),
                        has_row(pass) ? count(bytes) : 0);
        }
      } else {
        each_pass(run, [&](int pass, const Element* from) {
          copy_run_async(from, place(to, pass), has_row(pass) ? count(bytes) : 0);
        });
      }
      static_assert(kPasses <= kRowRuns, "a row's threads share out the last runs of their passes");
      const int pass = threadIdx.x % kRowRuns, later = kColumns - own_column();
      if (pass < kPasses) {
        copy_near_end(run + later + pass * pass_stride(),
                      reinterpret_cast<Element*>(&to.last_runs[own_row() + pass * kPassRows]),
                      has_row(pass) && offset ? count(bytes - later * kBytes) : 0);
      }
    } else {
      const bool is_whole = bytes >= (offset ? 2 : 1) * kRunBytes;
      uint4 first[kPasses], second[kPasses];
      unroll<kPasses>([&](int pass) {
        const auto* const runs = reinterpret_cast<const uint4*>(run + pass * pass_stride());
        first[pass] = is_whole && has_row(pass) ? __ldg(runs) : uint4{};
        second[pass] = is_whole && has_row(pass) && offset ? __ldg(runs + 1) : uint4{};
      });
      unroll<kPasses>([&](int pass) {
        store_run<Element>(offset ? join_runs(first[pass], second[pass], offset) : first[pass],
                           place(to, pass));
      });
      if (!is_whole && columns_ > own_column()) copy_elements(to);
    }
  }

  /// Shifts the rows into place. Each lies within one warp.
  CUTLASS_DEVICE void align(Tile& tile) const {
    if (all_.is_aligned) return;
    const bool is_last = own_column() == kColumns - kRun;
    const auto* const second =
        is_last ? &tile.last_runs[own_row()]
                : reinterpret_cast<uint4*>(tile.at(own_row(), own_column() + kRun));
    const int second_step = kPassRows * (is_last ? 1 : Tile::kPanel / kRun);
    uint4 runs[kPasses];
    __syncwarp();
    unroll<kPasses>([&](int pass) {
      runs[pass] = join_runs(*reinterpret_cast<uint4*>(place(tile, pass)),
                             second[pass * second_step], run_offset(start_));
    });
    __syncwarp();
    unroll<kPasses>([&](int pass) { store_run<Element>(runs[pass], place(tile, pass)); });
  }

  /// Stores a tile, or zeros in its place.
  template <bool kZeros, bool kAccumulates>
  CUTLASS_DEVICE void store(ResultTile& from) const {
    const auto store_runs = [&](int column, auto read) {
      each_pass(start_ + column, [&](int pass, Element* to) {
        const uint4 words = kZeros ? uint4{} : read(reinterpret_cast<uint4*>(place(from, pass)));
        auto* const run = reinterpret_cast<uint4*>(to);
        if (kAccumulates && has_row(pass)) *run = add(*run, words);
        if (!kAccumulates) cutlass::arch::global_store<uint4, kRunBytes>(words, run, has_row(pass));
      });
    };
    if (all_.is_aligned) {
      if (own_column() < columns_) store_runs(own_column(), [](uint4* runs) { return runs[0]; });
      return;
    }

    const int lead = -run_offset(start_) & (kRunBytes - 1), columns = min(columns_, kColumns);
    const int head = min(lead / kBytes, columns), tail = head + (columns - head) / kRun * kRun;
    if (head + own_column() < tail) {
      store_runs(head + own_column(),
                 [&](uint4* runs) { return join_runs(runs[0], runs[1], lead); });
    }
    static_assert(kRowRuns >= kRun, "a row has a thread for each element of an end");
    const auto store_column = [&](int column) {
      each_pass(start_ + column, [&](int pass, Element* to) {
        const Element value = kZeros ? Element{} : *from.at(own_row() + pass * kPassRows, column);
        if (has_row(pass)) *to = kAccumulates ? Element(float(*to) + float(value)) : value;
      });
    };
    const int index = threadIdx.x % kRowRuns;
    if (index < head) store_column(index);
    if (tail + index < columns) store_column(tail + index);
  }

 private:
  CUTLASS_DEVICE static int own_row() { return threadIdx.x / kRowRuns; }
  CUTLASS_DEVICE static int own_column() { return threadIdx.x % kRowRuns * kRun; }
  CUTLASS_DEVICE int64_t pass_stride() const { return kPassRows * all_.row_stride; }
  CUTLASS_DEVICE bool has_row(int pass) const { return pass * kPassRows < rows_; }

  template <class AnyTile>
  CUTLASS_DEVICE static auto* place(AnyTile& tile, int pass) {
    return tile.at(own_row(), own_column()) + pass * (tile.at(kPassRows, 0) - tile.at(0, 0));
  }

  template <class Pointer, class Body>
  CUTLASS_DEVICE void each_pass(Pointer address, Body body) const {
    unroll<kPasses>([&](int pass) {
      body(pass, address);
      address += pass_stride();
    });
  }

  CUTLASS_DEVICE static uint32_t add(uint32_t x, uint32_t y) {
    if constexpr (std::is_same_v<Element, float>) {
      return __float_as_uint(__uint_as_float(x) + __uint_as_float(y));
    } else {
      const float2 a = widen<Element>(x), b = widen<Element>(y);
      return pack<Element>(a.x + b.x, a.y + b.y);
    }
  }

  CUTLASS_DEVICE static uint4 add(uint4 a, uint4 b) {
    return {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)};
  }

  /// cp.async reads all of a run that it copies in part, which at the tensor's end is too much.
  CUTLASS_DEVICE void copy_near_end(const Element* from, Element* to, int bytes) const {
    if (bytes == 0 || from + kRun <= all_.end) return copy_run_async(from, to, bytes);
    cutlass::AlignedArray<Element, kRun> run;
    unroll<kRun>([&](int i) { run[i] = i * kBytes < bytes ? from[i] : Element{}; });
    *reinterpret_cast<decltype(run)*>(to) = run;
  }

  /// This thread's run at the end of each row.
  CUTLASS_DEVICE void copy_elements(Tile& to) const {
    asm volatile("" ::: "memory");  // These stores follow those of another type to the same place.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < min(columns_ - own_column(), kRun); ++i) {
      Element values[kPasses];
      each_pass(start_ + own_column() + i, [&](int pass, const Element* from) {
        values[pass] = has_row(pass) ? *from : Element{};
      });
      unroll<kPasses>([&](int pass) { place(to, pass)[i] = static_cast<Stored>(values[pass]); });
    }
  }

  const Matrices& all_;
  Element* start_;  // Of this thread's first row.
  int rows_, columns_;
};

}  // namespace fused_mha::interleaved
