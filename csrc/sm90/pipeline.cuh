// How the warps of an sm90 block divide their roles and hand tiles to each other.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

#include "core/launch.h"
#include "sm90/wgmma.cuh"
#include "sm90/work_queue.cuh"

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

CUTLASS_DEVICE Box box_of(const TensorMap& map, RowSource from) {
  Box box{0, from.row, from.head, from.work.batch, from.work.outer};
  if (map.has_lengths) {
    box.row += TensorMap::kEndRow - from.length;
    box.batch = from.work.item * map.item_step + (from.offset + from.length) * map.row_step;
    box.outer = TensorMap::kEndRow;
  }
  return box;
}

/// Calls `use(part, panel, box)` for each of a tile's boxes.
template <class SharedTile, class Use>
CUTLASS_DEVICE void for_each_box(Box first, Use use) {
  unroll<SharedTile::kParts * SharedTile::kPanels>([&](int i) {
    const int part = i / SharedTile::kPanels, panel = i % SharedTile::kPanels;
    use(part, panel,
        Box{first.channel + panel * SharedTile::kPanel, first.row,
            first.head * SharedTile::kParts + part, first.batch, first.outer});
  });
}

/// Fetches a tile as far as L2.
template <class SharedTile>
CUTLASS_DEVICE void prefetch(const TensorMap& map, Box first) {
  for_each_box<SharedTile>(first, [&](int, int, Box box) {
    cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map.descriptor, box.channel, box.row, box.head,
                                           box.batch, box.outer);
  });
}

template <class SharedTile, int kStages>
CUTLASS_DEVICE void prefetch(SharedTile (&)[kStages], const TensorMap& map, RowSource from) {
  prefetch<SharedTile>(map, box_of(map, from));
}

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

/// A place in a ring. Uniform registers are scarce, so it takes only one where that is cheap.
template <int kStages, bool = cuda::std::has_single_bit(unsigned{kStages})>
struct RingState : cutlass::PipelineState<kStages> {};

template <int kStages>
struct RingState<kStages, true> {
  unsigned count = 0;

  CUTLASS_DEVICE int index() const { return count % kStages; }
  CUTLASS_DEVICE uint32_t phase() const { return count / kStages % 2; }
  CUTLASS_DEVICE void operator++() { ++count; }
};

/// The loading end of a ring of tiles. One thread uses it.
///
/// A warp's own loads from a stage may still be under way when its release arrives, and only a
/// proxy fence keeps TMA behind them. So a ring must be told if more than wgmma reads it.
template <class SharedTile, int kStages>
class Loader {
 public:
  CUTLASS_DEVICE Loader(SharedTile (&tiles)[kStages], StageBarriers<kStages>& barriers,
                        const TensorMap& map, bool threads_read)
      : tiles_(tiles), barriers_(barriers), map_(map), threads_read_(threads_read) {
    cute::prefetch_tma_descriptor(&map.descriptor);
  }

  /// Loads the next stage once it is free. Before that, `attach(stage, barrier)` may load
  /// more for the consumers, and returns those bytes.
  template <class Attach = NoAttachment>
  CUTLASS_DEVICE void load(RowSource from, Attach attach = {}) {
    load_box(map_, box_of(map_, from), attach);
  }

  /// Takes a stage for a tile of another tensor.
  CUTLASS_DEVICE void load(const TensorMap& map, RowSource from) {
    load_box(map, box_of(map, from));
  }

  CUTLASS_DEVICE void load_box(Box box) { load_box(map_, box); }

  /// Wakes the consumers with no tile.
  CUTLASS_DEVICE void skip() {
    acquire().arrive();
    ++state_;
  }

 private:
  template <class Attach = NoAttachment>
  CUTLASS_DEVICE void load_box(const TensorMap& map, Box first, Attach attach = {}) {
    // With no spare stage, the consumers will wait for this load.
    if constexpr (kStages == 1) prefetch<SharedTile>(map, first);
    auto& full = acquire();
    if (threads_read_) cutlass::arch::fence_view_async_shared();
    auto* const barrier = reinterpret_cast<uint64_t*>(&full);
    full.arrive_and_expect_tx(sizeof(SharedTile) + attach(state_.index(), barrier));
    for_each_box<SharedTile>(first, [&](int part, int panel, Box box) {
      cute::SM90_TMA_LOAD_5D::copy(&map.descriptor, barrier,
                                   static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   tiles_[state_.index()].part(part).panels[panel], box.channel,
                                   box.row, box.head, box.batch, box.outer);
    });
    ++state_;
  }

  CUTLASS_DEVICE auto& acquire() {
    barriers_.empty[state_.index()].wait(state_.phase() ^ 1);
    return barriers_.full[state_.index()];
  }

  SharedTile* tiles_;
  StageBarriers<kStages>& barriers_;
  const TensorMap& map_;
  const bool threads_read_;
  RingState<kStages> state_;
};

/// 0 for any counter below 2^31. Where a tile's address seems to change with each step, ptxas
/// cannot hoist all its descriptors into registers that the loop lacks.
CUTLASS_DEVICE int unknown_zero(unsigned counter) { return counter >> 31; }

/// A consumer's end of a ring of tiles.
template <class SharedTile, int kStages>
class Reader {
 public:
  CUTLASS_DEVICE Reader(SharedTile (&tiles)[kStages], StageBarriers<kStages>& barriers)
      : tiles_(tiles), barriers_(barriers) {}

  CUTLASS_DEVICE int stage() const { return state_.index(); }
  CUTLASS_DEVICE SharedTile& tile() const {
    if constexpr (kStages == 1) {
      return tiles_[unknown_zero(state_.count)];
    } else {
      return tiles_[stage()];
    }
  }
  CUTLASS_DEVICE void wait() const { barriers_.full[stage()].wait(state_.phase()); }

  /// The whole warp must be done with the stage.
  CUTLASS_DEVICE void give_back() const {
    if (cute::elect_one_sync()) barriers_.empty[stage()].arrive();
  }

  CUTLASS_DEVICE void release() {
    give_back();
    advance();
  }

  CUTLASS_DEVICE void advance() { ++state_; }

 private:
  SharedTile* tiles_;
  StageBarriers<kStages>& barriers_;
  RingState<kStages> state_;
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

template <>
class Turns<1> {
 public:
  CUTLASS_DEVICE explicit Turns(int) {}
  CUTLASS_DEVICE void wait() const {}
  CUTLASS_DEVICE void pass() const {}
};

/// A block is one producer warpgroup, and `kGroups` warpgroups of 64 rows that `consume`. In the
/// first, a thread of each warp has a role: `produce`, `find`, and in some kernels two that
/// `assist`.
template <class Block>
__global__ void __launch_bounds__((Block::kGroups + 1) * kGroupThreads, Block::kBlocks)
    specialised_kernel(const __grid_constant__ typename Block::Arguments arguments) {
  // The first warpgroup hands its registers to the consumers, unless a lone one has all it can use.
  constexpr bool kHandsOver = Block::kGroups * Block::kBlocks > 1;
  constexpr int kStartRegisters = 512 / Block::kBlocks / (Block::kGroups + 1) / 8 * 8;
  constexpr int kConsumerRegisters = Block::kGroups == 4 ? 112
                                     : Block::kGroups == 3
                                         ? 160
                                         : std::min(2 * kStartRegisters - 24, 240);
  [[maybe_unused]] constexpr int kProducerRegisters =
      kStartRegisters - Block::kGroups * (kConsumerRegisters - kStartRegisters);

  extern __shared__ __align__(1024) char shared_bytes[];
  // Through a shuffle, or ptxas works the address out again in every step, from a slow register.
  auto& shared = *static_cast<typename Block::Shared*>(__cvta_shared_to_generic(
      __shfl_sync(kWholeWarp, cute::cast_smem_ptr_to_uint(shared_bytes), 0)));
  if (threadIdx.x == 0) {
    shared.init_barriers();
    cutlass::arch::fence_view_async_shared();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = cutlass::canonical_warp_idx_sync();
  if (warp < kGroupWarps) {
    if constexpr (kHandsOver) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    // With an election for each of three roles, ptxas spills.
    if (warp >= 2) {
      if constexpr (Block::kHasAssistants) {
        if (cute::elect_one_sync()) Block::assist(shared, warp - 2);
      }
    } else if (cute::elect_one_sync()) {
      warp == 0 ? Block::produce(arguments, shared) : Block::find(arguments, shared);
    }
  } else {
    if constexpr (kHandsOver) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    Block::consume(arguments, shared, warp - kGroupWarps);
  }
}

}  // namespace fused_mha::sm90
