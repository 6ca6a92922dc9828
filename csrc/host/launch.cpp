// `forward` and `backward`: check the pointers, make the plan, and launch its kernels.
#include "core/side_kernels.h"
#include "host/device.h"
#include "host/status.h"
#include "portable/arguments.h"
#include "sm90/tensor_map.h"

namespace fused_mha {
namespace {

bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kRunBytes == 0;
}

/// The sizes of the four kinds of tensor.
struct Shape {
  int64_t rows, heads, channels;
};

/// One checked and planned call.
class Call {
 public:
  explicit Call(const Params& params)
      : params_(params),
        problem_(params.problem),
        q_shape_{problem_.queries, problem_.heads, problem_.head_size},
        k_shape_{problem_.keys, problem_.kv_heads, problem_.head_size},
        v_shape_{problem_.keys, problem_.kv_heads, problem_.value_size},
        out_shape_{problem_.queries, problem_.heads, problem_.value_size} {}

  size_t workspace_bytes(Direction direction) {
    return plan(direction).ok() ? plan_.workspace_bytes : 0;
  }

  Status forward() {
    FUSED_MHA_TRY(begin(Direction::kForward));
    return is_sm90() ? run_forward<sm90::TensorMap>() : run_forward<portable::Source>();
  }

  Status backward() {
    FUSED_MHA_TRY(begin(Direction::kBackward));
    FUSED_MHA_TRY(check_input("out", {params_.out.data, params_.out.strides}, out_shape_));
    FUSED_MHA_TRY(check_input("grad_out", params_.grad_out, out_shape_));
    FUSED_MHA_TRY(check_pointer("lse", params_.lse, sizeof(float)));
    FUSED_MHA_TRY(check_pointer("grad_q", params_.grad_q.data, element_bytes()));
    FUSED_MHA_TRY(check_pointer("grad_k", params_.grad_k.data, element_bytes()));
    FUSED_MHA_TRY(check_pointer("grad_v", params_.grad_v.data, element_bytes()));
    return is_sm90() ? run_backward<sm90::TensorMap>() : run_backward<portable::Source>();
  }

 private:
  template <class Source>
  Status run_forward() {
    const Launch& launch = plan_.launches.front();
    const Tiling& tiling = launch.kernel->tiling;
    ForwardArguments<Source> arguments{};
    FUSED_MHA_TRY(map(params_.q, q_shape_, params_.q_lengths, tiling.rows, arguments.q));
    FUSED_MHA_TRY(map(params_.k, k_shape_, params_.kv_lengths, tiling.columns, arguments.k));
    FUSED_MHA_TRY(map(params_.v, v_shape_, params_.kv_lengths, tiling.columns, arguments.v));
    arguments.scheduler = scheduler(0);
    arguments.scale = Scale(problem_.scale);
    arguments.out = destination(params_.out, out_shape_);
    arguments.lse = params_.lse;

    if (counter(0) || has_lengths()) FUSED_MHA_TRY(prepare_forward(params_, counter(0)));
    return run(launch, &arguments);
  }

  template <class Source>
  Status run_backward() {
    const RowStatistics statistics{in_workspace<float>(plan_.lse_log2_offset),
                                   in_workspace<float>(plan_.minus_delta_offset),
                                   plan_.padded_queries};
    const Gradient grad_q{destination(params_.grad_q, q_shape_), sums(plan_.grad_q)};
    const Gradient grad_k{destination(params_.grad_k, k_shape_), sums(plan_.grad_k)};
    const Gradient grad_v{destination(params_.grad_v, v_shape_), sums(plan_.grad_v)};
    const int launches = static_cast<int>(plan_.launches.size());
    const bool adds_grad_q = plan_.launches.front().pass == Pass::kDqDkDv;
    const PartialSums added_sums = adds_grad_q ? grad_q.sums : PartialSums{};

    std::vector<BackwardArguments<Source>> all_arguments(launches);
    for (int index = 0; index < launches; ++index) {
      const Tiling& tiling = plan_.launches[index].kernel->tiling;
      BackwardArguments<Source>& arguments = all_arguments[index];
      FUSED_MHA_TRY(map_backward_inputs(tiling, arguments));
      arguments.scheduler = scheduler(index);
      arguments.scale = Scale(problem_.scale);
      arguments.statistics = statistics;
      arguments.grad_owned = tiling.owner() == Owner::kKeys ? grad_k : grad_q;
      arguments.grad_v = grad_v;
      arguments.grad_q_sums = added_sums;
    }

    FUSED_MHA_TRY(
        prepare_backward(params_, statistics, in_workspace<int>(0), launches, added_sums));
    for (int index = 0; index < launches; ++index) {
      FUSED_MHA_TRY(run(plan_.launches[index], &all_arguments[index]));
    }
    for (const Gradient* gradient : {&grad_q, &grad_k, &grad_v}) {
      if (!gradient->sums.data) continue;
      const float factor = gradient == &grad_v ? 1 : problem_.scale;
      FUSED_MHA_TRY(round_sums(params_, gradient->sums, factor, gradient->destination));
    }
    return {};
  }

  Status plan(Direction direction) {
    DeviceFacts facts;
    FUSED_MHA_TRY(scope_.enter(params_.device));
    FUSED_MHA_TRY(scope_.facts(problem_.arch, facts));
    return make_plan(problem_, direction, facts, plan_);
  }

  Status begin(Direction direction) {
    FUSED_MHA_TRY(plan(direction));
    FUSED_MHA_TRY(check_input("q", params_.q, q_shape_));
    FUSED_MHA_TRY(check_input("k", params_.k, k_shape_));
    FUSED_MHA_TRY(check_input("v", params_.v, v_shape_));
    FUSED_MHA_TRY(check_pointer("out", params_.out.data, element_bytes()));
    if (has_lengths() && problem_.outer != 1) return unsupported("lengths need outer == 1");
    if (plan_.workspace_bytes > 0 && (!params_.workspace || !is_aligned(params_.workspace) ||
                                      params_.workspace_size < plan_.workspace_bytes)) {
      return invalid("workspace must be aligned and hold " + std::to_string(plan_.workspace_bytes) +
                     " bytes");
    }
    for (const Launch& launch : plan_.launches)
      FUSED_MHA_TRY(load_kernel(*launch.kernel, problem_.dtype));
    return {};
  }

  bool is_sm90() const { return plan_.launches.front().kernel->family == 90; }
  int element_bytes() const { return fused_mha::element_bytes(problem_.dtype); }
  int run_elements() const { return kRunBytes / element_bytes(); }

  bool has_lengths() const { return params_.q_lengths.data || params_.kv_lengths.data; }

  template <class Pointer>
  bool has_aligned_rows(const View<Pointer>& view, Shape shape) const {
    const auto fits = [&](int64_t size, int64_t stride) {
      return size == 1 || (stride >= 0 && stride % run_elements() == 0);
    };
    const Strides& s = view.strides;
    return is_aligned(view.data) && (shape.channels == 1 || s.channel == 1) &&
           fits(problem_.outer, s.outer) && fits(problem_.batch, s.batch) &&
           fits(shape.rows, s.row) && fits(shape.heads, s.head);
  }

  Status check_input(const char* name, const Input& view, Shape shape) const {
    FUSED_MHA_TRY(check_pointer(name, view.data, element_bytes()));
    if (has_aligned_rows(view, shape)) return {};
    return unsupported(std::string(name) + " needs contiguous rows aligned to 16 bytes");
  }

  Destination destination(const Output& view, Shape shape) const {
    return {view, static_cast<int>(shape.rows), static_cast<int>(shape.channels),
            has_aligned_rows(view, shape) && shape.channels % run_elements() == 0};
  }

  Status map(const Input& view, Shape shape, const Lengths& lengths, int box_rows,
             sm90::TensorMap& to) const {
    const sm90::InputTensor tensor{view, shape.rows, shape.heads, shape.channels,
                                   lengths.data != nullptr};
    return sm90::make_tensor_map(problem_, tensor, box_rows, to);
  }

  Status map(const Input& view, Shape shape, const Lengths&, int, portable::Source& to) const {
    to = {view, static_cast<int>(shape.channels)};
    return {};
  }

  template <class Source>
  Status map_backward_inputs(const Tiling& tiling, BackwardArguments<Source>& to) const {
    const bool owns_keys = tiling.owner() == Owner::kKeys;
    const int queries = owns_keys ? tiling.columns : tiling.rows;
    const int keys = owns_keys ? tiling.rows : tiling.columns;
    FUSED_MHA_TRY(map(params_.q, q_shape_, params_.q_lengths, queries, to.owned));
    FUSED_MHA_TRY(map(params_.grad_out, out_shape_, params_.q_lengths, queries, to.owned_value));
    FUSED_MHA_TRY(map(params_.k, k_shape_, params_.kv_lengths, keys, to.streamed));
    FUSED_MHA_TRY(map(params_.v, v_shape_, params_.kv_lengths, keys, to.streamed_value));
    if (owns_keys) {
      std::swap(to.owned, to.streamed);
      std::swap(to.owned_value, to.streamed_value);
    }
    return {};
  }

  template <class T>
  T* in_workspace(size_t offset) const {
    return reinterpret_cast<T*>(static_cast<char*>(params_.workspace) + offset);
  }

  PartialSums sums(PlannedSums planned) const {
    if (planned.exists()) planned.sums.data = in_workspace<float>(planned.offset);
    return planned.sums;
  }

  /// Null where equal turns balance the blocks as well.
  int* counter(int index) const {
    const bool needed = plan_.launches[index].may_count && (plan_.uneven || has_lengths());
    return needed ? in_workspace<int>(0) + index : nullptr;
  }

  Scheduler scheduler(int index) const {
    const Launch& launch = plan_.launches[index];
    return Scheduler(problem_, Sequences(problem_, params_.q_lengths, params_.kv_lengths),
                     launch.kernel->tiling.owner(), launch.partition, counter(index));
  }

  Status run(const Launch& launch, void* arguments) const {
    const Kernel& kernel = *launch.kernel;
    return as_status(cudaLaunchKernel(kernel.function(problem_.dtype), launch.blocks,
                                      kernel.threads, &arguments, kernel.code.shared_bytes,
                                      params_.stream));
  }

  const Params& params_;
  const Problem& problem_;
  const Shape q_shape_, k_shape_, v_shape_, out_shape_;
  Plan plan_;
  DeviceScope scope_;
};

bool has_no_items(const Problem& problem) { return problem.outer == 0 || problem.batch == 0; }

}  // namespace

size_t workspace_bytes(const Params& params, Direction direction) {
  return Call(params).workspace_bytes(direction);
}

size_t workspace_bytes(const Params& params) {
  return std::max(workspace_bytes(params, Direction::kForward),
                  workspace_bytes(params, Direction::kBackward));
}

Status forward(const Params& params) {
  const bool writes_nothing = has_no_items(params.problem) || params.problem.queries == 0;
  return writes_nothing ? Status{} : Call(params).forward();
}

Status backward(const Params& params) {
  return has_no_items(params.problem) ? Status{} : Call(params).backward();
}

}  // namespace fused_mha
