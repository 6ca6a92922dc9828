// dQ += dS . K, in the backward pass whose blocks own keys.
//
// The product sums over the keys of both consumer warpgroups, so they share dS through two
// buffers, each guarded by a `ready` barrier, and each multiplies out one 64 x 64 half of the tile.
// They do so one step late, so that neither waits for the other. Each warp then stages its 16 rows
// and adds them to the float32 sums in global memory with a bulk reduction.
//
// A buffer needs no second barrier. A warp refills it after waiting for the other buffer, which
// every warp filled after its product on this one had finished.
#pragma once

#include "core/store.cuh"
#include "host/kernel.h"
#include "sm90/pipeline.cuh"

namespace fused_mha::sm90 {

template <class Element, const Tiling& kTiling>
class GradQAdder {
  static constexpr int kWarps = 2 * kGroupWarps;
  static constexpr bool kHalvesQueries = kTiling.columns > kPanelChannels;
  static_assert(kTiling.rows == 2 * kGroupRows &&
                kTiling.columns * kTiling.head_size == 2 * kGroupRows * kPanelChannels);

 public:
  using Part = Accumulator<kPanelChannels>;

  struct Shared {
    Tile<Element, kTiling.rows, kTiling.columns> grad_scores[2];
    float staging[kWarps][PartialSums::kBlockFloats];
    cutlass::arch::ClusterBarrier ready[2];

    CUTLASS_DEVICE void init_barriers() {
      for (auto& barrier : ready) barrier.init(kWarps);
    }
  };

  CUTLASS_DEVICE GradQAdder(Shared& shared, const PartialSums& sums, int warp)
      : shared_(shared), sums_(sums), warp_(warp) {}

  /// Shared memory must outlast the reductions that read it.
  CUTLASS_DEVICE ~GradQAdder() { cute::tma_store_wait<0>(); }

  /// Starts the product on the dS that was shared last.
  template <class Keys>
  CUTLASS_DEVICE void start(Keys& keys, Part& part) {
    shared_.ready[buffer_.index()].wait(buffer_.phase());
    start_product<Start::kFromZero>(
        shared_.grad_scores[buffer_.index()].template transposed<kPanelChannels>(query_panel()),
        keys.template transposed<kPanelChannels>(channel_panel()), part);
    ++buffer_;
  }

  /// Takes the finished product. The next `share` sends it off.
  CUTLASS_DEVICE void stage(const Part& part) {
    cute::tma_store_wait<0>();
    __syncwarp();
    store_blocks(part, shared_.staging[warp_]);
  }

  /// Shares this warp's dS for the tile at `first_query` of a head with `queries` of them.
  template <class Registers>
  CUTLASS_DEVICE void share(Registers& grad_scores, int unit, int first_query, int queries) {
    store_operand(grad_scores, shared_.grad_scores[buffer_.index()], warp_);
    send_staged();  // Its fence covers dS too.
    if (cute::elect_one_sync()) shared_.ready[buffer_.index()].arrive();
    const int query = first_query + (kHalvesQueries ? warp_ : warp_ % kGroupWarps) * kWarpRows;
    target_ = query < queries ? sums_.block(0, unit, query, channel_panel()) : nullptr;
  }

  /// Adds the dQ of a work item's last step.
  template <class Keys>
  CUTLASS_DEVICE void finish(Keys& keys) {
    Part part;
    start(keys, part);
    finish_products<0>(part);
    stage(part);
    send_staged();
    target_ = nullptr;
  }

 private:
  CUTLASS_DEVICE int query_panel() const { return kHalvesQueries ? warp_ / kGroupWarps : 0; }
  CUTLASS_DEVICE int channel_panel() const { return kHalvesQueries ? 0 : warp_ / kGroupWarps; }

  CUTLASS_DEVICE void send_staged() {
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (target_ && cute::elect_one_sync()) {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                   :
                   : "l"(target_), "r"(cute::cast_smem_ptr_to_uint(shared_.staging[warp_])),
                     "n"(sizeof(shared_.staging[0]))
                   : "memory");
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  Shared& shared_;
  const PartialSums& sums_;
  int warp_;
  cutlass::PipelineState<2> buffer_;
  float* target_ = nullptr;  // Where the product on the last shared dS belongs, if anywhere.
};

/// Takes the adder's place in the passes that have none.
struct NoGradQ {
  struct Shared {
    CUTLASS_DEVICE void init_barriers() {}
  };

  CUTLASS_DEVICE NoGradQ(Shared&, const PartialSums&, int) {}
};

}  // namespace fused_mha::sm90
