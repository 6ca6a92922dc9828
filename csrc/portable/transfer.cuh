// Moves a block of rows from global to shared memory, with zeros for all that is past an end.
#pragma once

#include "arch/matrix.cuh"
#include "core/runs.cuh"
#include "portable/arguments.h"

namespace fused_mha::portable {

/// The rest of one head of one item, from some row on.
template <class Element>
struct Rows {
  const Element* data;
  int64_t stride, head_stride;
  int count, channels;

  Rows() = default;

  CUTLASS_DEVICE Rows(const Source& source, const Work& work, int head, int offset, int row,
                      int length)
      : data(row_address<const Element>(source.view, work.outer, work.batch, head, offset + row)),
        stride(source.view.strides.row),
        head_stride(source.view.strides.head),
        count(length - row),
        channels(source.channels) {}

  CUTLASS_DEVICE Rows advanced(int rows, int heads) const {
    Rows later = *this;
    later.data += rows * stride + heads * head_stride;
    later.count -= rows;
    return later;
  }
};

/// The whole block moves `kRows x kChannels` in 16-byte runs. With cp.async, `start` does it all.
/// Without, the runs wait in registers until `finish`, so that the loads still overlap other work.
template <class Arch, int kRows, int kChannels, int kThreads>
class Transfer {
  using Element = typename Arch::Element;
  using Stored = typename Arch::Stored;

  static constexpr int kRun = kRunBytes / sizeof(Element), kRowRuns = kChannels / kRun;
  static constexpr int kPassRows = kThreads / kRowRuns, kPasses = kRows / kPassRows;
  static_assert(kThreads % kRowRuns == 0 && kRows % kPassRows == 0);

 public:
  /// Takes channels from `channel` on, to the columns of `to` from `column` on.
  template <class Tile>
  CUTLASS_DEVICE void start(const Rows<Element>& from, int channel, Tile& to, int column = 0) {
    const Element* const source = own_start(from, channel);
    const int64_t step = kPassRows * from.stride;
    const int rows = from.count - own_row(), elements = own_elements(from, channel);
    if constexpr (!Arch::kAsyncLoads) {
      unroll<kPasses>([&](int pass) {
        const auto* const run = reinterpret_cast<const uint4*>(source + pass * step);
        runs_[pass] = pass * kPassRows < rows && elements == kRun ? __ldg(run) : uint4{};
      });
    } else if (from.count >= kRows && channel + kChannels <= from.channels) {
      unroll<kPasses>([&](int pass) {
        copy_run_async(source + pass * step, place(to, pass, column), kRunBytes);
      });
    } else {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        copy_run_async(source + pass * step, place(to, pass, column),
                       pass * kPassRows < rows ? elements * sizeof(Element) : 0);
      }
    }
  }

  /// For a tile that is seldom whole, of rows that are a whole number of runs. Needs cp.async.
  template <class Tile>
  CUTLASS_DEVICE void start_partial(const Rows<Element>& from, Tile& to) {
    const Element* source = own_start(from, 0);
    const int rows = own_channel() < from.channels ? from.count - own_row() : 0;
    unroll<kPasses>([&](int pass) {
      copy_run_async_if(pass * kPassRows < rows, source,
                        to.at(own_row() + pass * kPassRows, own_channel()));
      source += kPassRows * from.stride;
    });
  }

  /// Takes the same arguments as `start`.
  template <class Tile>
  CUTLASS_DEVICE void finish(const Rows<Element>& from, int channel, Tile& to, int column = 0) {
    if constexpr (!Arch::kAsyncLoads) {
      unroll<kPasses>([&](int pass) { store_run<Element>(runs_[pass], place(to, pass, column)); });
      if (from.channels % kRun != 0)
        copy_short_runs(from, channel, place(to, 0, column), Tile::kPitch);
    }
  }

 private:
  CUTLASS_DEVICE static const Element* own_start(const Rows<Element>& from, int channel) {
    return from.data + own_row() * from.stride + (channel + own_channel());
  }

  CUTLASS_DEVICE static int own_elements(const Rows<Element>& from, int channel) {
    return min(max(from.channels - channel - own_channel(), 0), kRun);
  }

  CUTLASS_DEVICE static int own_row() { return threadIdx.x / kRowRuns; }
  CUTLASS_DEVICE static int own_channel() { return threadIdx.x % kRowRuns * kRun; }

  template <class Tile>
  CUTLASS_DEVICE static Stored* place(Tile& tile, int pass, int column) {
    return &tile.rows[own_row() + pass * kPassRows][column + own_channel()];
  }

  /// The ends of rows that are not a whole number of runs.
  CUTLASS_DEVICE static void copy_short_runs(const Rows<Element>& from, int channel, Stored* to,
                                             int pitch) {
    asm volatile("" ::: "memory");  // These stores follow those of another type to the same place.
    const int elements = own_elements(from, channel) % kRun;
    const int rows = min(from.count - own_row(), kRows);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < elements; ++i) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int row = 0; row < rows; row += kPassRows) {
        to[row * pitch + i] = static_cast<Stored>(own_start(from, channel)[row * from.stride + i]);
      }
    }
  }

  uint4 runs_[kPasses];
};

/// The same into `Parts`, from adjacent heads.
template <class Arch, int kRows, int kChannels, int kThreads, int kParts>
class PartsTransfer {
  using From = Rows<typename Arch::Element>;

 public:
  template <class Tile>
  CUTLASS_DEVICE void start(const From& from, int channel, Tile& to, int column = 0) {
    unroll<kParts>(
        [&](int i) { each_[i].start(from.advanced(0, i), channel, to.parts[i], column); });
  }

  template <class Tile>
  CUTLASS_DEVICE void finish(const From& from, int channel, Tile& to, int column = 0) {
    unroll<kParts>(
        [&](int i) { each_[i].finish(from.advanced(0, i), channel, to.parts[i], column); });
  }

 private:
  Transfer<Arch, kRows, kChannels, kThreads> each_[kParts];
};

}  // namespace fused_mha::portable
