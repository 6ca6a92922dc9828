// dQ += dS . K, in the backward pass whose blocks own keys.
//
// The product sums over the keys of both consumer warpgroups, so they share dS through two
// buffers, each guarded by a `ready` barrier, and each multiplies out one 64 x 64 half of the tile.
// They do so one step late, so that neither waits for the other, and stage the result.
//
// wgmma and bulk copies see what a thread wrote only after a proxy fence. That is slow, and may
// stand anywhere in the block's chain of barriers from writer to reader. So each warpgroup has a
// courier: a thread of the producer warpgroup that takes a `Parcel` once it is `packed`, fences,
// declares dS ready, adds the staged dQ to the float32 sums in global memory, and reports the
// parcel `delivered`.
//
// A dS buffer needs no barrier against reuse. A warp refills it after waiting for the other buffer,
// which every warp sent off after its product on this one had finished.
#pragma once

#include "core/store.cuh"
#include "sm90/pipeline.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
class GradQAdder {
  static constexpr int kGroups = 2;
  static constexpr bool kHalvesQueries = kTiling.columns > kPanelChannels;
  static constexpr int kPartChannels = std::min(kTiling.head_size, kPanelChannels);
  static_assert(kTiling.rows == kGroups * kGroupRows &&
                kTiling.columns * stored_channels(kTiling.head_size) ==
                    kGroups * kGroupRows * kPanelChannels);

  /// What a parcel may name in place of a dS buffer.
  static constexpr int kNoBuffer = -1, kClosed = -2;

  struct alignas(16) Parcel {
    float staged[kGroupWarps][kWarpRows * kPartChannels];
    float* targets[kGroupWarps];  ///< Null for a warp with nothing to add.
    int buffer;
    cutlass::arch::ClusterBarrier packed, delivered;
  };

 public:
  using Part = Accumulator<kPartChannels>;

  using Buffers = Tile<Element, kTiling.rows, kTiling.columns>[2];

  struct Shared {
    Parcel parcels[kGroups];
    cutlass::arch::ClusterBarrier ready[2];

    CUTLASS_DEVICE void init_barriers() {
      for (auto& barrier : ready) barrier.init(kGroups);
      for (Parcel& parcel : parcels) {
        parcel.packed.init(kGroupWarps);
        parcel.delivered.init(1);
      }
    }
  };

  /// The whole life of the courier of `group`.
  CUTLASS_DEVICE static void deliver(Shared& shared, int group) {
    Parcel& parcel = shared.parcels[group];
    for (uint32_t phase = 0;; phase ^= 1) {
      parcel.packed.wait(phase);
      const int buffer = parcel.buffer;
      if (buffer == kClosed) return;
      cutlass::arch::fence_view_async_shared();
      if (buffer != kNoBuffer) shared.ready[buffer].arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        if (!parcel.targets[warp]) continue;
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                     :
                     : "l"(parcel.targets[warp]),
                       "r"(cute::cast_smem_ptr_to_uint(parcel.staged[warp])),
                       "n"(sizeof(parcel.staged[warp]))
                     : "memory");
      }
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
      parcel.delivered.arrive();
    }
  }

  CUTLASS_DEVICE GradQAdder(Buffers& buffers, Shared& shared, const PartialSums& sums, int warp)
      : buffers_(buffers), shared_(shared), sums_(sums), warp_(warp) {}

  CUTLASS_DEVICE ~GradQAdder() {
    open_parcel();
    send(kClosed);
  }

  // A step calls `share`, `start`, `open_parcel`, `stage` and `send_step`. The first step of a work
  // item leaves out `start` and `stage`, and `finish` makes up for them after the last.

  /// Writes this warp's dS, after waiting for that of the step before.
  template <class Registers>
  CUTLASS_DEVICE void share(Registers& grad_scores, bool follows_a_step) {
    if (follows_a_step) wait_until_ready();
    store_operand(grad_scores, buffers_[buffer_.index() ^ follows_a_step], warp_);
  }

  /// Starts the product on the dS of the step before.
  template <class Keys>
  CUTLASS_DEVICE void start(Keys& keys, Part& part) {
    start_product<Start::kFromZero>(
        buffers_[buffer_.index()].template transposed<kPanelChannels>(query_panel()),
        keys.template transposed<kPanelChannels>(channel_panel()), part);
    ++buffer_;
  }

  CUTLASS_DEVICE void open_parcel() {
    parcel().delivered.wait(parcel_phase_);
    parcel_phase_ ^= 1;
  }

  /// The product must have finished.
  CUTLASS_DEVICE void stage(Part& part) {
    cute::warpgroup_fence_operand(part);
    store_blocks(part, parcel().staged[warp_ % kGroupWarps]);
  }

  /// This step's tile starts at `first_query`, in a head with `queries` of them.
  CUTLASS_DEVICE void send_step(int unit, int first_query, int queries) {
    send(buffer_.index());
    const int query = first_query + (kHalvesQueries ? warp_ : warp_ % kGroupWarps) * kWarpRows;
    target_ =
        query < queries ? sums_.at(0, unit, query, channel_panel() * kPanelChannels) : nullptr;
  }

  template <class Keys>
  CUTLASS_DEVICE void finish(Keys& keys) {
    Part part;
    wait_until_ready();
    start(keys, part);
    open_parcel();
    finish_products<0>();
    stage(part);
    send(kNoBuffer);
    target_ = nullptr;
  }

 private:
  CUTLASS_DEVICE int group() const { return warp_ / kGroupWarps; }
  CUTLASS_DEVICE int query_panel() const { return kHalvesQueries ? group() : 0; }
  CUTLASS_DEVICE int channel_panel() const { return kHalvesQueries ? 0 : group(); }
  CUTLASS_DEVICE Parcel& parcel() const { return shared_.parcels[group()]; }

  CUTLASS_DEVICE void wait_until_ready() { shared_.ready[buffer_.index()].wait(buffer_.phase()); }

  CUTLASS_DEVICE void send(int buffer) {
    __syncwarp();
    if (cute::elect_one_sync()) {
      parcel().targets[warp_ % kGroupWarps] = target_;
      if (warp_ % kGroupWarps == 0) parcel().buffer = buffer;
      parcel().packed.arrive();
    }
    __syncwarp();
  }

  Buffers& buffers_;
  Shared& shared_;
  const PartialSums& sums_;
  int warp_;
  cutlass::PipelineState<2> buffer_;
  uint32_t parcel_phase_ = 1;  // The first parcel is free from the start.
  float* target_ = nullptr;    // Where the product on the last shared dS belongs, if anywhere.
};

/// Takes the adder's place in the passes that have none.
struct NoGradQ {
  using Buffers = char;

  struct Shared {
    CUTLASS_DEVICE void init_barriers() {}
  };

  CUTLASS_DEVICE NoGradQ(Buffers&, Shared&, const PartialSums&, int) {}
};

}  // namespace fused_mha::sm90
