// Attention over lists of entries, on any GPU: one kernel for forward, for dQ, and for dK and dV.
//
// A group of lanes owns one row of one head, a query or a key, and gathers the rows of the other
// side that it is paired with. Memory bounds that, so the arithmetic is plain float32. No two
// groups write to one place, and the pieces of a hub row are added in their order.
#pragma once

#include "core/entry.cuh"
#include "core/launch.h"
#include "core/results.cuh"
#include "sparse/arguments.h"

namespace fused_mha::sparse {

template <class Element, const Tiling& kTiling>
class Gatherer {
  static constexpr bool kIsForward = kTiling.pass == Pass::kOut;
  static constexpr bool kOwnsKeys = kTiling.owner() == Owner::kKeys;
  /// The plain variant has no option but a scale, and whole lanes of channels.
  static constexpr bool kIsAny = kTiling.variant == Variant::kAny;
  static constexpr int kSpan = 32 * kLaneChannels, kSpans = kTiling.head_size / kSpan;
  /// 128 bytes for each lane are enough to keep L2 busy.
  static constexpr int kAtOnce = 8 / sizeof(Element) / kSpans;

  using Source = portable::Source;
  using Row = cute::array<Channels, kSpans>;
  using StoredRow = cute::array<StoredChannels<Element>, kSpans>;

  struct alignas(16) Sums {
    /// In forward, the peak and the total. For dQ, the terms of `RowSums`.
    float numbers[4];
    Row rows[kOwnsKeys ? 2 : 1];  ///< The output, dQ, or dK and dV.
  };
  static_assert(sizeof(Sums) == floats_per_lane(kTiling) * sizeof(float));

 public:
  static constexpr int kBlocks = kTiling.blocks;

  using Arguments =
      std::conditional_t<kIsForward, ForwardArguments<Source>, BackwardArguments<Source>>;

  CUTLASS_DEVICE Gatherer(const Arguments& arguments, const Gather& gather)
      : arguments_(arguments),
        gather_(gather),
        lane_(threadIdx.x & ((1 << gather.lane_bits) - 1)) {}

  CUTLASS_DEVICE void run() {
    const Scheduler& scheduler = arguments_.scheduler;
    const Grid::Task task =
        gather_.grid.task(blockIdx.x, threadIdx.x >> gather_.lane_bits, gather_.lane_bits);
    const bool exists = task.index < gather_.grid.tasks, is_piece = gather_.is_for_pieces;
    const int repeats = kOwnsKeys && !is_piece ? scheduler.repeats(Owner::kKeys) : 1;
    scheduler.describe(Owner::kQueries, task.item, task.head * repeats, 0, work_);
    if (kIsAny) arguments_.scoring.dropout.seed(work_);

    Sums sums = empty_sums();
    row_ = exists ? task.index : 0;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      head_ = work_.head + repeat;
      Span pieces{};
      Cuts::Range range;
      if (exists)
        range = is_piece ? cuts().of_piece(task.index, row_) : cuts().of_row(row_, pieces);
      if (is_piece && !__any_sync(kWholeWarp, range.count > 0)) return;
      if (repeat == 0) load_owned();
      if constexpr (sizeof(Element) == 4) {
        // One long sum would round more than the inputs do.
        constexpr int kTerms = 64;
        for (int first = 0; __any_sync(kWholeWarp, first < range.count); first += kTerms) {
          Sums part = empty_sums();
          add_entries({range.begin + first, min(range.count - first, kTerms)}, part);
          merge(part, sums);
        }
      } else {
        add_entries(range, sums);
      }
      for (int piece = pieces.begin; piece < pieces.end; ++piece) merge(partial(piece), sums);
    }
    if (exists && is_piece) partial(task.index) = sums;
    if (exists && !is_piece) store(sums);
  }

 private:
  CUTLASS_DEVICE static Sums empty_sums() { return {{kIsForward ? -INFINITY : 0}}; }

  CUTLASS_DEVICE const Sequences& sequences() const { return arguments_.scheduler.sequences; }

  CUTLASS_DEVICE Cuts cuts() const {
    const EntryLists& lists = gather_.lists;
    const int queries = sequences().queries.size;
    return {gather_,
            lists.offsets + head_offset(lists.strides, work_.outer, work_.batch, head_) +
                (kOwnsKeys ? queries + 1 : 0),
            kOwnsKeys ? sequences().keys.size : queries};
  }

  CUTLASS_DEVICE Sums& partial(int piece) const {
    const int64_t unit = arguments_.scheduler.query_unit(work_.item, head_);
    return reinterpret_cast<Sums*>(
        gather_.partials)[((unit * gather_.pieces + piece) << gather_.lane_bits) + lane_];
  }

  /// Of the first query of this head. Those of the next are `heads()` on.
  CUTLASS_DEVICE float4* by_query() const {
    return gather_.by_query + int64_t{work_.item} * sequences().queries.size * heads() + head_;
  }
  CUTLASS_DEVICE int heads() const { return arguments_.scheduler.query_unit(1, 0); }

  CUTLASS_DEVICE int64_t statistic() const {
    return arguments_.first_statistic(work_, head_) + row_;
  }

  /// This lane's channels of one head's rows.
  struct Rows {
    const Element* data;
    const Source& source;
    int channels;

    CUTLASS_DEVICE StoredRow load(int row, bool exists) const {
      StoredRow loaded;
      unroll<kSpans>([&](int i) {
        const int count = exists ? channels - i * kSpan : 0;
        loaded[i].load(data + row * source.view.strides.row + i * kSpan, kIsAny      ? count
                                                                         : count > 0 ? kLaneChannels
                                                                                     : 0);
      });
      return loaded;
    }
  };

  CUTLASS_DEVICE Rows rows_of(const Source& source, bool has_keys) const {
    const int head = has_keys ? work_.column_head : head_, first = lane_ * kLaneChannels;
    return {row_address<const Element>(source.view, work_.outer, work_.batch, head, 0) + first,
            source, source.channels - first};
  }

  CUTLASS_DEVICE static Row widen(const StoredRow& stored) {
    Row row;
    unroll<kSpans>([&](int i) { row[i] = stored[i].widened(); });
    return row;
  }

  CUTLASS_DEVICE void load_owned() {
    const bool is_real = row_ < (kOwnsKeys ? work_.visibility.columns : work_.visibility.rows);
    if constexpr (kIsForward) {
      owned_ = widen(rows_of(arguments_.q, false).load(row_, is_real));
    } else {
      owned_ = widen(rows_of(arguments_.owned, kOwnsKeys).load(row_, is_real));
      owned_value_ = widen(rows_of(arguments_.owned_value, kOwnsKeys).load(row_, is_real));
      if constexpr (!kOwnsKeys) {
        const float2 lse = arguments_.statistics.exact_lse[statistic()];
        own_statistics_ = {lse.x, lse.y, arguments_.statistics.minus_delta[statistic()]};
      }
    }
  }

  CUTLASS_DEVICE static float dot(const Row& a, const StoredRow& stored) {
    const Row b = widen(stored);
    float sum = 0;
    unroll<kSpans * kLaneChannels>(
        [&](int i) { sum = fmaf(a[i / 8][i % 8], b[i / 8][i % 8], sum); });
    return sum;
  }

  CUTLASS_DEVICE static void add_times(Row& sum, float factor, const Row& row) {
    unroll<kSpans * kLaneChannels>(
        [&](int i) { sum[i / 8][i % 8] = fmaf(factor, row[i / 8][i % 8], sum[i / 8][i % 8]); });
  }

  /// Raises forward's peak. Returns what to subtract from a logit.
  CUTLASS_DEVICE static float raise_peak(Sums& sums, float logit) {
    const float peak = fmaxf(sums.numbers[0], logit), factor = exp(sums.numbers[0] - or_zero(peak));
    sums.numbers[0] = peak;
    sums.numbers[1] *= factor;
    unroll<kSpans * kLaneChannels>([&](int i) { sums.rows[0][i / 8][i % 8] *= factor; });
    return or_zero(peak);
  }

  CUTLASS_DEVICE static float exp(float x) { return fast_exp2(x * kLog2E); }

  CUTLASS_DEVICE static void merge(const Sums part, Sums& sums) {
    const float factor = kIsForward ? exp(part.numbers[0] - raise_peak(sums, part.numbers[0])) : 1;
    for (int i = kIsForward; i < 3; ++i) sums.numbers[i] += factor * part.numbers[i];
    unroll<1 + kOwnsKeys>([&](int i) { add_times(sums.rows[i], factor, part.rows[i]); });
  }

  CUTLASS_DEVICE void add_entries(Cuts::Range range, Sums& sums) const {
    const auto sources = [&] {
      if constexpr (kIsForward) {
        return cute::array<const Source*, 2>{&arguments_.k, &arguments_.v};
      } else {
        return cute::array<const Source*, 2>{&arguments_.streamed, &arguments_.streamed_value};
      }
    }();
    const Rows streamed = rows_of(*sources[0], !kOwnsKeys),
               streamed_value = rows_of(*sources[1], !kOwnsKeys);
    const unsigned columns = kOwnsKeys ? sequences().queries.size : sequences().keys.size;
    const int* const list = (kOwnsKeys ? gather_.lists.queries : gather_.lists.keys) + range.begin;
    int ahead[kAtOnce];
    const auto look_ahead = [&](int first) {
      unroll<kAtOnce>(
          [&](int i) { ahead[i] = first + i < range.count ? __ldg(list + first + i) : -1; });
    };
    look_ahead(0);

    for (int first = 0; __any_sync(kWholeWarp, first < range.count); first += kAtOnce) {
      int others[kAtOnce];
      uint32_t visible = 0;
      unroll<kAtOnce>([&](int i) {
        others[i] = ahead[i];
        visible |= uint32_t{unsigned(ahead[i]) < columns} << i;
      });
      const auto scorer =
          entry_scorer<Element, kAtOnce>(arguments_.scoring, gather_.mask, work_, [&](int i) {
            return Entry{head_, kOwnsKeys ? others[i] : row_, kOwnsKeys ? row_ : others[i]};
          });
      if (kIsAny) visible = scorer.unmasked(visible & scorer.within_edges());
      const auto is_visible = [&](int i) -> bool { return visible & 1u << i; };

      StoredRow rows[kAtOnce], values[kAtOnce];
      [[maybe_unused]] float4 statistics[kAtOnce];
      unroll<kAtOnce>([&](int i) {
        rows[i] = streamed.load(ahead[i], is_visible(i));
        values[i] = streamed_value.load(ahead[i], is_visible(i));
        statistics[i] = !kOwnsKeys      ? own_statistics_
                        : is_visible(i) ? __ldg(by_query() + int64_t{ahead[i]} * heads())
                                        : float4{};
      });
      look_ahead(first + kAtOnce);

      float dots[kIsForward ? 1 : 2][kAtOnce];
      unroll<kAtOnce>([&](int i) {
        dots[0][i] = dot(owned_, rows[i]);
        if constexpr (!kIsForward) dots[1][i] = dot(owned_value_, values[i]);
      });
      for (int distance = 1; distance < 1 << gather_.lane_bits; distance *= 2) {
        for (auto& each : dots)
          unroll<kAtOnce>(
              [&](int i) { each[i] += __shfl_xor_sync(kWholeWarp, each[i], distance); });
      }

      float (&logits)[kAtOnce] = dots[0], slopes[kAtOnce], peak = -INFINITY;
      unroll<kAtOnce>([&](int i) { slopes[i] = 1; });
      scorer.template score<kIsAny>([&](int i) -> float& { return logits[i]; }, visible,
                                    [&](float slope, int i) { slopes[i] = slope; });
      unroll<kAtOnce>([&](int i) { peak = fmaxf(peak, logits[i]); });
      if (kIsForward) peak = raise_peak(sums, peak);
      const uint32_t kept = kIsAny ? scorer.kept() : ~0u;
      unroll<kAtOnce>([&](int i) {
        const bool is_dropped = !(kept & 1u << i);
        if constexpr (kIsForward) {
          const float weight = exp(logits[i] - peak);
          sums.numbers[1] += weight;
          add_times(sums.rows[0], is_dropped ? 0 : weight, widen(values[i]));
        } else {
          const float x = logits[i] - statistics[i].x - statistics[i].y;
          const float probability = exp(x > 0 ? 0 : x);
          const float grad_score =
              is_visible(i) ? probability * ((is_dropped ? 0 : dots[1][i]) + statistics[i].z) : 0;
          add_times(sums.rows[0], grad_score * slopes[i], widen(rows[i]));
          if constexpr (kOwnsKeys) {
            add_times(sums.rows[1], is_dropped ? 0 : probability, widen(values[i]));
          } else if constexpr (kIsAny) {
            const float distance = scorer.distance(i);
            sums.numbers[RowSums::kGradScores] += grad_score;
            sums.numbers[RowSums::kGradScoresByDistance] += grad_score * distance;
            sums.numbers[RowSums::kProbabilitiesByDistance] += probability * distance;
            if (first + i < range.count) store_grad_bias(range.begin + first + i, grad_score);
          }
        }
      });
    }
  }

  CUTLASS_DEVICE void store_grad_bias(int64_t entry, float grad_score) const {
    const BiasGradient& to = gather_.grad_bias;
    if (!to.data || lane_ != 0) return;
    static_cast<float*>(to.data)[head_offset(to.strides, work_.outer, work_.batch, head_) +
                                 entry * to.strides.key] =
        grad_score * arguments_.scoring.dropout.gain;
  }

  CUTLASS_DEVICE void store_row(const Row& row, float factor, const Destination& to) const {
    const int head = kOwnsKeys ? work_.column_head : head_;
    Element* const start = row_address<Element>(to.view, work_.outer, work_.batch, head, row_);
    unroll<kSpans>([&](int i) {
      store_channels(row[i], factor, to, start, i * kSpan + lane_ * kLaneChannels);
    });
  }

  CUTLASS_DEVICE void store(const Sums& sums) const {
    if constexpr (kIsForward) {
      const float factor =
          close_row(arguments_, work_, head_, row_, sums.numbers[0], sums.numbers[1], lane_ == 0);
      store_row(factor == 0 ? Row{} : sums.rows[0], factor, arguments_.out);
    } else {
      store_row(sums.rows[0], arguments_.grad_owned.factor, arguments_.grad_owned.destination);
      if constexpr (kOwnsKeys) {
        store_row(sums.rows[1], arguments_.grad_v.factor, arguments_.grad_v.destination);
      } else if (lane_ == 0) {
        by_query()[int64_t{row_} * heads()] = own_statistics_;
        unroll<kIsAny * RowSums::kTerms>([&](int term) {
          if (term < arguments_.row_sums.terms)
            arguments_.row_sums.of(term, 0)[statistic()] = sums.numbers[term];
        });
      }
    }
  }

  const Arguments& arguments_;
  const Gather& gather_;
  const int lane_;
  Work work_;
  int head_;  ///< Of queries.
  int row_;
  Row owned_, owned_value_;
  float4 own_statistics_{};
};

template <class Block>
__global__ void __launch_bounds__(kThreads, Block::kBlocks)
    gather_kernel(const typename Block::Arguments arguments, const Gather gather) {
  await_earlier_kernels();
  Block(arguments, gather).run();
}

}  // namespace fused_mha::sparse
