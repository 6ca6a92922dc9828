// Dropout's random bits, as a function of (seed, item, head, query, key) alone.
//
// A thread that holds a score also holds those 8 rows and 8 columns on, whichever side its rows
// are. So these four share one hash, which four multipliers turn into their draws.
// `fused_mha/_backends/dropout.py` computes the same bits.
#pragma once

#include <cmath>

#include "core/scheduler.h"

namespace fused_mha {

class Dropout {
 public:
  /// Odd, and no small combination of the two is 0 modulo 2^32.
  static constexpr uint32_t kQueryStep = 0x9e3779b1, kKeyStep = 0x7feb352d;

  /// The hashes of one head.
  struct Stream {
    uint32_t start, salt;

    /// Of the query or key that is first among the four.
    CUTLASS_HOST_DEVICE static uint32_t rank(uint32_t index) { return index / 16 * 8 + index % 8; }

    /// `counter` is the query's rank times `kQueryStep`, plus the key's times `kKeyStep`.
    CUTLASS_HOST_DEVICE uint32_t hash(uint32_t counter) const {
      return fold(fold(start + counter, kFirstFactor) ^ salt, kSecondFactor);
    }

    CUTLASS_HOST_DEVICE static uint32_t draw(uint32_t hash, bool later_query, bool later_key) {
      constexpr uint32_t kFactor = 0x93d765dd;  // From Steele and Vigna's spectral tests.
      return hash * ((later_query ? kFactor * kFactor : 1) * (later_key ? kFactor : 1));
    }
  };

  /// A score is kept if adding this to its draw overflows.
  uint32_t threshold = 0;
  float gain = 1;

  Dropout() = default;

  explicit Dropout(const Params& params) {
    const Problem& problem = params.problem;
    if (problem.dropout_p == 0) return;
    threshold = std::min(std::floor(std::ldexp(1 - problem.dropout_p, 32)), double{UINT32_MAX});
    gain = threshold == 0 ? 1 : 1 / (1 - problem.dropout_p);
    seeds_ = params.seeds.data;
    seed_items_ = params.seeds.items_each ? params.seeds.items_each : problem.outer * problem.batch;
    origin_ = problem.query_position / 2 * kQueryStep + problem.key_position / 2 * kKeyStep;
  }

  CUTLASS_HOST_DEVICE bool is_on() const { return seeds_; }

  CUTLASS_HOST_DEVICE void seed(Work& work) const {
    if (!is_on()) return;
    int item;
    const uint32_t* const words = seeds_ + 2 * int64_t{seed_items_.divmod(item, work.item)};
    work.seed[0] = mix(mix(words[0] + item) ^ words[1]) + origin_;
    work.seed[1] = mix(mix(words[1] + item) + words[0]);
  }

  CUTLASS_HOST_DEVICE static Stream stream(const Work& work, uint32_t head) {
    return {work.seed[0] + head * kSecondFactor, work.seed[1] + head * kFirstFactor};
  }

 private:
  // MurmurHash3's finaliser constants, by Austin Appleby (public domain).
  static constexpr uint32_t kFirstFactor = 0x85ebca6b, kSecondFactor = 0xc2b2ae35;

  /// Signed, so that PyTorch's int64 holds the product.
  CUTLASS_HOST_DEVICE static uint32_t fold(int32_t word, int32_t factor) {
    const uint64_t product = int64_t{word} * factor;
    return product ^ product >> 32;
  }

  CUTLASS_HOST_DEVICE static uint32_t mix(uint32_t word) {
    word = (word ^ word >> 16) * kFirstFactor;
    word = (word ^ word >> 13) * kSecondFactor;
    return word ^ word >> 16;
  }

  const uint32_t* seeds_ = nullptr;
  cutlass::FastDivmod seed_items_;
  uint32_t origin_ = 0;
};

}  // namespace fused_mha
