// Turns the interleaved functions into strided-batched products, and launches those.
#include <algorithm>
#include <cmath>

#include "fused_mha/interleaved.h"
#include "host/device.h"
#include "host/status.h"
#include "interleaved/plan.h"

namespace fused_mha::interleaved {
namespace {

/// One of the `count` slots that each head has in a row of a time-major tensor.
struct Slot {
  int index, count;
};

constexpr Slot kWhole{0, 1};

/// The slots of an attention's queries, keys and values.
struct Layout {
  Slot q, k, v;

  bool is_self() const { return q.count > 1; }
};

constexpr Layout kSelf{{0, 3}, {1, 3}, {2, 3}}, kEncDec{kWhole, {0, 2}, {1, 2}};

struct Argument {
  const char* name;
  const void* data;
  bool is_optional = false;
};

class Call {
 public:
  Call(const Params& params, Layout layout)
      : params_(params),
        layout_(layout),
        packed_name_(layout.is_self() ? "queries_keys_values" : "keys_values") {}

  Status qk(Input queries, Input packed, Output scores) {
    FUSED_MHA_TRY(begin_qk(queries, packed, {"scores", scores.data}));
    return launch(Kind::kMakesMatrix, matrix_product(slot(queries, layout_.q),
                                                     slot(packed, layout_.k), scores, scale()));
  }

  Status qk_backward(Input grad_scores, Input queries, Input packed, Output grad_queries,
                     Output grad_packed) {
    FUSED_MHA_TRY(begin_qk(queries, packed, {"grad_scores", grad_scores.data}));
    FUSED_MHA_TRY(check({"a gradient", grad_packed.data, true}, params_.keys, params_.head_size));
    FUSED_MHA_TRY(
        check({"grad_queries", grad_queries.data, true}, params_.queries, params_.head_size));
    Product for_q = slot_product(grad_scores, slot(packed, layout_.k), grad_queries, layout_.q);
    Product for_k =
        transposed(slot_product(grad_scores, slot(queries, layout_.q), grad_packed, layout_.k));
    for_q.scale = for_k.scale = scale();
    for_k.blanks_after = for_k.accumulates ? 0 : 1;
    return launch(Kind::kReadsMatrix, for_q, for_k);
  }

  Status valatt(Input packed, Input attention, Output out) {
    FUSED_MHA_TRY(begin_valatt(packed, attention, {"out", out.data}));
    return launch(Kind::kReadsMatrix,
                  slot_product(attention, slot(packed, layout_.v), out, kWhole));
  }

  Status valatt_backward(Input grad_out, Input packed, Input attention, Output grad_packed,
                         Output grad_attention) {
    FUSED_MHA_TRY(begin_valatt(packed, attention, {"grad_out", grad_out.data}));
    FUSED_MHA_TRY(check({"a gradient", grad_packed.data, true}, params_.keys, params_.head_size));
    FUSED_MHA_TRY(
        check({"grad_attention", grad_attention.data, true}, params_.queries, params_.keys));
    const Matrices upstream = slot(grad_out, kWhole);
    Product for_v = transposed(slot_product(attention, upstream, grad_packed, layout_.v));
    for_v.blanks_before = for_v.accumulates ? 0 : layout_.v.index;
    FUSED_MHA_TRY(launch(Kind::kReadsMatrix, {}, for_v));
    return launch(Kind::kMakesMatrix,
                  matrix_product(upstream, slot(packed, layout_.v), grad_attention, 1));
  }

 private:
  Status begin(Input packed) {
    const Params& p = params_;
    const auto [smallest, largest] =
        std::minmax({p.batch, p.queries, p.keys, p.heads, p.head_size});
    if (smallest < 0) return invalid("a size is negative");
    if (layout_.is_self() && p.queries != p.keys) {
      return invalid("self-attention needs as many queries as keys, got " +
                     std::to_string(p.queries) + " and " + std::to_string(p.keys));
    }
    // No tile is smaller than this, and a launch may hold two products.
    const auto tiles = [](int64_t size) { return std::ceil(size / 64.0); };
    const double queries = tiles(p.queries), keys = tiles(p.keys);
    const double per_head = std::max(queries * keys, (queries + keys) * tiles(p.head_size));
    if (largest > kMaxLength || per_head * p.batch * p.heads > INT_MAX) {
      return unsupported("kernels take sizes up to 2^29, and 2^31 tiles of 64 x 64 in all");
    }
    FUSED_MHA_TRY(check({packed_name_, packed.data}, p.keys, p.head_size));
    FUSED_MHA_TRY(scope_.enter(p.device));
    FUSED_MHA_TRY(scope_.facts(p.arch, device_));
    return check_target(device_.arch, p.dtype);
  }

  Status begin_qk(Input queries, Input packed, Argument scores) {
    FUSED_MHA_TRY(begin(packed));
    if (params_.head_size == 0) return invalid("scores have no scale when head_size is 0");
    FUSED_MHA_TRY(check({"queries", queries.data}, params_.queries, params_.head_size));
    return check(scores, params_.queries, params_.keys);
  }

  Status begin_valatt(Input packed, Input attention, Argument out) {
    FUSED_MHA_TRY(begin(packed));
    FUSED_MHA_TRY(check({"attention", attention.data}, params_.queries, params_.keys));
    return check(out, params_.queries, params_.head_size);
  }

  /// An empty tensor may be null.
  Status check(Argument argument, int64_t rows, int64_t columns) const {
    const bool is_empty = std::min({params_.batch, params_.heads, rows, columns}) == 0;
    if (!argument.data && (argument.is_optional || is_empty)) return {};
    return check_pointer(argument.name, argument.data, element_bytes(params_.dtype));
  }

  float scale() const { return static_cast<float>(1 / std::sqrt(params_.head_size)); }

  Matrices matrices(const void* data, int64_t first, int64_t batch, int64_t head, int64_t row,
                    int64_t rows, int64_t columns) const {
    if (!data) return {};
    const int bytes = element_bytes(params_.dtype);
    char* const start = static_cast<char*>(const_cast<void*>(data)) + first * bytes;
    const int64_t last_row =
        (params_.batch - 1) * batch + (params_.heads - 1) * head + (rows - 1) * row;
    const uintptr_t bits =
        reinterpret_cast<uintptr_t>(start) | (batch | head | row | columns) * bytes;
    return {start, batch, head, row, start + (last_row + columns) * bytes, bits % kRunBytes == 0};
  }

  Matrices slot(Input tensor, Slot slot) const {
    const int64_t size = params_.head_size, head = slot.count * size, width = params_.heads * head;
    const auto [row, batch] = tensor.strides.value_or(std::array{params_.batch * width, width});
    const int64_t rows = slot.count == 1 ? params_.queries : params_.keys;
    return matrices(tensor.data, slot.index * size, batch, head, row, rows, size);
  }

  Matrices matrix(Input tensor) const {
    const auto [head, row] =
        tensor.strides.value_or(std::array{params_.queries * params_.keys, params_.keys});
    return matrices(tensor.data, 0, params_.heads * head, head, row, params_.queries, params_.keys);
  }

  /// `to = scale * per_query . per_key^T`
  Product matrix_product(Matrices per_query, Matrices per_key, Output to, float scale) const {
    return {per_query,
            per_key,
            matrix({to.data}),
            int(params_.queries),
            int(params_.keys),
            int(params_.head_size),
            scale,
            to.mode == Mode::kAccumulate};
  }

  /// `to = left . right`
  Product slot_product(Input left, Matrices right, Output to, Slot to_slot) const {
    return {matrix(left),
            right,
            slot({to.data}, to_slot),
            int(params_.queries),
            int(params_.head_size),
            int(params_.keys),
            1,
            to.mode == Mode::kAccumulate};
  }

  static Product transposed(Product product) {
    std::swap(product.rows, product.depth);
    return product;
  }

  Status launch(Kind kind, const Product& direct, const Product& transposed = {}) const {
    const Plan plan = make_plan(params_, device_, kind, direct, transposed);
    if (plan.blocks == 0) return {};
    if (!plan.function) return no_kernels(plan.family);
    // The limit is shared by all threads, so it must not follow one launch's need.
    FUSED_MHA_TRY(load_function(plan.function, device_.shared_bytes, plan.family));
    void* pointer = const_cast<Arguments*>(&plan.arguments);
    return as_status(cudaLaunchKernel(plan.function, plan.blocks, plan.threads, &pointer,
                                      plan.shared_bytes, params_.stream));
  }

  const Params& params_;
  const Layout layout_;
  const char* const packed_name_;
  DeviceScope scope_;
  DeviceFacts device_{};
};

}  // namespace

Status selfatt_qk(const Params& params, Input queries_keys_values, Output scores) {
  return Call(params, kSelf).qk(queries_keys_values, queries_keys_values, scores);
}

Status selfatt_qk_backward(const Params& params, Input grad_scores, Input queries_keys_values,
                           Output grad_queries_keys_values) {
  return Call(params, kSelf)
      .qk_backward(grad_scores, queries_keys_values, queries_keys_values, grad_queries_keys_values,
                   grad_queries_keys_values);
}

Status selfatt_valatt(const Params& params, Input queries_keys_values, Input attention,
                      Output out) {
  return Call(params, kSelf).valatt(queries_keys_values, attention, out);
}

Status selfatt_valatt_backward(const Params& params, Input grad_out, Input queries_keys_values,
                               Input attention, Output grad_queries_keys_values,
                               Output grad_attention) {
  return Call(params, kSelf)
      .valatt_backward(grad_out, queries_keys_values, attention, grad_queries_keys_values,
                       grad_attention);
}

Status encdec_qk(const Params& params, Input queries, Input keys_values, Output scores) {
  return Call(params, kEncDec).qk(queries, keys_values, scores);
}

Status encdec_qk_backward(const Params& params, Input grad_scores, Input queries, Input keys_values,
                          Output grad_queries, Output grad_keys_values) {
  return Call(params, kEncDec)
      .qk_backward(grad_scores, queries, keys_values, grad_queries, grad_keys_values);
}

Status encdec_valatt(const Params& params, Input keys_values, Input attention, Output out) {
  return Call(params, kEncDec).valatt(keys_values, attention, out);
}

Status encdec_valatt_backward(const Params& params, Input grad_out, Input keys_values,
                              Input attention, Output grad_keys_values, Output grad_attention) {
  return Call(params, kEncDec)
      .valatt_backward(grad_out, keys_values, attention, grad_keys_values, grad_attention);
}

}  // namespace fused_mha::interleaved
