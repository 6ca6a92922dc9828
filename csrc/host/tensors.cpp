#include "host/tensors.h"

#include "host/features.h"
#include "host/status.h"
#include "sm90/tensor_map.h"

namespace fused_mha {
namespace {

Params normalised(Params params) {
  params.bias.is_float32 |= params.problem.dtype == DType::kFloat32;
  if (!is_packed(params)) return params;
  for (Input* input : {&params.k, &params.v}) {
    if (!is_paged(params)) input->strides.outer = input->strides.batch = 0;
  }
  for (Strides* strides :
       {&params.q.strides, &params.out.strides, &params.grad_out.strides, &params.grad_q.strides,
        &params.grad_k.strides, &params.grad_v.strides}) {
    strides->outer = strides->batch = 0;
  }
  return params;
}

Shape shape_of(const Side& side, int64_t heads, int64_t channels) {
  return {side.is_packed() ? side.total : side.size, heads, channels, side.is_ragged()};
}

}  // namespace

Tensors::Tensors(const Params& given)
    : params(normalised(given)),
      q(shape_of(Sequences(given).queries, given.problem.heads, given.problem.head_size)),
      k(shape_of(Sequences(given).keys, given.problem.kv_heads, given.problem.head_size)),
      v{k.rows, k.heads, given.problem.value_size, k.is_ragged},
      out{q.rows, q.heads, given.problem.value_size, q.is_ragged} {}

bool Tensors::has_aligned_rows(const void* data, const Strides& s, Shape shape,
                               int element_bytes) const {
  return (shape.channels == 1 || s.channel == 1) &&
         rows_start_on_runs(params.problem, {data, s}, shape.rows, shape.heads, element_bytes);
}

Status Tensors::check_input(const char* name, const Input& view, Shape shape) const {
  const int bytes = element_bytes(params.problem.dtype);
  FUSED_MHA_TRY(check_pointer(name, view.data, bytes));
  if (!has_aligned_rows(view.data, view.strides, shape, bytes)) {
    return unsupported(std::string(name) + " needs contiguous rows aligned to 16 bytes");
  }
  const Problem& problem = params.problem;
  if (shape.is_ragged && problem.outer > 1 && problem.batch > 1 &&
      view.strides.outer != problem.batch * view.strides.batch) {
    return unsupported(std::string("with lengths, ") + name +
                       " needs the strides of one batch dimension");
  }
  return {};
}

Status Tensors::check(Direction direction) const {
  const int bytes = element_bytes(params.problem.dtype);
  FUSED_MHA_TRY(check_input("q", params.q, q));
  FUSED_MHA_TRY(check_input("k", params.k, k));
  FUSED_MHA_TRY(check_input("v", params.v, v));
  if (is_paged(params) && params.pages.count > 1 &&
      (params.k.strides.batch | params.v.strides.batch) % (kRunBytes / bytes) != 0)
    return unsupported("pages must be aligned to 16 bytes");
  FUSED_MHA_TRY(check_pointer("out", params.out.data, bytes));
  if (params.bias.data) FUSED_MHA_TRY(check_pointer("bias", params.bias.data, bias_bytes()));
  if (params.mask.data)
    FUSED_MHA_TRY(check_pointer("mask", params.mask.data, params.mask.element_bytes));
  if (direction == Direction::kForward) return {};

  FUSED_MHA_TRY(check_input("out", {params.out.data, params.out.strides}, out));
  FUSED_MHA_TRY(check_input("grad_out", params.grad_out, out));
  FUSED_MHA_TRY(check_pointer("lse", params.lse, sizeof(float)));
  if (has_sum(params))
    FUSED_MHA_TRY(check_pointer("lse_residual", params.lse_residual, sizeof(float)));
  if (params.grad_bias.data)
    FUSED_MHA_TRY(check_pointer("grad_bias", params.grad_bias.data, bias_bytes()));
  FUSED_MHA_TRY(check_pointer("grad_q", params.grad_q.data, bytes));
  FUSED_MHA_TRY(check_pointer("grad_k", params.grad_k.data, bytes));
  return check_pointer("grad_v", params.grad_v.data, bytes);
}

Destination Tensors::destination(const Output& view, Shape shape, int bytes) const {
  return {view, static_cast<int>(shape.channels),
          has_aligned_rows(view.data, view.strides, shape, bytes) &&
              shape.channels * bytes % kRunBytes == 0};
}

Destination Tensors::destination(const Output& view, Shape shape) const {
  return destination(view, shape, element_bytes(params.problem.dtype));
}

Destination Tensors::destination(const BiasGradient& gradient) const {
  const PerDimension sizes = own_sizes(params.problem, gradient.strides);
  return destination({gradient.data, as_rows(gradient.strides)},
                     {sizes[kQuery], sizes[kHead], sizes[kKey]}, bias_bytes());
}

Status Tensors::map(const Input& view, Shape shape, int rows, int channels,
                    sm90::TensorMap& to) const {
  return sm90::make_tensor_map(params.problem,
                               {view, shape.rows, shape.heads, shape.channels, shape.is_ragged},
                               rows, sm90::panel_channels(channels), to);
}

Status Tensors::map(const Input& view, Shape shape, int, int, portable::Source& to) const {
  to = {view, static_cast<int>(shape.channels)};
  return {};
}

Status Tensors::map_bias(int queries, sm90::TensorMap& to) const {
  const Input view{params.bias.data, as_rows(params.bias.strides)};
  const Shape shape{params.problem.queries, params.problem.heads, params.problem.keys};
  return params.bias.is_float32 ? map_floats(view, shape, queries, sm90::kPanelChannels, to)
                                : map(view, shape, queries, sm90::kPanelChannels, to);
}

}  // namespace fused_mha
