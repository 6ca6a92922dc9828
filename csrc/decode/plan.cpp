#include "decode/plan.h"

#include "host/features.h"

namespace fused_mha::decode {

bool has_few_queries(const Params& params) {
  constexpr int kFewQueries = 16, kFewRows = 64;
  const Problem& problem = params.problem;
  if (problem.forward_without_workspace || gathers(params)) return false;
  if (is_packed(params) && problem.packed_queries == 0) return false;
  const int64_t queries =
      is_packed(params) ? (problem.packed_queries - 1) / problem.batch + 1 : problem.queries;
  const int64_t group = problem.heads / problem.kv_heads;
  if (problem.queries * group > kMaxLength) return false;
  // The tiled kernels skip what a mask hides, which more queries are likely to repay.
  return queries <= kFewQueries || (queries * group <= kFewRows && !has_lists(params));
}

const Kernel* find_kernel(const Params& params, DeviceFacts device) {
  const bool is_plain = variant_for(params, Pass::kOut) == Variant::kPlain && !has_tile_map(params);
  const Problem& problem = params.problem;
  const int64_t rows = problem.queries * (problem.heads / problem.kv_heads);
  for (const Kernel& kernel : kernel_table()) {
    // A second tile of rows would read the keys again, and the family has a taller one.
    if (kernel.family != 50 && kernel.tiling.rows == kNarrowRows && rows > kNarrowRows) continue;
    const bool runs = kernel.family == 50 ||
                      kernel.family == std::min(family_for(device.arch, DType::kFloat16, true), 80);
    if (kernel.method == Method::kDecode && runs && fits(kernel, params.problem, device) &&
        (is_plain || kernel.tiling.variant == Variant::kAny))
      return &kernel;
  }
  return nullptr;
}

Decode make_decode(const Params& params, const Kernel& kernel, DeviceFacts device) {
  const Problem& problem = params.problem;
  const fused_mha::Tiling& tiling = kernel.tiling;
  const int kv_heads = static_cast<int>(problem.kv_heads),
            group = static_cast<int>(problem.heads) / kv_heads;
  const int rows = static_cast<int>(problem.queries) * group;
  // A share's result should be smaller than the keys that it is made of.
  const double least_steps = cutlass::ceil_div(2 * std::min(rows, tiling.rows), tiling.columns);
  const double most_steps = 1.0 * problem.outer * problem.batch *
                            cutlass::ceil_div(rows, tiling.rows) *
                            std::ceil(problem.keys / (least_steps * tiling.columns));

  Decode decode{params.mask, params.pages, std::max(static_cast<int>(params.pages.size), 1), group,
                kv_heads};
  decode.teams = static_cast<int>(
      std::clamp<double>(resident_blocks(kernel, device) / kv_heads, 1, most_steps));
  const int items = static_cast<int>(problem.outer * problem.batch);
  decode.rehearsals = device.arch == 90 ? device.multiprocessors : 0;
  if (!is_ragged(params)) {
    const ItemWork item(Scheduler(params, {}, nullptr), 0, tiling.rows, tiling.columns);
    const int64_t units = int64_t{items} * item.units;
    decode.steps_per_item = item.steps();
    decode.share = (units * item.steps_each - 1) / decode.teams + 1;
    // Memory, and not a team's share, bounds the time while most teams work.
    constexpr double kSlack = 1.15, kStepsToMerge = 3;
    const int64_t whole_units = (units - 1) / decode.teams + 1;
    if (whole_units * item.steps_each <= kSlack * decode.share + kStepsToMerge) {
      decode.share = whole_units * item.steps_each;
      decode.teams = static_cast<int>((units - 1) / whole_units + 1);
      return decode;
    }
  }
  decode.hands_over_by_item = !is_packed(params) && rows <= tiling.rows && items < decode.teams;
  decode.handover_count = (decode.hands_over_by_item ? items : decode.teams) * kv_heads;
  decode.partial_rows = std::min(rows, tiling.rows);
  decode.line = cutlass::round_up(static_cast<int>(problem.value_size), 8) + Decode::kLineTail;
  return decode;
}

}  // namespace fused_mha::decode
