// Takes a warp's 16 rows of one step from products to the input of softmax, as `Scoring` says.
#pragma once

#include "core/arguments.h"
#include "core/runs.cuh"

namespace fused_mha {

/// The columns where `count` rows from `first_row` on meet no edge. An unusual sign of the scale
/// is applied along with the edges, so then there are none such.
CUTLASS_DEVICE Span full_span(const Scale& scale, const Visibility& visibility, int first_row,
                              int count) {
  return scale.sign == 1 ? visibility.seen_by_all(first_row, count) : Span{0, 0};
}

/// The same for backward, which masks padding rows too: their probabilities may overflow.
CUTLASS_DEVICE Span full_span_of_real_rows(const Scale& scale, const Visibility& visibility,
                                           int first_row, int count) {
  Span full = full_span(scale, visibility, first_row, count);
  if (first_row + count > visibility.rows) full.end = 0;
  return full;
}

/// The instruction's relative error of 2^-11 is that of rounding a score to float16.
template <class Element>
CUTLASS_DEVICE float tanh_for(float x) {
#if __CUDA_ARCH__ >= 750
  if constexpr (sizeof(Element) == 2) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return tanhf(x);
}

/// ALiBi's distance of a lane's element `(r, c)`, in the tile at `(first_row, first_column)`.
CUTLASS_DEVICE auto distances(const Work& work, int first_row, int first_column) {
  const Lane lane;
  const float first = first_row + lane.row(0) + work.diagonal - first_column - lane.column(0);
  return [=](int r, int c) { return fabsf(first + (8 * r - c / 2 * 8 - c % 2)); };
}

/// `kHurriesBias` spends code on a faster way to read a bias that is not staged.
template <class Element, Owner kOwner, int kColumns, Variant kVariant, bool kHurriesBias = false>
class ScoreTile {
  static constexpr bool kOwnsKeys = kOwner == Owner::kKeys;
  static constexpr bool kIsAny = kVariant == Variant::kAny, kIsBias = kVariant == Variant::kBias;
  static constexpr int kLaneColumns = kColumns / 4;
  static_assert(kLaneColumns <= 32 && kColumns % 16 == 0);

 public:
  using Scores = Accumulator<kColumns>;

  /// `row` counts from the work item's first. `step` starts at this tile's first column.
  CUTLASS_DEVICE ScoreTile(const Scoring& scoring, const Work& work, Step step, int repeat, int row)
      : scoring_(scoring), work_(work), step_(step), repeat_(repeat), row_(row) {}

  /// Comes first. It needs no scores, so it can overlap their product.
  CUTLASS_DEVICE void prepare(Span full) {
    if (is_partial(step_.column(), kColumns, full)) step_.word |= Step::kEdge;
    if (step_.is(Step::kHides)) {
      visible_ = {~0u, ~0u};
      if (step_.is(Step::kMasked)) apply_map();
      if (step_.is(Step::kEdge)) keep(within_edges());
      if (kIsAny && step_.is(Step::kSegmented)) apply_segments();
    }
    if (drops()) draw();
  }

  CUTLASS_DEVICE bool drops() const {
    return kIsAny ? scoring_.dropout.is_on() : kVariant == Variant::kDropout;
  }
  CUTLASS_DEVICE bool caps() const {
    return kIsAny ? scoring_.has_softcap : kVariant == Variant::kSoftcap;
  }

  /// Whether `apply` would do no more than add a staged 16-bit bias.
  CUTLASS_DEVICE bool only_adds_bias() const {
    return kIsBias && sizeof(Element) == 2 &&
           (step_.word & (Step::kBiased | Step::kHides)) == Step::kBiased &&
           !scoring_.bias.is_float32;
  }

  /// Has a meaning only if it `drops`.
  CUTLASS_DEVICE LaneBits kept() const { return kept_; }

  /// Only if it `caps`. Tells `use(slope, index)` the derivative at each score.
  template <class Use>
  CUTLASS_DEVICE void cap(Scores& scores, Use use) const {
    unroll<kColumns / 2>([&](int i) {
      scores(i) = tanh_for<Element>(scores(i) * scoring_.before_tanh);
      use(fmaf(-scores(i), scores(i), 1), i);
    });
  }

  /// All that follows the softcap. `add_staged()` adds a bias that is staged.
  template <class AddStaged>
  CUTLASS_DEVICE void add_and_hide(Scores& scores, AddStaged add_staged) const {
    if (kIsAny ? scoring_.has_sum : kIsBias) {
      if (!step_.is(Step::kBiased)) {
        map_elements(scores, [&](float score, int, int) { return score * scoring_.before_sum; });
      } else if (kIsBias || scoring_.bias_is_staged) {
        add_staged();
      } else if (sizeof(Element) == 4 || scoring_.bias.is_float32) {
        add_bias<float>(scores);
      } else {
        add_bias<Element>(scores);
      }
      if (kIsAny && scoring_.slopes.data) {
        add_alibi(scores);
      }
    }
    if (!step_.is(Step::kHides)) return;
    const float sign = scoring_.scale.sign;
    if (!kIsBias && kVariant != Variant::kSoftcap && sign != 1)
      map_elements(scores, [&](float score, int, int) { return score * sign; });
    replace_unless(scores, visible_, [](int, int) { return -INFINITY; });
  }

  template <class AddStaged>
  CUTLASS_DEVICE void apply(Scores& scores, AddStaged add_staged) const {
    if (caps()) cap(scores, [](float, int) {});
    add_and_hide(scores, add_staged);
  }

  /// Replaces what dropout drops by `other(r, c)`.
  template <class Other>
  CUTLASS_DEVICE void drop(Scores& values, Other other) const {
    if (drops()) replace_unless(values, kept_, other);
  }

  /// Zeroes it in an `Operand`.
  template <class Rounded>
  CUTLASS_DEVICE void drop(Rounded& operand) const {
    if (drops()) zero_unless(operand, kept_);
  }

  /// Adds a bias that is not staged. Takes any strides, element by element.
  template <class Stored>
  CUTLASS_DEVICE void add_bias(Scores& scores) const {
    const ScoreStrides& strides = scoring_.bias.strides;
    const Stored* const own = static_cast<const Stored*>(scoring_.bias.data) +
                              head_offset(strides, work_.outer, work_.batch, head());
    if constexpr (kHurriesBias) {
      const uintptr_t starts = reinterpret_cast<uintptr_t>(own) | strides.query * sizeof(Stored);
      if (strides.key == 1 && (kOwnsKeys || starts % (2 * sizeof(Stored)) == 0) &&
          !step_.is(Step::kEdge) && first_row() + kWarpRows <= work_.visibility.rows)
        return add_whole_bias(scores, own);
    }
    const Lane lane;
    const LaneBits exists = within_edges();
    const int64_t next = offset_in_head(strides, kOwner, 0, 1);
    auto values = by_row(scores);
    unroll<kLaneRows>([&](int r) {
      const Stored* address = own + offset_in_head(strides, kOwner, first_row() + lane.row(r),
                                                   step_.column() + lane.column(0));
      unroll<kLaneColumns>([&](int c) {
        const float bias = exists[r] & 1u << c ? load_as_float(address) : 0;
        values(r, c) = fmaf(values(r, c), scoring_.before_sum, bias);
        address += c % 2 ? 7 * next : next;
        asm volatile("" : "+l"(address));  // Or all addresses are worked out first, and spill.
      });
    });
  }

 private:
  CUTLASS_DEVICE int first_row() const { return work_.first_row + row_; }
  CUTLASS_DEVICE int head() const { return kOwnsKeys ? work_.column_head + repeat_ : work_.head; }

  /// For a tile with no edge, and adjacent keys. Rows of queries are read in aligned pairs.
  template <class Stored>
  CUTLASS_DEVICE void add_whole_bias(Scores& scores, const Stored* of_head) const {
    const Lane lane;
    const int64_t pitch = scoring_.bias.strides.query;
    const int row = first_row() + lane.row(0), column = step_.column() + lane.column(0);
    const auto add = [&](int r, int c, float bias) {
      by_row(scores)(r, c) = fmaf(by_row(scores)(r, c), scoring_.before_sum, bias);
    };
    if constexpr (kOwnsKeys) {
      const Stored* address = of_head + column * pitch + row;
      unroll<kLaneColumns>([&](int c) {
        unroll<kLaneRows>([&](int r) { add(r, c, load_as_float(address + 8 * r)); });
        address += c % 2 ? 7 * pitch : pitch;
        asm volatile("" : "+l"(address));
      });
    } else {
      unroll<kLaneRows>([&](int r) {
        const Stored* const address = of_head + (row + 8 * r) * pitch + column;
        unroll<kLaneColumns / 2>([&](int i) {
          const float2 pair = load_as_floats(address + 8 * i);
          add(r, 2 * i, pair.x);
          add(r, 2 * i + 1, pair.y);
        });
      });
    }
  }

  CUTLASS_DEVICE LaneBits within_edges() const {
    const Lane lane;
    const auto before = [&](int column) {
      const int offset = max(column - step_.column() - lane.column(0), 0);
      return __funnelshift_lc(~0u, 0u, offset / 8 * 2 + min(offset % 8, 2));
    };
    LaneBits bits;
    unroll<kLaneRows>([&](int r) {
      const Span seen = work_.visibility.seen_by_any(first_row() + lane.row(r));
      bits[r] = before(seen.end) & ~before(seen.begin);
    });
    return bits;
  }

  CUTLASS_DEVICE void keep(LaneBits bits) {
    unroll<kLaneRows>([&](int r) { visible_[r] &= bits[r]; });
  }

  /// No tile touches more than two cells.
  CUTLASS_DEVICE void apply_map() {
    const CellMap& map = scoring_.masks.map;
    const unsigned row = first_row(), column = step_.column();
    constexpr int kCells = kCell % kColumns == 0 ? 1 : 2;
    int words[2] = {};
    unroll<kCells>([&](int i) {
      const int across = column / kCell + i, down = row / kCell;
      words[i] = __ldg(map.cells + map.index(work_, head(), kOwnsKeys ? across : down,
                                             kOwnsKeys ? down : across));
    });
    const uint32_t* const own_words =
        map.bitmaps + ((kOwnsKeys ? kBitmapWords : 0) - 2 * kBitmapWords +
                       int(row % kCell / kWarpRows * 32 + Lane().index));
    static_assert(TileMap::kEmpty == 0 && TileMap::kFull == ~0, "these cells are their own words");
    unroll<kCells>([&](int i) {
      if (words[i] > 0) words[i] = __ldg(own_words + int64_t{words[i]} * (2 * kBitmapWords));
    });
    const int shift = kColumns % kCell == 0 ? 0 : column % kCell / 4;
    keep({__byte_perm(words[0], words[1], 0x5410) >> shift,
          __byte_perm(words[0], words[1], 0x7632) >> shift});
  }

  CUTLASS_DEVICE void apply_segments() {
    const Masks& masks = scoring_.masks;
    const int64_t* const rows =
        of_item(kOwnsKeys ? masks.kv_segment_ids : masks.q_segment_ids, work_.item);
    const int64_t* const columns =
        of_item(kOwnsKeys ? masks.q_segment_ids : masks.kv_segment_ids, work_.item);
    // Past an end, the last id stands in. Those scores are hidden anyway.
    const auto id = [](const int64_t* ids, int index, int size) {
      return ids[max(min(index, size - 1), 0)];
    };
    const Lane lane;
    const Visibility& sizes = work_.visibility;
    const PerRow<int64_t> own{id(rows, first_row() + lane.row(0), sizes.rows),
                              id(rows, first_row() + lane.row(1), sizes.rows)};
#pragma unroll 4
    for (int c = 0; c < kLaneColumns; ++c) {
      const int64_t other = id(columns, step_.column() + lane.column(c), sizes.columns);
      unroll<kLaneRows>([&](int r) { visible_[r] &= ~(uint32_t{other != own[r]} << c); });
    }
  }

  CUTLASS_DEVICE void draw() {
    using Stream = Dropout::Stream;
    constexpr uint32_t kRowStep = kOwnsKeys ? Dropout::kKeyStep : Dropout::kQueryStep;
    constexpr uint32_t kColumnStep = kOwnsKeys ? Dropout::kQueryStep : Dropout::kKeyStep;
    const Lane lane;
    Stream stream = Dropout::stream(work_, head());
    stream.start += Stream::rank(first_row() + lane.row(0)) * kRowStep +
                    Stream::rank(step_.column() + lane.column(0)) * kColumnStep;
    kept_ = {};
    unroll<kLaneColumns>([&](int i) {
      const int c = kLaneColumns - 1 - i;
      const uint32_t hash = stream.hash((c / 4 * 8 + c % 2) * kColumnStep);
      unroll<kLaneRows>([&](int r) {
        const uint32_t draw =
            kOwnsKeys ? Stream::draw(hash, c & 2, r) : Stream::draw(hash, r, c & 2);
        // The carry is shifted in.
        asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }"
            : "+r"(kept_[r])
            : "r"(draw), "r"(scoring_.dropout.threshold));
      });
    });
  }

  CUTLASS_DEVICE void add_alibi(Scores& scores) const {
    const float slope = of_item(scoring_.slopes, work_.item)[head()];
    const auto distance = distances(work_, first_row(), step_.column());
    map_elements(scores,
                 [&](float score, int r, int c) { return fmaf(-slope, distance(r, c), score); });
  }

  const Scoring& scoring_;
  const Work& work_;
  Step step_;
  int repeat_, row_;
  LaneBits visible_, kept_;
};

}  // namespace fused_mha
