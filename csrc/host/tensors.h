// Checks the addresses of a call's tensors, and describes them to each family of kernels.
#pragma once

#include "portable/arguments.h"
#include "sm90/arguments.h"

namespace fused_mha {

/// The sizes of q, k, v or out, and of its gradient.
struct Shape {
  int64_t rows, heads, channels;
  bool is_ragged;
};

class Tensors {
 public:
  /// Packed tensors have batch strides of 0, and any float32 bias says so.
  const Params params;
  const Shape q, k, v, out;

  explicit Tensors(const Params& params);

  Status check(Direction direction) const;

  Destination destination(const Output& view, Shape shape) const;
  Destination destination(const BiasGradient& gradient) const;

  /// A kernel loads `rows x channels` at a time.
  Status map(const Input& view, Shape shape, int rows, int channels, sm90::TensorMap& to) const;
  Status map(const Input& view, Shape shape, int rows, int channels, portable::Source& to) const;
  /// To TMA a float is two 16-bit elements.
  template <class Source>
  Status map_floats(const Input& view, Shape shape, int rows, int channels, Source& to) const {
    const Strides& s = view.strides;
    shape.channels *= 2;
    return map({view.data, {2 * s.outer, 2 * s.batch, 2 * s.row, 2 * s.head}}, shape, rows,
               channels, to);
  }
  Status map_bias(int queries, sm90::TensorMap& to) const;
  Status map_bias(int, portable::Source&) const { return {}; }

 private:
  Destination destination(const Output& view, Shape shape, int element_bytes) const;
  bool has_aligned_rows(const void* data, const Strides& strides, Shape shape,
                        int element_bytes) const;
  Status check_input(const char* name, const Input& view, Shape shape) const;
  int bias_bytes() const { return params.bias.is_float32 ? 4 : 2; }
};

}  // namespace fused_mha
