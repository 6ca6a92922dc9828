// Runs a call again on other tensors of the same layout, and saves making its plan again.
#pragma once

#include <memory>

#include "host/launch.h"

namespace fused_mha {

/// Calls `use(pointer)` for each tensor that a call has: first in the order of Python's `Operands`,
/// then the results of forward, and then the tensors of backward.
template <class Use>
void for_each_tensor(Params& p, Use use) {
  const auto each = [&](auto&... pointers) { ((pointers ? use(pointers) : void()), ...); };
  each(p.q.data, p.k.data, p.v.data, p.bias.data, p.alibi_slopes.data, p.sinks.data, p.mask.data,
       p.q_segment_ids.data, p.kv_segment_ids.data, p.q_lengths.data, p.kv_lengths.data,
       p.seeds.data, p.tile_map.cells, p.tile_map.bitmaps, p.q_offsets.data, p.kv_offsets.data,
       p.pages.table.data);
  each(p.out.data, p.lse, p.lse_residual);
  each(p.grad_out.data, p.grad_lse, p.grad_q.data, p.grad_k.data, p.grad_v.data, p.grad_bias.data);
}

class Replay {
 public:
  /// `params` are those of a call that succeeded.
  Replay(const Params& params, Direction direction) : params_(params), direction_(direction) {}

  /// Takes `addresses` in the order of `for_each_tensor`. False if they are aligned otherwise.
  bool move_to(const std::vector<uintptr_t>& addresses, void* workspace, cudaStream_t stream) {
    Params moved = params_;
    size_t count = 0;
    uintptr_t changed = 0;
    for_each_tensor(moved, [&](auto& pointer) {
      changed |= reinterpret_cast<uintptr_t>(pointer) ^ addresses.at(count);
      pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(addresses[count++]);
    });
    if (changed % kRunBytes != 0) return false;
    if (workspace != moved.workspace) plan_.reset();
    moved.workspace = workspace;
    moved.stream = stream;
    params_ = moved;
    return true;
  }

  /// Copies share their plan, and may run at the same time.
  Status run() {
    if (plan_) return fused_mha::run(params_, direction_, *plan_);
    const auto plan = std::make_shared<Plan>();
    Status status = fused_mha::run(params_, direction_, *plan);
    if (status.ok()) plan_ = plan;
    return status;
  }

 private:
  Params params_;
  Direction direction_;
  std::shared_ptr<Plan> plan_;
};

}  // namespace fused_mha
