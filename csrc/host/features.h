// What a call asks for besides plain attention. It follows from which addresses are null.
#pragma once

#include <array>

#include "core/bias_scheduler.h"
#include "host/kernel.h"

namespace fused_mha {

using PerDimension = std::array<int64_t, kDimensions>;

inline PerDimension score_sizes(const Problem& problem) {
  return {problem.outer, problem.batch, problem.heads, problem.queries, problem.keys};
}

/// The sizes of a tensor over the scores, with 1 where it broadcasts.
inline PerDimension own_sizes(const Problem& problem, const ScoreStrides& s) {
  const PerDimension strides{s.outer, s.batch, s.head, s.query, s.key};
  PerDimension sizes = score_sizes(problem);
  for (int d = 0; d < kDimensions; ++d) sizes[d] = strides[d] ? sizes[d] : 1;
  return sizes;
}

inline double volume(const PerDimension& sizes) {
  return 1.0 * sizes[kOuter] * sizes[kBatch] * sizes[kHead] * sizes[kQuery] * sizes[kKey];
}

inline bool has_large_heads(const Problem& problem) {
  return std::max(problem.head_size, problem.value_size) > 256;
}

/// A larger cap changes no score that float32 could exponentiate.
inline bool has_softcap(const Problem& problem) {
  return problem.softcap > 0 && problem.softcap < 1e30f;
}

inline bool has_sum(const Params& params) { return params.bias.data || params.alibi_slopes.data; }

/// With queries as rows, and keys as channels.
inline Strides as_rows(const ScoreStrides& s) { return {s.outer, s.batch, s.query, s.head, s.key}; }

/// Whether all rows of a tensor, with so many rows and heads in each item, start on a run.
inline bool rows_start_on_runs(const Problem& problem, const Input& view, int64_t rows,
                               int64_t heads, int element_bytes) {
  const auto fits = [&](int64_t size, int64_t stride) {
    return size == 1 || (stride >= 0 && stride % (kRunBytes / element_bytes) == 0);
  };
  const Strides& s = view.strides;
  return reinterpret_cast<uintptr_t>(view.data) % kRunBytes == 0 && fits(problem.outer, s.outer) &&
         fits(problem.batch, s.batch) && fits(rows, s.row) && fits(heads, s.head);
}

/// Whether TMA can load the bias.
inline bool bias_has_aligned_rows(const Params& params) {
  const Problem& problem = params.problem;
  const Bias& bias = params.bias;
  return bias.data && bias.strides.key == 1 &&
         rows_start_on_runs(problem, {bias.data, as_rows(bias.strides)}, problem.queries,
                            problem.heads, bias.is_float32 ? 4 : element_bytes(problem.dtype));
}

/// The members of a work item of `Pass::kDbias` must share one staged tile.
inline bool can_stage_bias(const Params& params, Pass pass) {
  const bool sums_queries =
      pass == Pass::kDbias && params.grad_bias.strides.query == 0 && params.problem.queries > 1;
  return bias_has_aligned_rows(params) && !sums_queries;
}

inline bool has_workspace(const Problem& problem, Pass pass) {
  return pass != Pass::kOut || !problem.forward_without_workspace;
}

/// See `RowSums`.
inline bool needs_row_sums(const Params& params) {
  return params.grad_sinks || params.grad_alibi_slopes || params.grad_row_bias;
}

inline bool gathers(const Params& params) { return params.entry_lists.offsets; }

/// The narrowest that takes the call.
inline Variant variant_for(const Params& params, Pass pass, bool needs_staging = true) {
  const bool adds = params.bias.data, drops = params.problem.dropout_p > 0,
             caps = has_softcap(params.problem);
  if (adds + drops + caps > 1 || params.alibi_slopes.data || params.q_segment_ids.data ||
      (pass == Pass::kDq && needs_row_sums(params))) {
    return Variant::kAny;
  }
  if (adds) return !needs_staging || can_stage_bias(params, pass) ? Variant::kBias : Variant::kAny;
  return drops ? Variant::kDropout : caps ? Variant::kSoftcap : Variant::kPlain;
}

inline bool is_packed(const Params& params) { return params.q_offsets.data; }

inline bool is_paged(const Params& params) { return params.pages.table.data; }

inline bool is_ragged(const Params& params) {
  return is_packed(params) || params.q_lengths.data || params.kv_lengths.data;
}

/// Whether a pass numbers its work by slots of packed rows, and not as if all items were the
/// longest.
inline bool packs_slots(const Params& params, Pass pass) {
  const Problem& problem = params.problem;
  return is_packed(params) &&
         (pass != Pass::kOut || (problem.packed_queries > 0 && !problem.forward_without_workspace));
}

inline bool is_banded(const Problem& problem) {
  return problem.causal != Causal::kNone || problem.window_left >= 0 || problem.window_right >= 0;
}

/// Whether the kernels read a `TileMap`, given or surveyed.
inline bool has_tile_map(const Params& params) {
  return !gathers(params) && (params.mask.data || params.tile_map.cells);
}

/// The sizes of that map, in scores.
inline PerDimension map_sizes(const Params& params) {
  PerDimension sizes =
      own_sizes(params.problem, params.mask.data ? params.mask.strides : ScoreStrides{});
  if (!params.tile_map.cells) return sizes;
  const PerDimension given = own_sizes(params.problem, params.tile_map.strides);
  for (int d = 0; d < kDimensions; ++d) sizes[d] = std::max(sizes[d], given[d]);
  return sizes;
}

inline double cell_count(PerDimension sizes) {
  for (int d : {kQuery, kKey}) sizes[d] = (sizes[d] + kCell - 1) / kCell;
  return volume(sizes);
}

/// Those that a survey makes. See `Survey::both`.
inline double surveyed_bitmaps(const Params& params) {
  const double own = cell_count(own_sizes(params.problem, params.mask.strides));
  if (!params.tile_map.cells) return own;
  return own + cell_count(map_sizes(params)) /
                   cell_count(own_sizes(params.problem, params.tile_map.strides)) *
                   params.tile_map.bitmap_count;
}

/// A bias that all heads share is usually a mask, and is worth a look for cells to skip. Any other
/// is only if the look costs little beside the attention.
inline bool surveys_bias(const Params& params) {
  const Problem& problem = params.problem;
  if (!params.bias.data || problem.forward_without_workspace || is_packed(params) ||
      gathers(params))
    return false;
  constexpr double kManyScores = 1 << 29, kManyUses = 16;
  const PerDimension own = own_sizes(problem, params.bias.strides);
  const double scores = volume(score_sizes(problem));
  return own[kHead] == 1 || (scores >= kManyScores && scores >= kManyUses * volume(own));
}

inline bool is_scattered(const Params& params) {
  return params.tile_map.spread == TileMap::Spread::kScattered;
}

inline bool has_lists(const Params& params) {
  const bool may_skip = params.mask.data || params.tile_map.spread != TileMap::Spread::kPartial;
  return (has_tile_map(params) && may_skip) || (params.q_segment_ids.data && !gathers(params)) ||
         surveys_bias(params);
}

/// Whether the lengths of work items are known only on the GPU.
inline bool depends_on_data(const Params& params) { return is_ragged(params) || has_lists(params); }

}  // namespace fused_mha
