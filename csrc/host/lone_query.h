// With one query, the heads that share keys can stand in for queries, and so share a tile.
#pragma once

#include "host/features.h"

namespace fused_mha {

/// Whether nothing in a forward call depends on which of the two indices is which.
inline bool heads_can_be_queries(const Params& params) {
  const Problem& problem = params.problem;
  const bool sees_all_keys =
      !is_banded(problem) || (problem.window_left < 0 && problem.causal != Causal::kTopLeft &&
                              problem.query_position >= problem.key_position);
  return problem.queries == 1 && problem.heads > problem.kv_heads && sees_all_keys &&
         problem.dropout_p == 0 && !is_packed(params) && !is_paged(params) && !gathers(params) &&
         !params.q_lengths.data && !params.q_segment_ids.data && !params.tile_map.cells &&
         !params.alibi_slopes.data && !params.sinks.data;
}

/// The LSE keeps its layout.
inline Params with_heads_as_queries(Params params) {
  Problem& problem = params.problem;
  const int64_t group = problem.heads / problem.kv_heads;
  problem.queries = group;
  problem.heads = problem.kv_heads;
  problem.causal = Causal::kNone;
  problem.window_right = -1;
  const auto turn = [&](int64_t& query, int64_t& head) {
    query = head;
    head = problem.heads > 1 ? head * group : 0;
  };
  for (Strides* s : {&params.q.strides, &params.out.strides}) turn(s->row, s->head);
  for (ScoreStrides* s : {&params.bias.strides, &params.mask.strides}) turn(s->query, s->head);
  return params;
}

}  // namespace fused_mha
