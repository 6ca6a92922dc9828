#include "host/checks.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "core/masks.h"
#include "host/families.h"
#include "host/features.h"
#include "host/status.h"

namespace fused_mha {
namespace {

constexpr int kMaxHeadSize = 512;

Status check_problem(const Problem& p, int arch) {
  const std::pair<const char*, int64_t> sizes[] = {
      {"outer", p.outer},         {"batch", p.batch},          {"queries", p.queries},
      {"keys", p.keys},           {"heads", p.heads},          {"kv_heads", p.kv_heads},
      {"head_size", p.head_size}, {"value_size", p.value_size}};
  const auto [name, smallest] = *std::min_element(
      std::begin(sizes), std::end(sizes), [](auto a, auto b) { return a.second < b.second; });
  if (smallest < 0) return invalid(std::string(name) + " is negative");
  if (smallest == 0) return unsupported(std::string(name) + " is 0");
  if (p.heads % p.kv_heads != 0) return invalid("heads is not a multiple of kv_heads");
  if (p.causal < Causal::kNone || p.causal > Causal::kTopLeft)
    return invalid("causal is not a Causal");
  if (std::min(p.query_position, p.key_position) < 0) return invalid("a position is negative");
  if (std::min(p.window_left, p.window_right) < -1) return invalid("a window side is below -1");
  if (!std::isfinite(p.scale)) return invalid("scale is not finite");
  if (!(p.softcap >= 0 && std::isfinite(p.softcap)))
    return invalid("softcap is negative or not finite");
  if (!(p.dropout_p >= 0 && p.dropout_p <= 1)) return invalid("dropout_p is not in [0, 1]");
  if (std::min(p.packed_queries, p.packed_keys) < 0) return invalid("a packed size is negative");

  FUSED_MHA_TRY(check_target(arch, p.dtype));
  if (std::max(p.head_size, p.value_size) > kMaxHeadSize) {
    return unsupported("kernels take head sizes up to " + std::to_string(kMaxHeadSize));
  }
  if (std::max({p.queries, p.keys, p.packed_queries, p.packed_keys}) > kMaxLength) {
    return unsupported("kernels take lengths up to " + std::to_string(kMaxLength));
  }
  if (p.dropout_p > 0 && (p.query_position | p.key_position) % 16 != 0) {
    return unsupported("with dropout, positions must be multiples of 16");
  }
  return {};
}

Status check_entry_lists(const Params& params, Direction direction) {
  const EntryLists& lists = params.entry_lists;
  const bool is_backward = direction == Direction::kBackward;
  if (!gathers(params)) {
    return is_backward && params.grad_entry_bias.data ? invalid("grad_entry_bias needs entry_lists")
                                                      : Status{};
  }
  if (params.tile_map.cells) return invalid("there are both entry_lists and a tile_map");
  if (lists.entries < 0) return invalid("the entry_lists' entries is negative");
  if (lists.entries > 0 && (!lists.keys || (is_backward && !lists.queries)))
    return invalid("entry_lists need keys, and in backward queries");
  if (is_backward && params.grad_bias.data)
    return unsupported("entry_lists take grad_entry_bias in place of grad_bias");
  return is_packed(params) ? unsupported("offsets take no entry_lists") : Status{};
}

Status check_pages(const Params& params, Direction direction) {
  const Problem& problem = params.problem;
  if (problem.outer != 1 || !params.kv_lengths.data || params.kv_offsets.data)
    return invalid("pages need outer == 1 and kv_lengths, and take no kv_offsets");
  if (is_packed(params) && problem.packed_queries == 0)
    return invalid("with pages, offsets need packed_queries");
  const Pages& pages = params.pages;
  if (pages.size < 1 || pages.size > kMaxLength || pages.count < 0 || pages.count > INT_MAX)
    return invalid("the pages' size or count is out of range");
  if (pages.count == 0) return unsupported("the pages' count is 0");
  if (direction == Direction::kBackward || problem.forward_without_workspace || gathers(params))
    return unsupported("pages serve only a forward with a workspace and no entry_lists");
  if (1.0 * problem.queries * problem.heads / problem.kv_heads > kMaxLength)
    return unsupported("there are too many queries for each key head");
  return {};
}

Status check_indices(const Params& params) {
  const std::pair<const char*, Indices> all[] = {{"q_lengths", params.q_lengths},
                                                 {"kv_lengths", params.kv_lengths},
                                                 {"q_offsets", params.q_offsets},
                                                 {"kv_offsets", params.kv_offsets},
                                                 {"the pages' table", params.pages.table}};
  for (const auto& [name, indices] : all) {
    if (indices.data) FUSED_MHA_TRY(check_pointer(name, indices.data, indices.is_int64 ? 8 : 4));
  }
  return {};
}

Status check_options(const Params& params, Direction direction) {
  const Problem& problem = params.problem;
  const bool is_backward = direction == Direction::kBackward;
  if (is_paged(params)) {
    FUSED_MHA_TRY(check_pages(params, direction));
  } else if (!params.q_offsets.data != !params.kv_offsets.data)
    return invalid("q_offsets and kv_offsets come together");
  if (!params.q_segment_ids.data != !params.kv_segment_ids.data) {
    return invalid("q_segment_ids and kv_segment_ids come together");
  }
  if (params.mask.data && params.tile_map.cells && params.tile_map.bitmap_count < 1)
    return invalid("beside a mask, a tile_map needs its bitmap_count");
  FUSED_MHA_TRY(check_entry_lists(params, direction));
  FUSED_MHA_TRY(check_indices(params));
  if (const int bytes = params.mask.element_bytes;
      bytes != 1 && bytes != 2 && bytes != 4 && bytes != 8) {
    return invalid("the mask's element_bytes is not 1, 2, 4 or 8");
  }
  if (problem.dropout_p > 0 && !params.seeds.data) return invalid("dropout needs seeds");
  if (params.seeds.items_each < 0) return invalid("the seeds' items_each is negative");
  if (problem.forward_without_workspace && !is_backward && has_lists(params)) {
    return unsupported("masks and segment ids need a workspace");
  }
  if (is_packed(params)) {
    if (problem.outer != 1) return invalid("offsets need outer == 1");
    if (has_lists(params) || (is_backward && (params.grad_bias.data || params.grad_row_bias))) {
      return unsupported("offsets take no mask, no segment ids and no gradient of a bias");
    }
    const bool knows_sizes =
        problem.packed_queries > 0 && (problem.packed_keys > 0 || is_paged(params));
    if (!knows_sizes && (is_backward || params.lse || params.lse_residual)) {
      return invalid("with offsets, lse needs packed_queries and packed_keys");
    }
  }
  if (!is_backward) return {};
  if (problem.is_key_shard && needs_row_sums(params))
    return unsupported("a shard of the keys has no gradient of sinks, slopes or a bias of rows");
  if (params.grad_bias.data && !params.bias.data) return invalid("grad_bias needs a bias");
  if (params.grad_sinks && !params.sinks.data) return invalid("grad_sinks needs sinks");
  if (params.grad_alibi_slopes && !params.alibi_slopes.data)
    return invalid("grad_alibi_slopes needs alibi_slopes");
  if (params.grad_bias.data && params.grad_bias.strides.key == 0 && problem.keys > 1) {
    return unsupported("grad_bias cannot be summed along keys");
  }
  const PerDimension bias = own_sizes(problem, params.bias.strides),
                     gradient = own_sizes(problem, params.grad_bias.strides);
  for (int d = 0; params.grad_bias.data && d < kDimensions; ++d) {
    if (gradient[d] < bias[d]) return invalid("grad_bias has a stride of 0 where the bias varies");
  }
  return {};
}

/// Work items, row blocks and cells are counted in ints, with a tile's padding on top.
Status check_counts(const Params& params, Direction direction) {
  const Problem& p = params.problem;
  const double items = 1.0 * p.outer * p.batch, longest = std::max(p.queries, p.keys);
  const double packed = std::max(p.packed_queries, p.packed_keys);
  const double rows =
      is_packed(params) && packed > 0 ? packed + 256 * items : (longest + 256) * items;
  if (rows / PartialSums::kBlockRows * p.heads > INT_MAX / 4) {
    return unsupported("there are too many rows over all items and heads");
  }
  if (gathers(params)) return {};
  const ScoreStrides& s = params.tile_map.strides;
  const double span =
      std::abs(1.0 * s.outer) * (p.outer - 1) + std::abs(1.0 * s.batch) * (p.batch - 1) +
      std::abs(1.0 * s.head) * (p.heads - 1) +
      (std::abs(1.0 * s.query) * p.queries + std::abs(1.0 * s.key) * p.keys) / kCell;
  const bool sums_scores = direction == Direction::kBackward && params.grad_bias.data;
  if (std::max(
          {span,
           params.mask.data ? std::max(cell_count(map_sizes(params)), surveyed_bitmaps(params)) : 0,
           params.bias.data ? cell_count(own_sizes(p, params.bias.strides)) : 0,
           sums_scores ? cell_count(score_sizes(p)) : 0}) > INT_MAX / 2) {
    return unsupported("there are over 2^30 cells of 64 x 64 scores");
  }
  return {};
}

}  // namespace

Status check_target(int arch, DType dtype) {
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16 && dtype != DType::kFloat32) {
    return invalid("dtype is not a DType");
  }
  if (arch >= kOldestArch) return {};
  return unsupported("there are no kernels for SM " + std::to_string(arch));
}

Status check_call(const Params& params, Direction direction, int arch) {
  FUSED_MHA_TRY(check_problem(params.problem, arch));
  FUSED_MHA_TRY(check_options(params, direction));
  return check_counts(params, direction);
}

}  // namespace fused_mha
