#include "sparse/plan.h"

#include <cmath>

#include "host/features.h"

namespace fused_mha::sparse {

const Kernel* find_kernel(const Params& params, Pass pass) {
  const Problem& problem = params.problem;
  const bool is_plain = variant_for(params, pass) == Variant::kPlain && !params.mask.data &&
                        !is_banded(problem) && !is_ragged(params) && !params.grad_entry_bias.data &&
                        (problem.head_size | problem.value_size) % 8 == 0;
  for (const Kernel& kernel : kernel_table()) {
    const fused_mha::Tiling& tiling = kernel.tiling;
    if (kernel.method == Method::kGather && tiling.pass == pass &&
        (is_plain || tiling.variant == Variant::kAny) &&
        tiling.head_size >= std::max(problem.head_size, problem.value_size)) {
      return &kernel;
    }
  }
  return nullptr;
}

Gather make_gather(const Params& params, Pass pass) {
  // A shorter piece would cost more to merge than to keep. So many pieces fill any GPU many times.
  constexpr int kLeastPieceBits = 6, kMostPieces = 1 << 16;
  const Problem& problem = params.problem;
  const bool owns_keys = pass == Pass::kDkDv;
  const int items = static_cast<int>(problem.outer * problem.batch);

  Gather gather{params.entry_lists, params.mask, params.grad_entry_bias};
  gather.lane_bits =
      lane_bits_for(static_cast<int>(std::max(problem.head_size, problem.value_size)));
  gather.grid =
      Grid(items, static_cast<int>(owns_keys ? problem.kv_heads : problem.heads),
           static_cast<int>(owns_keys ? problem.keys : problem.queries), gather.lane_bits);

  // A row's pieces are merged one by one, so none is to be shorter than they may be many.
  const int64_t longest =
      std::min(owns_keys ? problem.queries : problem.keys, params.entry_lists.entries);
  gather.least_piece_bits = std::max(std::ilogb(longest + 1) / 2, kLeastPieceBits);
  if (longest <= 2 << gather.least_piece_bits || !has_workspace(problem, pass)) return gather;
  const PerDimension own = own_sizes(problem, params.entry_lists.strides);
  const int64_t per_pattern = params.entry_lists.entries / (own[kOuter] * own[kBatch] * own[kHead]);
  gather.pieces = static_cast<int>(std::min((per_pattern >> gather.least_piece_bits) + 1,
                                            kMostPieces / (items * problem.heads)));
  return gather;
}

Gather for_pieces(Gather gather, const Problem& problem) {
  gather.is_for_pieces = true;
  gather.grid = Grid(static_cast<int>(problem.outer * problem.batch),
                     static_cast<int>(problem.heads), gather.pieces, gather.lane_bits);
  return gather;
}

}  // namespace fused_mha::sparse
