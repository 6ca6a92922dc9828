// Feeds the phases of a portable kernel, one chunk of channels at a time.
//
// Every thread both loads and computes. While a chunk is used, the next is on its way: to a second
// slot with cp.async, and to registers without. A block-wide barrier comes before each chunk. So
// whatever a thread wrote to shared memory in one phase, all may read in the next.
#pragma once

#include "portable/products.cuh"
#include "portable/transfer.cuh"

namespace fused_mha::portable {

/// Q or K is the main input of its side, and dO or V the value.
enum Role { kNone = -1, kMain, kValue };

/// What a phase loads: a tile of a streamed input, and an owned input unless that is resident.
struct Phase {
  Role streamed = kNone, owned = kNone;
  int row = 0, repeat = 0, item = 0;

  Phase() = default;

  CUTLASS_DEVICE Phase(Role streamed, Role owned, Step step, int repeat = 0, int item = 0)
      : streamed(streamed), owned(owned), row(step.column()), repeat(repeat), item(item) {}
};

template <class Arch, const Tiling& kTiling, int kParts>
class Pipeline {
  using Element = typename Arch::Element;
  using Stored = typename Arch::Stored;

  static constexpr int kChunk = kTiling.chunk, kThreads = 32 * kTiling.warps;
  static constexpr int kSlots = Arch::kAsyncLoads ? 2 : 1;

  struct alignas(16) Nothing {};

 public:
  /// Whether a phase finds the tile of the phase before last still in its slot, unless asked for
  /// anew.
  static constexpr bool kKeepsTiles = kSlots == 2 && kTiling.resident &&
                                      kTiling.head_size == kChunk && kTiling.value_size == kChunk;

  struct Slot {
    Parts<Stored, kTiling.columns, kChunk, kParts> streamed;
    std::conditional_t<kTiling.resident, Nothing, Parts<Stored, kTiling.rows, kChunk, kParts>>
        owned;
  };

  /// Kept in shared memory, since accumulators need the registers.
  struct Item {
    Rows<Element> owned[2], streamed[2];  // By `Role`.
    Work work;
  };

  struct Shared {
    Slot slots[kSlots];
    Item items[kTiling.items_at_once()];
  };

  /// Where an owned tile stays, if it does.
  template <int kChannels>
  using Home =
      std::conditional_t<kTiling.resident, Parts<Stored, kTiling.rows, kChannels, kParts>, Nothing>;

  /// For each item, the thread with that index calls `find(work)`.
  template <class Find>
  CUTLASS_DEVICE Pipeline(Shared& shared, const Source& owned, const Source& owned_value,
                          const Source& streamed, const Source& streamed_value, Find find)
      : shared_(shared) {
    if (threadIdx.x < kTiling.items_at_once()) {
      Item& item = shared.items[kTiling.items_at_once() > 1 ? threadIdx.x : 0];
      Work& work = item.work;
      find(work);
      const Visibility& sizes = work.visibility;
      [[maybe_unused]] const int head = kParts * work.head, column_head = kParts * work.column_head;
      item.owned[kMain] = {owned, work, head, work.row_offset, work.first_row, sizes.rows};
      item.owned[kValue] = {owned_value, work, head, work.row_offset, work.first_row, sizes.rows};
      item.streamed[kMain] = {streamed, work, column_head, work.column_offset, 0, sizes.columns};
      item.streamed[kValue] = {streamed_value,     work, column_head,
                               work.column_offset, 0,    sizes.columns};
    }
    __syncthreads();
  }

  CUTLASS_DEVICE const Work& work(int item = 0) const { return shared_.items[item].work; }

  /// Comes before `open`.
  template <int kChannels>
  CUTLASS_DEVICE void settle(Role role, Home<kChannels>& home) {
    if constexpr (kTiling.resident) {
      const Rows<Element> rows = shared_.items[0].owned[role];
      unroll<kChannels / kChunk>([&](int chunk) {
        owned_.start(rows, chunk * kChunk, home, chunk * kChunk);
        owned_.finish(rows, chunk * kChunk, home, chunk * kChunk);
      });
    }
  }

  CUTLASS_DEVICE void open(const Phase& first) { request(first, 0); }

  /// Calls `use(chunk, slot)` for the chunks of `phase` that hold channels, at most `kChannels`.
  /// With `kUnrolled`, `chunk` is a constant and may index registers.
  template <int kChannels, bool kUnrolled, class Use>
  CUTLASS_DEVICE void run(const Phase& phase, const Phase& following, Use use) {
    const int chunks =
        kChannels == kChunk
            ? 1
            : (shared_.items[0].streamed[phase.streamed].channels + kChunk - 1) / kChunk;
    const auto step = [&](int chunk) {
      const Slot& slot = receive(phase, chunk * kChunk);
      const bool is_last = (chunk + 1) * kChunk == kChannels || chunk + 1 == chunks;
      request(is_last ? following : phase, is_last ? 0 : (chunk + 1) * kChunk);
      use(chunk, slot);
    };
    if constexpr (kUnrolled || kChannels == kChunk) {
      unroll<kChannels / kChunk>([&](int chunk) {
        if (chunk == 0 || chunk < chunks) step(chunk);
      });
    } else {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int chunk = 0; chunk < chunks; ++chunk) step(chunk);
    }
  }

  /// A chunk of the owned tile, from `row` on, for a product that sums over channels.
  template <class Tile>
  CUTLASS_DEVICE static auto owned(const Tile& home, const Slot& slot, int chunk, int row) {
    if constexpr (kTiling.resident) {
      return home.from(row, chunk * kChunk);
    } else {
      return slot.owned.from(row);
    }
  }

  /// The same from its `channel` on, for a product that sums over rows.
  template <class Tile>
  CUTLASS_DEVICE static auto owned_transposed(const Tile& home, const Slot& slot, int chunk,
                                              int channel) {
    if constexpr (kTiling.resident) {
      return home.transposed_from(chunk * kChunk + channel);
    } else {
      return slot.owned.transposed_from(channel);
    }
  }

 private:
  CUTLASS_DEVICE Rows<Element> owned_rows(const Phase& phase) const {
    return shared_.items[phase.item].owned[phase.owned];
  }

  CUTLASS_DEVICE Rows<Element> streamed_rows(const Phase& phase) const {
    return shared_.items[phase.item].streamed[phase.streamed].advanced(phase.row,
                                                                       kParts * phase.repeat);
  }

  CUTLASS_DEVICE void request(Phase phase, int channel) {
    if (phase.streamed == kNone) return;
    Slot& slot = shared_.slots[next_];
    streamed_.start(streamed_rows(phase), channel, slot.streamed);
    if constexpr (!kTiling.resident) {
      if (phase.owned != kNone) owned_.start(owned_rows(phase), channel, slot.owned);
    }
  }

  CUTLASS_DEVICE const Slot& receive(const Phase& phase, int channel) {
    Slot& slot = shared_.slots[next_];
    if constexpr (Arch::kAsyncLoads) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      next_ ^= 1;
    } else {
      __syncthreads();
      streamed_.finish(streamed_rows(phase), channel, slot.streamed);
      if constexpr (!kTiling.resident) {
        if (phase.owned != kNone) owned_.finish(owned_rows(phase), channel, slot.owned);
      }
    }
    __syncthreads();
    return slot;
  }

  Shared& shared_;
  int next_ = 0;
  PartsTransfer<Arch, kTiling.columns, kChunk, kThreads, kParts> streamed_;
  PartsTransfer<Arch, kTiling.rows, kChunk, kThreads, kParts> owned_;
};

/// One block does one work item. `Block` has `Shared`, `Arguments`, `kThreads`, `kResidents` and
/// `run`.
template <class Block>
__global__ void __launch_bounds__(Block::kThreads, Block::kResidents)
    block_kernel(const typename Block::Arguments arguments) {
  extern __shared__ __align__(128) char shared_bytes[];
  Block::run(arguments, *reinterpret_cast<typename Block::Shared*>(shared_bytes));
}

}  // namespace fused_mha::portable
