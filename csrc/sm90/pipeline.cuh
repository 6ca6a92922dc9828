// How the warps of an sm90 block divide their roles and hand tiles to each other.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

#include "sm90/wgmma.cuh"

namespace fused_mha::sm90 {

/// Rows of one head of a work item's item, from `row` on. It has `length` of them from `offset` on.
struct RowSource {
  const Work& work;
  int head, row, offset, length;
};

CUTLASS_DEVICE RowSource owned_rows(const Work& work) {
  return {work, work.head, work.first_row, work.row_offset, work.visibility.rows};
}

CUTLASS_DEVICE RowSource streamed_rows(const Work& work, Step step, int repeat = 0) {
  return {work, work.column_head + repeat, step.column(), work.column_offset,
          work.visibility.columns};
}

/// The first element of a tile, in the coordinates of a `TensorMap`.
struct Box {
  int channel, row, head, batch, outer;
};

struct NoAttachment {
  CUTLASS_DEVICE int operator()(int, uint64_t*) const { return 0; }
};

/// Per stage, `full` completes when its loads have landed, and `empty` when every consumer warp
/// has released it.
template <int kStages>
struct StageBarriers {
  cutlass::arch::ClusterTransactionBarrier full[kStages];
  cutlass::arch::ClusterBarrier empty[kStages];

  CUTLASS_DEVICE void init(int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(consumer_warps);
    }
  }
};

/// The producer's end of a ring of tiles. One thread uses it.
template <class SharedTile, int kStages>
class Loader {
 public:
  CUTLASS_DEVICE Loader(SharedTile (&tiles)[kStages], StageBarriers<kStages>& barriers,
                        const TensorMap& map)
      : tiles_(tiles), barriers_(barriers), map_(map) {
    cute::prefetch_tma_descriptor(&map.descriptor);
  }

  /// Loads the next stage once it is free. Before that, `attach(stage, barrier)` may load
  /// more for the consumers, and returns those bytes.
  template <class Attach = NoAttachment>
  CUTLASS_DEVICE void load(RowSource from, Attach attach = {}) {
    Box box{0, from.row, from.head, from.work.batch, from.work.outer};
    if (map_.has_lengths) {
      box.row += TensorMap::kEndRow - from.length;
      box.batch = from.work.item * map_.item_step + (from.offset + from.length) * map_.row_step;
      box.outer = TensorMap::kEndRow;
    }
    load_box(box, attach);
  }

  template <class Attach = NoAttachment>
  CUTLASS_DEVICE void load_box(Box box, Attach attach = {}) {
    if constexpr (kStages == 1) {
      // With no spare stage, the consumers will wait for this load: fetch it as far as L2 now.
      CUTLASS_PRAGMA_UNROLL
      for (int panel = 0; panel < SharedTile::kPanels; ++panel) {
        cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map_.descriptor,
                                               box.channel + panel * SharedTile::kPanel, box.row,
                                               box.head, box.batch, box.outer);
      }
    }
    auto& full = acquire();
    auto* const barrier = reinterpret_cast<uint64_t*>(&full);
    full.arrive_and_expect_tx(sizeof(SharedTile) + attach(state_.index(), barrier));
    CUTLASS_PRAGMA_UNROLL
    for (int panel = 0; panel < SharedTile::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_5D::copy(
          &map_.descriptor, barrier, static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
          tiles_[state_.index()].panels[panel], box.channel + panel * SharedTile::kPanel, box.row,
          box.head, box.batch, box.outer);
    }
    ++state_;
  }

  /// Wakes the consumers with no tile.
  CUTLASS_DEVICE void close() { acquire().arrive(); }

 private:
  CUTLASS_DEVICE auto& acquire() {
    barriers_.empty[state_.index()].wait(state_.phase() ^ 1);
    return barriers_.full[state_.index()];
  }

  SharedTile* tiles_;
  StageBarriers<kStages>& barriers_;
  const TensorMap& map_;
  cutlass::PipelineState<kStages> state_;
};

/// A consumer's end of a ring of tiles.
template <class SharedTile, int kStages>
class Reader {
 public:
  CUTLASS_DEVICE Reader(SharedTile (&tiles)[kStages], StageBarriers<kStages>& barriers)
      : tiles_(tiles), barriers_(barriers) {}

  CUTLASS_DEVICE int stage() const { return state_.index(); }
  CUTLASS_DEVICE SharedTile& tile() const { return tiles_[stage()]; }
  CUTLASS_DEVICE void wait() const { barriers_.full[stage()].wait(state_.phase()); }

  /// Gives the stage back and moves on. The whole warp must be done with it.
  CUTLASS_DEVICE void release() {
    if (cute::elect_one_sync()) barriers_.empty[stage()].arrive();
    advance();
  }

  CUTLASS_DEVICE void advance() { ++state_; }

 private:
  SharedTile* tiles_;
  StageBarriers<kStages>& barriers_;
  cutlass::PipelineState<kStages> state_;
};

/// Work items travel with the owned tile, under its barriers. Consumers still read an item after
/// releasing that tile, up to the end of the next item, and the producer writes one before it waits
/// for a stage. So the queue is at least three longer than the ring.
template <class Entry, int kStages>
struct WorkQueue {
  static constexpr unsigned kLength = cuda::std::bit_ceil(kStages + 3u);

  Entry slots[kLength];

  CUTLASS_DEVICE Entry& operator[](unsigned count) { return slots[count % kLength]; }
};

/// Lets warpgroups start their products in a fixed rotation, so that the tensor cores work for
/// one while the others do their element-wise part.
template <int kGroups>
class Turns {
 public:
  CUTLASS_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  CUTLASS_DEVICE void wait() const { cutlass::arch::NamedBarrier::sync(2 * kGroupThreads, group_); }

  CUTLASS_DEVICE void pass() const {
    cutlass::arch::NamedBarrier::arrive(2 * kGroupThreads, group_ == kGroups - 1 ? 0 : group_ + 1);
  }

 private:
  uint32_t group_;
};

/// A block is one producer warpgroup, and `kGroups` warpgroups of 64 rows that `consume`. In the
/// first, one thread runs `produce`, and `kAssistants` threads in other warps run `assist`.
template <class Block>
__global__ void __launch_bounds__((Block::kGroups + 1) * kGroupThreads, 1)
    specialised_kernel(const __grid_constant__ typename Block::Arguments arguments) {
  // The producer hands its registers to the consumers; a block starts with 504 or 512 for a
  // thread of each warpgroup.
  constexpr int kConsumerRegisters = Block::kGroups == 3       ? 160
                                     : Block::kHasBusyProducer ? 232
                                                               : 240;
  constexpr int kProducerRegisters =
      512 - Block::kGroups * kConsumerRegisters - (Block::kGroups == 2 ? 8 : 0);

  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.init_barriers();
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();

  const int warp = cutlass::canonical_warp_idx_sync();
  if (warp < kGroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == 0) {
      if (cute::elect_one_sync()) Block::produce(arguments, shared);
    } else if constexpr (Block::kAssistants > 0) {
      if (warp <= Block::kAssistants && cute::elect_one_sync()) Block::assist(shared, warp - 1);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Block::consume(arguments, shared, warp - kGroupWarps);
  }
}

}  // namespace fused_mha::sm90
