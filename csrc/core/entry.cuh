// `Scoring` entry by entry, for kernels whose scores form no tile of one head.
#pragma once

#include "core/score_tile.cuh"

namespace fused_mha {

struct Entry {
  int head, query, key;
};

/// For a lane's `kCount` scores. `at(i)` gives the `Entry` of each, and bit `i` of a word is its
/// own.
template <class Element, int kCount, class At>
class EntryScorer {
  static_assert(kCount <= 32);

 public:
  /// `work` owns queries. A raw `mask` is read as it is.
  CUTLASS_DEVICE EntryScorer(const Scoring& scoring, const Mask& mask, const Work& work, At at)
      : scoring_(scoring), mask_(mask), work_(work), at_(at) {}

  CUTLASS_DEVICE uint32_t within_edges() const {
    uint32_t bits = 0;
    unroll<kCount>([&](int i) {
      const Span seen = work_.visibility.seen_by_any(at_(i).query);
      bits |= uint32_t{at_(i).key >= seen.begin && at_(i).key < seen.end} << i;
    });
    return bits;
  }

  /// Those of `bits` that no mask or segment hides.
  CUTLASS_DEVICE uint32_t unmasked(uint32_t bits) const {
    const Masks& masks = scoring_.masks;
    if (masks.q_segment_ids.data) {
      bits = where(bits, [&](Entry entry) {
        return of_item(masks.q_segment_ids, work_.item)[entry.query] ==
               of_item(masks.kv_segment_ids, work_.item)[entry.key];
      });
    }
    if (masks.map.cells) bits = where(bits, [&](Entry entry) { return is_in_map(entry); });
    if (!mask_.data) return bits;
    uint32_t kept = 0;
    const int bytes = mask_.element_bytes;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int byte = 0; byte < bytes; ++byte) {
      const ScoreStrides& s = mask_.strides;
      const ScoreStrides in_bytes{s.outer * bytes, s.batch * bytes, s.head * bytes, s.query * bytes,
                                  s.key * bytes};
      const uint8_t* const data = static_cast<const uint8_t*>(mask_.data) + byte;
      unroll<kCount>([&](int i) { kept |= uint32_t{__ldg(data + offset(in_bytes, i)) != 0} << i; });
    }
    return bits & kept;
  }

  /// Turns `value(i)` from products into logits, and tells `use(slope, i)` a softcap's derivative.
  template <bool kIsAny, class Value, class Use>
  CUTLASS_DEVICE void score(Value value, uint32_t visible, Use use) const {
    if (kIsAny && scoring_.has_softcap) {
      unroll<kCount>([&](int i) {
        value(i) = tanh_for<Element>(value(i) * scoring_.before_tanh);
        use(fmaf(-value(i), value(i), 1), i);
      });
    }
    if (!kIsAny || !scoring_.bias.data) {
      unroll<kCount>([&](int i) { value(i) = __fmul_rn(value(i), scoring_.before_sum); });
    } else if (sizeof(Element) == 4 || scoring_.bias.is_float32) {
      add_bias<float>(value);
    } else {
      add_bias<Element>(value);
    }
    if (kIsAny && scoring_.slopes.data) {
      const float* const slopes = of_item(scoring_.slopes, work_.item);
      unroll<kCount>([&](int i) { value(i) = fmaf(-slopes[at_(i).head], distance(i), value(i)); });
    }
    if (visible != ~0u)
      unroll<kCount>([&](int i) { value(i) = visible & 1u << i ? value(i) : -INFINITY; });
  }

  CUTLASS_DEVICE float distance(int i) const {
    return abs(at_(i).query + work_.diagonal - at_(i).key);
  }

  CUTLASS_DEVICE uint32_t kept() const {
    using Stream = Dropout::Stream;
    if (!scoring_.dropout.is_on()) return ~0u;
    return where(~0u, [&](Entry entry) {
      const uint32_t hash = Dropout::stream(work_, entry.head)
                                .hash(Stream::rank(entry.query) * Dropout::kQueryStep +
                                      Stream::rank(entry.key) * Dropout::kKeyStep);
      return Stream::draw(hash, entry.query & 8, entry.key & 8) > ~scoring_.dropout.threshold;
    });
  }

 private:
  /// Partly rolled, or options that are off would crowd the instruction cache.
  template <class Test>
  CUTLASS_DEVICE uint32_t where(uint32_t bits, Test test) const {
    uint32_t passed = 0;
#pragma unroll 4
    for (int i = 0; i < kCount; ++i) passed |= uint32_t{test(readable(i))} << i;
    return bits & passed;
  }

  /// The entry, or one near it that exists. Loads then need no branches, and all start at once.
  CUTLASS_DEVICE Entry readable(int i) const {
    const Entry entry = at_(i);
    const auto below = [](unsigned index, int size) -> int { return min(index, max(size - 1, 0)); };
    return {entry.head, below(entry.query, work_.visibility.rows),
            below(entry.key, work_.visibility.columns)};
  }

  CUTLASS_DEVICE int64_t offset(const ScoreStrides& strides, int i) const {
    const Entry entry = readable(i);
    return head_offset(strides, work_.outer, work_.batch, entry.head) +
           offset_in_head(strides, Owner::kQueries, entry.query, entry.key);
  }

  CUTLASS_DEVICE bool is_in_map(Entry entry) const {
    const CellMap& map = scoring_.masks.map;
    const unsigned i = entry.query, j = entry.key;
    int word = __ldg(map.cells + map.index(work_, entry.head, i / kCell, j / kCell));
    if (word > 0)
      word = __ldg(map.bitmaps + int64_t{word - 1} * (2 * kBitmapWords) +
                   (i % kCell / 16 * 32 + i % 8 * 4 + j % 8 / 2));
    return word >> (i % 16 / 8 * 16 + j % kCell / 8 * 2 + j % 2) & 1;
  }

  template <class Stored, class Value>
  CUTLASS_DEVICE void add_bias(Value value) const {
    const Stored* const data = static_cast<const Stored*>(scoring_.bias.data);
    unroll<kCount>([&](int i) {
      value(i) = fmaf(value(i), scoring_.before_sum,
                      load_as_float(data + offset(scoring_.bias.strides, i)));
    });
  }

  const Scoring& scoring_;
  const Mask& mask_;
  const Work& work_;
  At at_;
};

template <class Element, int kCount, class At>
CUTLASS_DEVICE auto entry_scorer(const Scoring& scoring, const Mask& mask, const Work& work,
                                 At at) {
  return EntryScorer<Element, kCount, At>(scoring, mask, work, at);
}

}  // namespace fused_mha
