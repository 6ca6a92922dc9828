// The arithmetic around products of split inputs. See `core/split.h`.
//
// A product is `low . high + high . low + high . high`, small terms first. Tensor cores truncate
// their sums, which would add up to a drift over a long sequence. So the product of each tile
// starts from zero, and is added to the total in ordinary float32.
#pragma once

#include "core/runs.cuh"
#include "core/split.h"

namespace fused_mha {

/// What the tensor cores multiply, and in how many parts.
template <class Element, bool kIsSplit>
using Multiplied = std::conditional_t<kIsSplit, cutlass::half_t, Element>;
template <class Element, bool kIsSplit>
inline constexpr int kPartsOf = kIsSplit ? sizeof(Element) / 2 : 1;

inline constexpr float kPerUnitSquared = 1 / (kSplitUnit * kSplitUnit);

/// The power of two at or below a size, kept so far from the ends of the range that `scale` exists.
struct Binade {
  int exponent;  ///< With float32's bias.

  CUTLASS_DEVICE explicit Binade(float size) {
    exponent = min(max(__float_as_int(size) >> 23, kSplitExponent + 1), 254);
  }

  CUTLASS_DEVICE float factor() const { return __int_as_float(exponent << 23); }

  /// `kSplitUnit / factor()`
  CUTLASS_DEVICE float scale() const {
    return __int_as_float((254 + kSplitExponent - exponent) << 23);
  }
};

/// Two scaled values, as a word of each part.
CUTLASS_DEVICE uint2 split_pair(float first, float second) {
  const uint32_t high = pack<cutlass::half_t>(first, second);
  const float2 taken = widen<cutlass::half_t>(high);
  return {high, pack<cutlass::half_t>(first - taken.x, second - taken.y)};
}

/// The size of the largest finite one, so that an infinity spoils only its own channel.
CUTLASS_DEVICE float finite_size(const Channels& values) {
  float size = 0;
  unroll<kLaneChannels>([&](int i) { size = fmaxf(size, fmaf(values[i], 0, fabsf(values[i]))); });
  return size;
}

struct SplitRun {
  uint4 high, low;
};

CUTLASS_DEVICE SplitRun split_run(const Channels& values, float scale) {
  uint2 words[kLaneChannels / 2];
  unroll<kLaneChannels / 2>(
      [&](int i) { words[i] = split_pair(values[2 * i] * scale, values[2 * i + 1] * scale); });
  return {{words[0].x, words[1].x, words[2].x, words[3].x},
          {words[0].y, words[1].y, words[2].y, words[3].y}};
}

/// For a lane's rows of an owned input, in the form that `unscale` takes. `row` is the warp's
/// first.
CUTLASS_DEVICE PerRow<float> owned_factors(const RowFactors& factors, const Work& work, int row) {
  const float* const own = factors.of(work.item, work.head, work.row_offset) + work.first_row + row;
  return {own[lane_row(0)] * kPerUnitSquared, own[lane_row(1)] * kPerUnitSquared};
}

CUTLASS_DEVICE const float* streamed_factors(const RowFactors& factors, const Work& work,
                                             int repeat, int column) {
  return factors.of(work.item, work.column_head + repeat, work.column_offset) + column;
}

/// Gives a product over channels its true size.
template <class Fragment>
CUTLASS_DEVICE void unscale(Fragment& product, PerRow<float> rows, const float* columns) {
  map_elements(product, [&](float value, int r, int c) {
    return value * (rows[r] * column_value(columns, c));
  });
}

/// Uses up `values` to make the left side of a product with a streamed tile, whose rows have the
/// factors `columns`. Returns what `add_scaled` needs. With one part, `low` is left alone.
template <int kParts, class Fragment, class Half>
CUTLASS_DEVICE PerRow<float> split_operand(Fragment& values, const float* columns, Half& high,
                                           Half& low) {
  map_elements(values, [&](float value, int, int c) { return value * column_value(columns, c); });
  // A sum bounds the largest, and the ALU that takes maxima is half as fast.
  const auto add = [](float a, float b) { return fabsf(a) + fabsf(b); };
  PerRow<float> scale, factor;
  unroll<kLaneRows>([&](int r) {
    const Binade binade(quad_reduce(lane_reduce(values, r, add), add));
    scale[r] = binade.scale();
    factor[r] = binade.factor() * kPerUnitSquared;
  });
  unroll<kColumnsOf<Fragment> / 4>([&](int i) {
    const uint2 words = split_pair(values(2 * i) * scale[i % 2], values(2 * i + 1) * scale[i % 2]);
    cute::recast<uint32_t>(high)(i) = words.x;
    if constexpr (kParts == 2) cute::recast<uint32_t>(low)(i) = words.y;
  });
  return factor;
}

/// Adds one tile's product to the channels of `total` from `first` on.
template <class Total, class Fragment>
CUTLASS_DEVICE void add_scaled(Total& total, int first, const Fragment& product,
                               PerRow<float> factor) {
  unroll<kColumnsOf<Fragment> / 2>([&](int i) {
    total(first / 2 + i) = fmaf(product(i), factor[i / 2 % 2], total(first / 2 + i));
  });
}

/// Gives a finished sum over the rows of `tensor` its true size. It starts at `channel`.
template <Owner kOwner, class Fragment>
CUTLASS_DEVICE void restore_channels(Fragment& sum, const SplitFactors& split,
                                     ChannelFactors::Tensor tensor, const Work& work, int channel) {
  if (!*split.scales_channels) return;
  const int kv_head = kOwner == Owner::kKeys ? work.head : work.column_head;
  const float* const factors = split.channels.of(work.item, kv_head, tensor) + channel;
  map_elements(sum, [&](float value, int, int c) { return value * column_value(factors, c); });
}

}  // namespace fused_mha
