// Writes a warp's accumulator to memory, straight from registers.
#pragma once

#include <cutlass/arch/memory.h>

#include "core/buffers.h"
#include "core/fragment.cuh"

namespace fused_mha {

/// Lane `t` of a quad ends with word `t` of each of the quad's lanes.
CUTLASS_DEVICE void quad_transpose(uint32_t (&words)[4]) {
  CUTLASS_PRAGMA_UNROLL
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = quad_lane() & distance;
    CUTLASS_PRAGMA_UNROLL
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const uint32_t got = quad_exchange(upper ? words[low] : words[high], distance);
      words[low] = upper ? got : words[low];
      words[high] = upper ? words[high] : got;
    }
  }
}

/// The first element of a warp's accumulator within a `Destination`.
struct Corner {
  int outer, batch, head, row, channel;
  int end_row;  ///< Nothing is stored from here on.
};

/// `store_rows` takes a multiple of so many columns.
inline constexpr int kStoreColumns = 32;

template <class Fragment>
CUTLASS_DEVICE void store_float_rows(Fragment& fragment, PerRow<float> factor,
                                     const Destination& to, Corner corner) {
  auto values = by_row(fragment);
  const int first_channel = corner.channel + 2 * quad_lane();
  const int64_t step = to.view.strides.channel;
  unroll<kLaneRows>([&](int r) {
    const int row = corner.row + lane_row(r);
    const int channels = row < corner.end_row ? to.channels - first_channel : 0;
    float* const start = row_address<float>(to.view, corner.outer, corner.batch, corner.head, row) +
                         first_channel * step;
    if (to.aligned) {
      unroll<kColumnsOf<Fragment> / 8>([&](int i) {
        const float2 pair = {values(r, 2 * i) * factor[r], values(r, 2 * i + 1) * factor[r]};
        if (8 * i < channels) reinterpret_cast<float2*>(start)[4 * i] = pair;
      });
    } else {
      unroll<kColumnsOf<Fragment> / 4>([&](int c) {
        const int channel = c / 2 * 8 + c % 2;
        if (channel < channels) start[channel * step] = values(r, c) * factor[r];
      });
    }
  });
}

template <class Element, class Fragment>
CUTLASS_DEVICE void store_rounded_rows(Fragment& fragment, PerRow<float> factor,
                                       const Destination& to, Corner corner) {
  constexpr int kPairs = kColumnsOf<Fragment> / 8;
  auto values = by_row(fragment);
  const auto pair = [&](int r, int i) {
    return pack<Element>(values(r, 2 * i) * factor[r], values(r, 2 * i + 1) * factor[r]);
  };
  const Lane lane;
  const int first_row = corner.row + lane.row(0);
  Element* start =
      row_address<Element>(to.view, corner.outer, corner.batch, corner.head, first_row);
  const auto channels = [&](int r, int first) {
    return first_row + 8 * r < corner.end_row ? to.channels - first : 0;
  };
  if (__builtin_expect(to.aligned, 1)) {
    // After the transposition a lane holds a run of 8 adjacent channels out of every 32.
    const int first = corner.channel + 4 * lane.column(0);
    start += first;
    unroll<kLaneRows>([&](int r) {
      asm volatile("" : "+l"(start));  // Or each store works out its own 64-bit address.
      unroll<kPairs / 4>([&](int run) {
        uint32_t words[4];
        unroll<4>([&](int i) { words[i] = pair(r, 4 * run + i); });
        quad_transpose(words);
        cutlass::arch::global_store<uint4, sizeof(uint4)>({words[0], words[1], words[2], words[3]},
                                                          start + kStoreColumns * run,
                                                          kStoreColumns * run < channels(r, first));
      });
      start += 8 * to.view.strides.row;
    });
  } else {
    // Half rolled: this path is rare, and would crowd the instruction cache.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const int first = corner.channel + lane.column(0) + odd;
      unroll<kLaneRows>([&](int r) {
        Element* address = start + 8 * r * to.view.strides.row + first * to.view.strides.channel;
        unroll<kPairs>([&](int i) {
          asm volatile("" : "+l"(address));
          cutlass::arch::global_store<uint16_t, sizeof(uint16_t)>(pair(r, i) >> 16 * odd, address,
                                                                  8 * i < channels(r, first));
          address += 8 * to.view.strides.channel;
        });
      });
    }
  }
  // Otherwise ptxas takes the caller's loop for divergent, and keeps its state out of uniform
  // registers.
  __syncwarp();
}

/// Stores `factor * fragment` as `Element`.
template <class Element, class Fragment>
CUTLASS_DEVICE void store_rows(Fragment& fragment, PerRow<float> factor, const Destination& to,
                               Corner corner) {
  if constexpr (std::is_same_v<Element, float>) {
    store_float_rows(fragment, factor, to, corner);
  } else {
    store_rounded_rows<Element>(fragment, factor, to, corner);
  }
}

/// Stores an accumulator as consecutive blocks of `PartialSums`.
template <class Fragment>
CUTLASS_DEVICE void store_blocks(const Fragment& fragment, float* blocks) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < cute::size(fragment); i += 4) {
    reinterpret_cast<float4*>(blocks)[8 * i + lane_index()] = {fragment(i), fragment(i + 1),
                                                               fragment(i + 2), fragment(i + 3)};
  }
}

/// Adds what `store_blocks` stored, through `load(address)`.
template <class Fragment, class Load>
CUTLASS_DEVICE void add_blocks(Fragment& fragment, const float* blocks, Load load) {
  CUTLASS_PRAGMA_UNROLL
  for (int i = 0; i < cute::size(fragment); i += 4) {
    const float4 four = load(reinterpret_cast<const float4*>(blocks) + 8 * i + lane_index());
    fragment(i) += four.x;
    fragment(i + 1) += four.y;
    fragment(i + 2) += four.z;
    fragment(i + 3) += four.w;
  }
}

/// Adds an accumulator to `PartialSums` that are `atomic`.
template <class Fragment>
CUTLASS_DEVICE void add_atomically(const Fragment& fragment, float* blocks) {
  float* own = blocks + lane_index();
  asm volatile("" : "+l"(own));  // Or each addition works out its own 64-bit address.
  __builtin_assume(__isGlobal(own));
  unroll<kColumnsOf<Fragment> / 2>([&](int i) { atomicAdd(own + 32 * i, fragment(i)); });
}

/// Reads what `add_atomically` added.
template <class Fragment>
CUTLASS_DEVICE void load_atomic_sums(Fragment& fragment, const float* blocks) {
  unroll<kColumnsOf<Fragment> / 2>(
      [&](int i) { fragment(i) = __ldcs(blocks + lane_index() + 32 * i); });
}

}  // namespace fused_mha
