// Fails on a bad index as PyTorch does. It would serialise a kernel that uses wgmma.
#pragma once

#include "core/sequences.h"

// Declared by <assert.h> only without NDEBUG, which the attention kernels need.
extern "C" __device__ __attribute__((noreturn)) void __assertfail(const char*, const char*,
                                                                  unsigned, const char*, size_t);

namespace fused_mha {

CUTLASS_DEVICE void require(bool holds, const char* rule) {
  if (!holds) __assertfail(rule, "fused_mha", __LINE__, "attention", sizeof(char));
}

CUTLASS_DEVICE void require_valid(const Side& side, const char* lengths_rule,
                                  const char* offsets_rule) {
  for (int item = threadIdx.x; side.is_ragged() && item < side.items; item += blockDim.x) {
    if (side.is_packed()) {
      const int64_t begin = index_at(side.offsets, item), end = index_at(side.offsets, item + 1);
      require(
          (item > 0 || begin == 0) && begin <= end && end <= side.total && end - begin <= side.size,
          offsets_rule);
    }
    if (side.lengths.data) {
      require(static_cast<uint64_t>(index_at(side.lengths, item)) <= side.extent(item).stored,
              lengths_rule);
    }
  }
}

/// One block checks all lengths and offsets.
CUTLASS_DEVICE void require_valid(const Sequences& sequences) {
  require_valid(sequences.queries, "0 <= q_lengths <= number of queries",
                "cu_seqlens_q rises from 0 to at most the number of queries");
  require_valid(sequences.keys, "0 <= kv_lengths <= number of keys",
                "cu_seqlens_k rises from 0 to at most the number of keys");
}

}  // namespace fused_mha
