// Hands work items from the finder to the producer and the consumers.
//
// Finding an item is a chain of dependent loads, and so has a thread of its own. It writes a slot,
// reports it `found` to the producer, and loads the owned tile, under whose barriers the consumers
// read it. The producer reports a slot `taken` when it has only a few steps of it left to load.
#pragma once

#include <cutlass/arch/barrier.h>

#include "core/scheduler.h"

namespace fused_mha::sm90 {

/// `kStages` is the depth of the owned tile's ring.
template <class Entry, int kStages>
class WorkQueue {
 public:
  CUTLASS_DEVICE void init_barriers() {
    for (unsigned slot = 0; slot < kLength; ++slot) {
      found_[slot].init(1);
      taken_[slot].init(1);
    }
  }

  CUTLASS_DEVICE Entry& operator[](unsigned count) { return slots_[count % kLength]; }

  /// The finder calls these three in turn. The last holds back its next claim while a long item
  /// runs, since another block may be free sooner.
  CUTLASS_DEVICE Entry& open(unsigned count) {
    taken_[count % kLength].wait(phase(count) ^ 1);
    return (*this)[count];
  }

  CUTLASS_DEVICE void publish(unsigned count) { found_[count % kLength].arrive(); }

  CUTLASS_DEVICE void wait_until_nearly_done(unsigned count) {
    if ((*this)[count].walk.remaining > kLead) taken_[count % kLength].wait(phase(count));
  }

  /// The producer's whole life: calls `open(work)` for each item, and `load(work, walk)` for each
  /// of its steps.
  template <class Open, class Load>
  CUTLASS_DEVICE void for_each_step(int columns, int repeats, Open open, Load load) {
    for (unsigned count = 0;; ++count) {
      found_[count % kLength].wait(phase(count));
      const Entry& work = (*this)[count];
      if (!work.exists()) return;
      open(work);
      TileWalk walk = work.walk;
      if (walk.remaining <= kLead) taken_[count % kLength].arrive();
      for (; !walk.done(); walk.advance(columns, repeats)) {
        load(work, walk);
        if (walk.remaining == kLead + 1) taken_[count % kLength].arrive();
      }
    }
  }

 private:
  /// Consumers read an item until they release the owned tile two items on, and the finder writes
  /// one before it waits for a stage. So the queue is at least three longer than the ring.
  static constexpr unsigned kLength = cuda::std::bit_ceil(kStages + 3u);
  /// Steps that take as long as finding an item and fetching its first tiles.
  static constexpr int kLead = 3;

  CUTLASS_DEVICE static uint32_t phase(unsigned count) { return count / kLength % 2; }

  Entry slots_[kLength];
  cutlass::arch::ClusterBarrier found_[kLength], taken_[kLength];
};

}  // namespace fused_mha::sm90
