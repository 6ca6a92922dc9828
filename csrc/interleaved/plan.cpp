#include "interleaved/plan.h"

#include <algorithm>

namespace fused_mha::interleaved {
namespace {

using cutlass::ceil_div;

/// Returns the blocks of one item and head.
int cut(Product& product, const Tiling& tiling, int span) {
  if (!product.c.data || product.rows == 0 || product.columns == 0) return 0;
  const int row_tiles = ceil_div(product.rows, tiling.rows), spans = ceil_div(row_tiles, span);
  product.span = ceil_div(row_tiles, spans);
  product.column_tiles = ceil_div(product.columns, tiling.columns);
  return product.blocks = spans * product.column_tiles.divisor;
}

}  // namespace

Plan make_plan(const Params& params, DeviceFacts device, Kind kind, const Product& direct,
               const Product& transposed) {
  Plan plan{std::min(family_for(device.arch, params.dtype, /*may_split=*/false), 80),
            nullptr,
            {direct, transposed}};
  Arguments& arguments = plan.arguments;
  const int64_t units = params.batch * params.heads;
  const auto blocks = [&](const Tiling& tiling, int span = 1) {
    return units * (cut(arguments.direct, tiling, span) + cut(arguments.transposed, tiling, span));
  };
  const Tiling large = tiling_of(plan.family, kind, false),
               small = tiling_of(plan.family, kind, true);
  if (units == 0 || blocks(small) == 0) return plan;

  // Where large tiles add more than this share of padding, small ones are faster on an H100.
  const double most_padding = kind == Kind::kMakesMatrix ? 0.35 : 0.1;
  const auto area = [&](const Tiling& tiling) {
    return 1.0 * blocks(tiling) * tiling.rows * tiling.columns;
  };
  const auto waves = [&](const Tiling& tiling) {
    return blocks(tiling) / (tiling.blocks * device.multiprocessors);
  };
  const bool is_small = area(small) < (1 - most_padding) * area(large) || waves(large) == 0;
  const Tiling& tiling = is_small ? small : large;

  // With cp.async, a block's next tile loads meanwhile. Enough waves must remain to even out the
  // end.
  // Unaligned tiles share sectors, which stay in L2 only if blocks cannot drift apart.
  constexpr int kWavesThatFill = 3, kLongestSpan = 3;
  const int span = kind == Kind::kMakesMatrix && tiling.stages > 1 && direct.c.is_aligned
                       ? std::clamp<int64_t>(waves(tiling) / kWavesThatFill, 1, kLongestSpan)
                       : 1;
  plan.blocks = static_cast<int>(blocks(tiling, span));
  plan.threads = 32 * tiling.warps;
  arguments.blocks = static_cast<int>(plan.blocks / units);
  arguments.heads = static_cast<int>(params.heads);

  const Code code = find_code(plan.family, params.dtype, kind, is_small);
  const int tiles = arguments.direct.span;
  const int steps = ceil_div(std::max({direct.depth, transposed.depth, 1}), tiling.depth);
  const int stages = std::min(steps * tiles, tiling.stages);
  arguments.memory.b_offset = stages * code.a_bytes;
  const int stage_bytes = arguments.memory.b_offset + (steps == 1 ? 1 : stages) * code.b_bytes;
  arguments.memory.result_offset = tiles == 1 ? 0 : stage_bytes;  // A lone tile reuses the stages.
  plan.function = code.function;
  plan.shared_bytes = std::max(stage_bytes, arguments.memory.result_offset + code.result_bytes);
  return plan;
}

}  // namespace fused_mha::interleaved
