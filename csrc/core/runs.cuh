// Runs: the aligned 16 bytes that a thread moves at a time.
#pragma once

#include <cuda_fp16.h>

#include "core/buffers.h"
#include "core/fragment.cuh"

namespace fused_mha {

/// Reads `bytes`, and fills the rest of the run with zeros. Needs cp.async.
CUTLASS_DEVICE void copy_run_async(const void* from, void* to, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(bytes));
}

/// A whole run, or else zeros. This takes fewer instructions.
CUTLASS_DEVICE void copy_run_async_if(bool is_valid, const void* from, void* to) {
  asm volatile(
      "{ .reg .pred skip; setp.eq.b32 skip, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }"
      :
      : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(int{is_valid}));
}

template <class Element>
CUTLASS_DEVICE float2 widen(uint32_t pair) {
  if constexpr (std::is_same_v<Element, cutlass::half_t>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

template <class Element>
CUTLASS_DEVICE float load_as_float(const Element* address) {
  if constexpr (std::is_same_v<Element, float>) {
    return __ldg(address);
  } else {
    return widen<Element>(__ldg(reinterpret_cast<const uint16_t*>(address))).x;
  }
}

/// An aligned pair.
template <class Element>
CUTLASS_DEVICE float2 load_as_floats(const Element* address) {
  if constexpr (std::is_same_v<Element, float>) {
    return __ldg(reinterpret_cast<const float2*>(address));
  } else {
    return widen<Element>(__ldg(reinterpret_cast<const uint32_t*>(address)));
  }
}

/// The adjacent channels of a row that one lane takes, in kernels without tensor cores.
inline constexpr int kLaneChannels = 8;
using Channels = cute::array_aligned<float, kLaneChannels>;

template <class Element>
struct StoredChannels {
  static constexpr int kRun = kRunBytes / sizeof(Element);

  uint4 runs[kLaneChannels / kRun];

  /// Those from `count` on are zeros.
  CUTLASS_DEVICE void load(const Element* from, int count) {
    unroll<kLaneChannels / kRun>([&](int run) {
      runs[run] =
          count >= kLaneChannels ? __ldg(reinterpret_cast<const uint4*>(from) + run) : uint4{};
    });
    if (count <= 0 || count >= kLaneChannels) return;
    using Bits = cute::uint_bit_t<8 * sizeof(Element)>;
    unroll<kLaneChannels - 1>([&](int i) {
      const uint32_t bits = i < count ? __ldg(reinterpret_cast<const Bits*>(from) + i) : 0;
      reinterpret_cast<uint32_t*>(runs)[i * sizeof(Element) / 4] |= bits
                                                                    << i * sizeof(Element) % 4 * 8;
    });
  }

  CUTLASS_DEVICE Channels widened() const {
    const uint32_t* const words = reinterpret_cast<const uint32_t*>(runs);
    Channels values;
    unroll<kLaneChannels>([&](int i) {
      if constexpr (std::is_same_v<Element, float>) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = widen<Element>(words[i / 2]);
        values[i] = i % 2 ? pair.y : pair.x;
      }
    });
    return values;
  }
};

/// Stores `factor * values` into a `row` of a destination, from `channel` on.
template <class Element>
CUTLASS_DEVICE void store_channels(const Channels& values, float factor, const Destination& to,
                                   Element* row, int channel) {
  constexpr int kRun = kRunBytes / sizeof(Element);
  if (!to.aligned) {
    unroll<kLaneChannels>([&](int i) {
      if (channel + i < to.channels)
        row[(channel + i) * to.view.strides.channel] = Element(values[i] * factor);
    });
    return;
  }
  const auto word = [&](int i) {
    if constexpr (kRun == 4) {
      return __float_as_uint(values[i] * factor);
    } else {
      return pack<Element>(values[2 * i] * factor, values[2 * i + 1] * factor);
    }
  };
  unroll<kLaneChannels / kRun>([&](int run) {
    if (channel + run * kRun >= to.channels) return;
    reinterpret_cast<uint4*>(row + channel)[run] = {word(4 * run), word(4 * run + 1),
                                                    word(4 * run + 2), word(4 * run + 3)};
  });
}

/// `sum` plus the dot product of two runs.
template <class Element>
CUTLASS_DEVICE float add_products(uint4 x, uint4 y, float sum) {
  const uint32_t a[] = {x.x, x.y, x.z, x.w}, b[] = {y.x, y.y, y.z, y.w};
  unroll<4>([&](int i) {
    if constexpr (std::is_same_v<Element, float>) {
      sum = fmaf(__uint_as_float(a[i]), __uint_as_float(b[i]), sum);
    } else {
      const float2 u = widen<Element>(a[i]), v = widen<Element>(b[i]);
      sum = fmaf(u.y, v.y, fmaf(u.x, v.x, sum));
    }
  });
  return sum;
}

/// Stores a run of `Element`s, widened if `Stored` is another type.
template <class Element, class Stored>
CUTLASS_DEVICE void store_run(uint4 run, Stored* to) {
  if constexpr (std::is_same_v<Element, Stored>) {
    *reinterpret_cast<uint4*>(to) = run;
  } else {
    const float2 a = widen<Element>(run.x), b = widen<Element>(run.y);
    const float2 c = widen<Element>(run.z), d = widen<Element>(run.w);
    reinterpret_cast<float4*>(to)[0] = {a.x, a.y, b.x, b.y};
    reinterpret_cast<float4*>(to)[1] = {c.x, c.y, d.x, d.y};
  }
}

/// How far into its run an address lies.
CUTLASS_DEVICE int run_offset(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kRunBytes;
}

/// The 16 bytes from `offset` on, of two adjacent runs.
CUTLASS_DEVICE uint4 join_runs(uint4 first, uint4 second, int offset) {
  uint32_t words[] = {first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w};
  unroll<6>([&](int i) { words[i] = offset & 8 ? words[i + 2] : words[i]; });
  unroll<5>([&](int i) { words[i] = offset & 4 ? words[i + 1] : words[i]; });
  unroll<4>([&](int i) { words[i] = __funnelshift_r(words[i], words[i + 1], 8 * offset); });
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace fused_mha
