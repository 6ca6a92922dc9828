// Random parameters, most of them bad, end in a plan that can be launched or in a named error.
#include <gtest/gtest.h>

#include <limits>
#include <random>

#include "fused_mha/interleaved.h"
#include "host/plan.h"
#include "host/tensors.h"

namespace fused_mha {
namespace {

class Chaos {
 public:
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[engine_() % values.size()];
  }

  /// Leaves most fields as they are, so that later checks are reached too.
  template <class... Fields>
  void spoil(int one_in, Fields&... fields) {
    ((engine_() % one_in == 0 ? draw(fields) : void()), ...);
  }

  void* aligned() { return memory_; }

 private:
  void draw(int64_t& size) {
    size = pick<int64_t>({0, -1, -2, 1, 3, 17, 513, 65537, 1 << 24, 1 << 29, INT_MAX,
                          int64_t{1} << 32, INT64_MAX, INT64_MIN});
  }
  void draw(int& number) { number = pick({0, -1, 3, 49, 50, 75, 91, INT_MAX}); }
  void draw(bool& flag) { flag = true; }

  template <class T>
  void draw(T& value) {
    if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(pick({-1, 0, 1, 2, 3}));
    } else {
      using Limits = std::numeric_limits<T>;
      value = pick<T>({0, -1, 0.5, 2, Limits::max(), Limits::infinity(), Limits::quiet_NaN()});
    }
  }

  template <class T>
  void draw(T*& pointer) {
    pointer = reinterpret_cast<T*>(pick<char*>({nullptr, memory_, memory_, memory_ + 8}));
    if constexpr (std::is_void_v<T>) pointer = pick<T*>({pointer, pointer, memory_ + 1});
  }

  std::mt19937 engine_;
  alignas(16) char memory_[32];
};

Params random_params(Chaos& chaos) {
  Params params;
  Problem& p = params.problem;
  p.batch = chaos.pick({1, 5, 3000});
  p.queries = chaos.pick({1, 40, 1000});
  p.keys = chaos.pick({1, 40, 1000});
  p.heads = 4;
  p.kv_heads = chaos.pick({1, 4});
  p.head_size = p.value_size = chaos.pick({8, 64, 128, 512});
  chaos.spoil(3, p.dtype, p.causal, p.deterministic);
  chaos.spoil(12, p.outer, p.batch, p.queries, p.keys, p.heads, p.kv_heads, p.head_size,
              p.value_size, p.packed_queries, p.packed_keys, p.scale, p.softcap, p.dropout_p,
              p.window_left, p.window_right, p.query_position, p.key_position, p.is_key_shard,
              p.forward_without_workspace, p.is_inference);

  const auto fill = [&](auto& view) {
    view.data = chaos.aligned();
    chaos.spoil(60, view.data, view.strides.batch, view.strides.row, view.strides.channel);
  };
  for (Input* input : {&params.q, &params.k, &params.v, &params.grad_out}) fill(*input);
  for (Output* output : {&params.out, &params.grad_q, &params.grad_k, &params.grad_v})
    fill(*output);
  params.lse = params.lse_residual = static_cast<float*>(chaos.aligned());
  chaos.spoil(2, params.seeds.data, params.pages.size, params.pages.count);
  chaos.spoil(4, params.bias.data, params.kv_lengths.data, params.tile_map.bitmap_count);
  chaos.spoil(12, params.lse, params.lse_residual, params.q_lengths.data, params.q_offsets.data,
              params.pages.table.data, params.mask.data, params.mask.element_bytes,
              params.tile_map.cells, params.tile_map.spread, params.entry_lists.offsets,
              params.entry_lists.entries, params.q_segment_ids.data, params.alibi_slopes.data,
              params.sinks.data, params.grad_bias.data, params.grad_sinks, params.grad_row_bias,
              params.seeds.items_each);
  params.kv_offsets = params.q_offsets;
  params.kv_segment_ids = params.q_segment_ids;
  params.entry_lists.keys = params.entry_lists.queries = static_cast<int32_t*>(chaos.aligned());
  chaos.spoil(40, params.kv_offsets.data, params.kv_segment_ids.data, params.entry_lists.keys);
  for (ScoreStrides* s : {&params.bias.strides, &params.grad_bias.strides, &params.mask.strides,
                          &params.tile_map.strides, &params.entry_lists.strides})
    chaos.spoil(3, s->outer, s->batch, s->head, s->query, s->key);
  return params;
}

void expect_named(const Status& status) {
  EXPECT_TRUE(status.code == Status::Code::kInvalidArgument ||
              status.code == Status::Code::kUnsupported);
  EXPECT_FALSE(status.message.empty());
}

TEST(RandomParams, EndInAPlanOrANamedError) {
  constexpr int kCalls = 300000;
  Chaos chaos;
  int planned = 0;
  for (int call = 0; call < kCalls; ++call) {
    const Tensors tensors(random_params(chaos));
    const Direction direction = chaos.pick({Direction::kForward, Direction::kBackward});
    Plan plan;
    Status status =
        make_plan(tensors.params, direction, {chaos.pick({-1, 50, 70, 75, 86, 90, 90}), 132}, plan);
    if (status.ok()) status = tensors.check(direction);
    if (!status.ok()) {
      expect_named(status);
      continue;
    }
    ++planned;
    for (const Launch& launch : plan.launches) ASSERT_GT(launch.blocks, 0) << call;
    ASSERT_LT(plan.workspace_bytes, size_t{1} << 62) << call;
  }
  EXPECT_GT(planned, kCalls / 20);
  EXPECT_LT(planned, kCalls / 2);
}

TEST(RandomParams, StopAnInterleavedProductWithoutItsInput) {
  Chaos chaos;
  for (int call = 0; call < 10000; ++call) {
    interleaved::Params p{DType::kFloat16, 0, 2, 9, 9, 3, 8};
    chaos.spoil(4, p.dtype, p.arch, p.batch, p.queries, p.keys, p.heads, p.head_size);
    if (p.batch == 0 || p.keys == 0 || p.heads == 0 || p.head_size == 0) continue;
    expect_named(interleaved::selfatt_qk(p, {}, {chaos.aligned()}));
    expect_named(interleaved::encdec_valatt(p, {}, {chaos.aligned()}, {chaos.aligned()}));
  }
}

}  // namespace
}  // namespace fused_mha
