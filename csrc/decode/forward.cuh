// Attention forward for few queries, or over pages. See `decode/arguments.h`.
//
// All threads load. Tiles of K and V take turns in one ring of slots, and a barrier comes before
// each. A warp owns 16 rows. If a tile has no more, each warp takes a quarter of its keys instead,
// since one alone falls behind memory, and the first warp adds up their results.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cute/arch/copy_sm80.hpp>

#include "core/entry.cuh"
#include "core/launch.h"
#include "core/require.cuh"
#include "core/results.cuh"
#include "decode/arguments.h"

namespace fused_mha::decode {

template <class Arch, const Tiling& kTiling>
class Forward {
  using Element = typename Arch::Element;
  using Stored = typename Arch::Stored;
  using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  static constexpr int kRows = kTiling.rows, kColumns = kTiling.columns, kSlots = kTiling.slots;
  static constexpr int kChannels = kTiling.head_size, kWarps = kThreads / 32;
  /// The plain variant takes only a scale, edges and sinks.
  static constexpr bool kIsAny = kTiling.variant == Variant::kAny;
  static constexpr bool kSharesKeys = Arch::kChains && kRows == kNarrowRows;
  static constexpr int kOwnColumns = kSharesKeys ? kColumns / kWarps : kColumns;
  static_assert(kTiling.value_size == kChannels && (kSlots > 1) == Arch::kAsyncLoads);

  template <int kHeight>
  using Tile = std::conditional_t<Arch::kChains, SwizzledTile<Stored, kHeight, kChannels>,
                                  PaddedTile<Stored, kHeight, kChannels>>;

 public:
  static constexpr int kBlocks = kTiling.blocks;

  using Arguments = ForwardArguments<portable::Source>;

  struct Shared {
    Tile<kRows> q;
    Tile<kColumns> slots[kSlots];
    PaddedTile<Stored, Arch::kChains ? 1 : kRows, Arch::kChains ? 0 : kColumns> weights;
    typename Scan::TempStorage scan;
    int64_t first_step;  ///< Within the first item.
    int first_item;
    int turn;  ///< Blocks that share a multiprocessor should not compute on the same quarter of it.
    ItemWork item;  ///< Here, since accumulators need the registers.
  };

  CUTLASS_DEVICE Forward(const Arguments& arguments, const Decode& decode, Shared& shared)
      : arguments_(arguments),
        decode_(decode),
        shared_(shared),
        warp_(cutlass::canonical_warp_idx_sync()) {
    team_ = decode.kv_heads.divmod(kv_head_, blockIdx.x);
  }

  CUTLASS_DEVICE void run() {
    int item;
    int64_t step, left;
    const int64_t share = find_share(item, step, left);
    if (threadIdx.x == 0) shared_.turn = hardware_warp() / kWarps;
    Handover handover{};
    while (left > 0) {
      __syncthreads();
      if (threadIdx.x == 0) {
        shared_.item = item_work(item);
        if (kIsAny) arguments_.scoring.dropout.seed(shared_.item.work);
      }
      __syncthreads();
      const ItemWork& own = shared_.item;
      for (int unit = step ? step / own.steps_each : 0; unit < own.units && left > 0; ++unit) {
        const int first = step - int64_t{unit} * own.steps_each;
        const int count = cutlass::const_min(left, int64_t{own.steps_each - first});
        const int begin = own.keys.begin + first * kColumns;
        attend(own.work, unit * kRows, {begin, begin + count * kColumns}, first == 0,
               count == own.steps_each);
        if (first == 0 && count < own.steps_each)
          handover = {static_cast<int>(blockIdx.x), item, unit * kRows,
                      static_cast<int>((own.steps_each - count - 1) / share) + 2};
        if (first == 0 && decode_.hands_over_by_item && threadIdx.x == 0)
          decode_.handovers[item * decode_.kv_heads.divisor + kv_head_] = handover;
        step += count;
        left -= count;
      }
      ++item;
      step = 0;
    }
    if (!decode_.hands_over_by_item && decode_.handover_count && threadIdx.x == 0)
      decode_.handovers[blockIdx.x] = handover;
  }

 private:
  CUTLASS_DEVICE static int hardware_warp() {
    int warp;
    asm volatile("mov.u32 %0, %%warpid;" : "=r"(warp));
    return warp;
  }

  CUTLASS_DEVICE ItemWork item_work(int item) const {
    return {arguments_.scheduler, item, kRows, kColumns};
  }

  /// Finds where this team starts, and how many steps it has `left`. Returns the size of a share.
  CUTLASS_DEVICE int64_t find_share(int& item, int64_t& step, int64_t& left) const {
    const int items = ItemWork::count(arguments_.scheduler),
              each = cutlass::ceil_div(items, kThreads);
    const int first = min(threadIdx.x * each, items), end = min(first + each, items);
    int64_t own = 0, before, total = items * decode_.steps_per_item;
    if (!decode_.steps_per_item) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = first; i < end; ++i) own += item_work(i).steps();
      Scan(shared_.scan).ExclusiveSum(own, before, total);
    }
    const int64_t share = decode_.share ? decode_.share : (total - 1) / decode_.teams + 1,
                  start = share * team_;
    left = cutlass::const_min(share, total - start);
    if (decode_.steps_per_item) {
      item = start / decode_.steps_per_item;
      step = start - item * decode_.steps_per_item;
      return share;
    }
    if (before <= start && start < before + own) {
      int found = first;
      for (; found + 1 < end && before + item_work(found).steps() <= start; ++found)
        before += item_work(found).steps();
      shared_.first_item = found;
      shared_.first_step = start - before;
    }
    __syncthreads();
    item = shared_.first_item;
    step = shared_.first_step;
    return share;
  }

  /// Lanes lie along a row, and a pass of all threads moves so many whole rows.
  static constexpr int kLaneElements =
      Arch::kAsyncLoads ? kRunBytes / sizeof(Element) : kLaneChannels;
  static constexpr int kRowLanes = kChannels / kLaneElements, kWarpPassRows = 32 / kRowLanes;
  static constexpr int kPassRows = kWarps * kWarpPassRows;

  /// Of the rows that a warp loads, each lane finds the address of one.
  template <int kHeight>
  CUTLASS_DEVICE int row_to_find() const {
    const unsigned index = threadIdx.x % (kHeight / kWarps);
    return index / kWarpPassRows * kPassRows + warp_ * kWarpPassRows + index % kWarpPassRows;
  }

  /// `start` is that address, or null for zeros.
  template <int kHeight>
  CUTLASS_DEVICE void load(Tile<kHeight>& tile, const Element* start, int channels) const {
    constexpr int kPasses = kHeight / kPassRows;
    const unsigned thread = threadIdx.x, channel = thread % kRowLanes * kLaneElements;
    const int count = min(max(channels - int(channel), 0), kLaneElements);
    const auto row_of = [&](int pass) {
      return reinterpret_cast<const Element*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(start),
                      pass * kWarpPassRows + thread % 32 / kRowLanes));
    };
    const auto place = [&](int pass) {
      return tile.at(thread / kRowLanes + pass * kPassRows, channel);
    };
    if constexpr (!Arch::kAsyncLoads) {
      constexpr int kRuns = sizeof(Element) / 2;
      StoredChannels<Element> staged[kPasses];
      unroll<kPasses>([&](int pass) {
        const Element* const row = row_of(pass);
        staged[pass].load(row + channel, row ? count : 0);
      });
      unroll<kPasses * kRuns>([&](int i) {
        store_run<Element>(staged[i / kRuns].runs[i % kRuns], place(i / kRuns) + i % kRuns * 4);
      });
    } else if (channels % kLaneElements == 0) {
      unroll<kPasses>([&](int pass) {
        const Element* const row = row_of(pass);
        copy_run_async_if(row && count, row + channel, place(pass));
      });
    } else {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const Element* const row = row_of(pass);
        copy_run_async(row + channel, place(pass), row ? count * sizeof(Element) : 0);
      }
    }
  }

  CUTLASS_DEVICE int own_key(int first) const { return first + row_to_find<kColumns>(); }

  /// Entries of the table past `end` may hold anything, and are not read.
  CUTLASS_DEVICE int64_t page_of(const Work& work, int key, int end) const {
    const Pages& pages = decode_.pages;
    if (!pages.table.data || key >= end) return 0;
    const int64_t index = work.item * pages.item_stride + decode_.page_size.div(key);
    return pages.table.is_int64 ? static_cast<const int64_t*>(pages.table.data)[index]
                                : static_cast<const int32_t*>(pages.table.data)[index];
  }

  CUTLASS_DEVICE const Element* key_address(const Input& from, const Work& work, int key,
                                            int64_t page) const {
    if (!decode_.pages.table.data)
      return row_address<const Element>(from, work.outer, work.batch, kv_head_,
                                        work.column_offset + key);
    return row_address<const Element>(from, 0, page, kv_head_, decode_.page_size.rem(key));
  }

  /// The head and the query of a row.
  CUTLASS_DEVICE Entry entry_of(int row) const {
    Entry entry{};
    entry.query = decode_.group.divmod(entry.head, row);
    entry.head += kv_head_ * decode_.group.divisor;
    return entry;
  }

  /// For some `keys` of the unit from `first_row` on.
  CUTLASS_DEVICE void attend(const Work& work, int first_row, Span keys, bool begins,
                             bool is_whole) const {
    const Visibility& visibility = work.visibility;
    const int first_query = entry_of(first_row).query,
              queries = entry_of(first_row + kRows - 1).query + 1 - first_query;
    const Span seen = visibility.seen_by_any(first_query, queries);
    // Whole steps are skipped, so that no tile reaches into another team's share.
    keys = {keys.begin + max(seen.begin - keys.begin, 0) / kColumns * kColumns,
            min(keys.end, seen.end)};
    const int tiles =
        keys.end > keys.begin ? 2 * cutlass::ceil_div(keys.end - keys.begin, kColumns) : 0;

    // Tile `2i` is K's of step `i`, and the next is V's. The page of a step is fetched a step
    // early.
    int64_t page = page_of(work, own_key(keys.begin), keys.end);
    const auto request = [&](int tile, int slot) {
      if (tile < tiles) {
        const portable::Source& from = tile % 2 ? arguments_.v : arguments_.k;
        const int key = own_key(keys.begin + tile / 2 * kColumns);
        const bool exists = key < keys.end;
        require(!exists || !decode_.pages.table.data || uint64_t(page) < decode_.pages.count,
                "0 <= page_table < number of pages");
        const Element* const start = exists ? key_address(from.view, work, key, page) : nullptr;
        if (tile % 2) page = page_of(work, key + kColumns, keys.end);
        load<kColumns>(shared_.slots[slot], start, from.channels);
      }
      if constexpr (Arch::kAsyncLoads) cute::cp_async_fence();
    };
    int slot = kSlots - 1;
    const auto receive = [&](int tile) -> const Tile<kColumns>& {
      if constexpr (Arch::kAsyncLoads) cute::cp_async_wait<kSlots - 2>();
      __syncthreads();
      request(tile + kSlots - 1, slot);
      if constexpr (!Arch::kAsyncLoads) __syncthreads();
      slot = slot + 1 == kSlots ? 0 : slot + 1;
      return shared_.slots[slot];
    };

    __syncthreads();
    if (tiles > 0) {
      const Entry loaded = entry_of(first_row + row_to_find<kRows>());
      const Element* const query = row_address<const Element>(
          arguments_.q.view, work.outer, work.batch, loaded.head, work.row_offset + loaded.query);
      load<kRows>(shared_.q, loaded.query < visibility.rows ? query : nullptr,
                  arguments_.q.channels);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int tile = 0; tile < kSlots - 1; ++tile) request(tile, tile);
    }

    const int own_row = kSharesKeys ? 0 : (warp_ + shared_.turn) % kWarps * kWarpRows;
    const int own_column = kSharesKeys ? warp_ * kOwnColumns : 0;
    const bool computes = own_row < kRows && entry_of(first_row + own_row).query < work.stored_rows;
    PerRow<Entry> rows;
    unroll<kLaneRows>([&](int r) { rows[r] = entry_of(first_row + own_row + lane_row(r)); });
    // Padding takes the place of the last query, so that only real rows decide what is masked.
    PerRow<int> stand_ins{min(rows[0].query, visibility.rows - 1),
                          min(rows[1].query, visibility.rows - 1)};
    const Span full = visibility.seen_by_all(stand_ins[0], stand_ins[1] + 1 - stand_ins[0]);
    WarpSums<kWarpRows, kChannels> output;
    set_zero(output);
    OnlineSoftmax softmax;
    softmax.begin_empty();

    for (int tile = 0; tile < tiles; tile += 2) {
      const int column = keys.begin + tile / 2 * kColumns + own_column,
                first_key = column + 2 * quad_lane();
      cute::array<Operand<Stored, kOwnColumns>, 1> weights;
      const auto& k = receive(tile);
      if (computes) {
        constexpr int kLaneColumns = kOwnColumns / 4;
        // Or each option's addresses are worked out before the loop, and spill.
        unroll<kLaneRows>([&](int r) {
          asm volatile("" : "+r"(rows[r].head), "+r"(stand_ins[r]));
        });
        const auto scorer = entry_scorer<Element, 2 * kLaneColumns>(
            arguments_.scoring, decode_.mask, work, [&](int i) {
              const int r = i / kLaneColumns, c = i % kLaneColumns;
              return Entry{r ? rows[1].head : rows[0].head, r ? stand_ins[1] : stand_ins[0],
                           first_key + c / 2 * 8 + c % 2};
            });
        uint32_t visible = is_partial(column, kOwnColumns, full) ? scorer.within_edges() : ~0u;
        if (kIsAny) visible = scorer.unmasked(visible);
        WarpSums<kWarpRows, kOwnColumns> scores;
        set_zero(scores);
        Arch::template multiply<kChannels, kOwnColumns>(shared_.q.from(own_row), k.from(own_column),
                                                        scores);
        scorer.template score<kIsAny>(
            [&](int i) -> float& { return by_row(scores[0])(i / kLaneColumns, i % kLaneColumns); },
            visible, [](float, int) {});
        softmax.weigh_next(scores[0], weights[0], output[0], Scale{});
        if (kIsAny && arguments_.scoring.dropout.is_on()) {
          const uint32_t kept = scorer.kept();
          zero_unless(weights[0], {kept, kept >> kLaneColumns});
        }
        if constexpr (!Arch::kChains) share(weights[0], shared_.weights, own_row, 0);
      }
      const auto& v = receive(tile + 1);
      if (!computes) continue;
      constexpr int kChunk = 64;
      unroll<kChannels / kChunk>([&](int chunk) {
        const auto add = [&](const auto& left) {
          Arch::template multiply<kOwnColumns, kChunk>(
              left, v.transposed_from(chunk * kChunk, own_column), output, chunk * kChunk);
        };
        if constexpr (Arch::kChains) {
          add(weights);
        } else {
          add(shared_.weights.from(own_row));
        }
      });
    }
    if (!computes) return;

    RowTotals totals = softmax.totals(Scale{});
    if constexpr (kSharesKeys) {
      add_up_warps(output[0], totals);
      if (warp_ > 0) return;
    }
    unroll<kLaneRows>([&](int r) {
      const bool exists = rows[r].query < work.stored_rows;
      if (is_whole) {
        const float factor = close_row(arguments_, work, rows[r].head, rows[r].query,
                                       totals.peak[r], totals.sum[r], quad_lane() == 0);
        const Destination& to = arguments_.out;
        Element* const start = row_address<Element>(to.view, work.outer, work.batch, rows[r].head,
                                                    work.row_offset + rows[r].query);
        for_each_run(output[0], r, exists, [&](const Channels& values, int channel) {
          store_channels(factor == 0 ? Channels{} : values, factor, to, start, channel);
        });
      } else {
        float* const line = decode_.partial(blockIdx.x, begins, own_row + lane_row(r));
        const Destination to{{}, decode_.line - Decode::kLineTail, true};
        for_each_run(output[0], r, exists, [&](const Channels& values, int channel) {
          store_channels(values, 1, to, line, channel);
        });
        if (exists && quad_lane() == 0)
          reinterpret_cast<float2&>(line[to.channels]) = {totals.peak[r], totals.sum[r]};
      }
    });
  }

  /// Into the first. No load is under way any more, so the slots can hold the others' results.
  CUTLASS_DEVICE void add_up_warps(Accumulator<kChannels>& output, RowTotals& totals) const {
    struct Result {
      alignas(16) float output[kWarpRows * kChannels];
      RowTotals totals[32];
    };
    static_assert(kWarps * sizeof(Result) <= sizeof(shared_.slots));
    Result* const results = reinterpret_cast<Result*>(shared_.slots);
    __syncthreads();
    results[warp_].totals[lane_index()] = totals;
    __syncthreads();
    PerRow<float> factor;
    unroll<kLaneRows>([&](int r) {
      const auto of = [&](int warp) -> const RowTotals& {
        return results[warp].totals[lane_index()];
      };
      float peak = -INFINITY;
      unroll<kWarps>([&](int warp) { peak = fmaxf(peak, of(warp).peak[r]); });
      factor[r] = __expf(totals.peak[r] - or_zero(peak));
      totals.peak[r] = peak;
      totals.sum[r] = 0;
      unroll<kWarps>([&](int warp) {
        totals.sum[r] += of(warp).sum[r] * __expf(of(warp).peak[r] - or_zero(peak));
      });
    });
    map_elements(output, [&](float value, int r, int) { return value * factor[r]; });
    if (warp_ > 0) store_blocks(output, results[warp_].output);
    __syncthreads();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int other = 1; warp_ == 0 && other < kWarps; ++other)
      add_blocks(output, results[other].output, [](const float4* from) { return *from; });
  }

  /// Deals row `r` out to its quad, 8 adjacent channels at a time, and uses them if it `exists`.
  template <class Use>
  CUTLASS_DEVICE static void for_each_run(Accumulator<kChannels>& output, int r, bool exists,
                                          Use use) {
    unroll<kChannels / kStoreColumns>([&](int run) {
      Channels values;
      unroll<2>([&](int odd) {
        uint32_t words[4];
        unroll<4>(
            [&](int i) { words[i] = __float_as_uint(by_row(output)(r, 8 * run + 2 * i + odd)); });
        quad_transpose(words);
        unroll<4>([&](int i) { values[2 * i + odd] = __uint_as_float(words[i]); });
      });
      if (exists) use(values, kStoreColumns * run + kLaneChannels * quad_lane());
    });
  }

  const Arguments& arguments_;
  const Decode& decode_;
  Shared& shared_;
  const int warp_;
  int team_, kv_head_;
};

template <class Block>
__global__ void __launch_bounds__(kThreads, Block::kBlocks)
    decode_kernel(const ForwardArguments<portable::Source> arguments, const Decode decode) {
  extern __shared__ __align__(128) char shared_bytes[];
  wait_for_earlier_kernels();  // First, so that the merge may read lengths before its own wait.
  admit_next_kernel();
  Block(arguments, decode, *reinterpret_cast<typename Block::Shared*>(shared_bytes)).run();
}

}  // namespace fused_mha::decode
