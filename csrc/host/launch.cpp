// `forward` and `backward`: make the plan, and launch its kernels.
#include "host/launch.h"

#include <cfloat>

#include "core/launch.h"
#include "core/schedule.h"
#include "core/side_kernels.h"
#include "decode/plan.h"
#include "host/device.h"
#include "host/features.h"
#include "host/lone_query.h"
#include "host/status.h"
#include "host/tensors.h"
#include "sparse/plan.h"

namespace fused_mha {
namespace {

/// One checked and planned call.
class Call {
 public:
  Call(const Params& params, Plan& plan)
      : tensors_(params), params_(tensors_.params), problem_(params_.problem), plan_(plan) {}

  size_t workspace_bytes(Direction direction) {
    return plan(direction).ok() ? plan_.workspace_bytes : 0;
  }

  Status forward() {
    FUSED_MHA_TRY(begin(Direction::kForward));
    return plan_.heads_are_queries ? Call(with_heads_as_queries(params_), plan_).run_forward()
                                   : run_forward();
  }

  Status backward() {
    FUSED_MHA_TRY(begin(Direction::kBackward));
    return is_sm90() ? run_backward<sm90::TensorMap>() : run_backward<portable::Source>();
  }

 private:
  Status run_forward() {
    return is_sm90() ? run_forward<sm90::TensorMap>() : run_forward<portable::Source>();
  }

  template <class Source>
  Status run_forward() {
    const Launch& launch = plan_.launches.front();
    const Tiling& tiling = launch.kernel->tiling;
    ForwardArguments<Source> to{};
    const Split& split = plan_.split;
    FUSED_MHA_TRY(map(params_.q, split.q, tensors_.q, tiling.rows, tiling.head_size, to.q));
    FUSED_MHA_TRY(map(params_.k, split.k, tensors_.k, tiling.columns, tiling.head_size, to.k));
    const auto map_values = [&](int first) {
      const int bytes = element_bytes(problem_.dtype);
      Input v = params_.v;
      Output out = params_.out;
      v.data = static_cast<const char*>(v.data) + first * bytes;
      out.data = static_cast<char*>(out.data) + first * out.strides.channel * bytes;
      Shape v_shape = tensors_.v, out_shape = tensors_.out;
      v_shape.channels = out_shape.channels =
          std::min<int64_t>(problem_.value_size - first, tiling.value_size);
      to.out = tensors_.destination(out, out_shape);
      return map(v, split.v, v_shape, tiling.columns, tiling.value_size, to.v);
    };
    FUSED_MHA_TRY(map_values(0));
    to.split = split_factors(Owner::kQueries);
    to.scheduler = Scheduler(params_, launch.partition, counter(0));
    to.scoring = scoring(launch);
    if (to.scoring.bias_is_staged) FUSED_MHA_TRY(tensors_.map_bias(tiling.rows, to.bias));
    to.sinks = params_.sinks;
    to.lse = params_.lse;
    to.lse_residual = params_.lse_residual;
    to.lse_layout = RowLayout(params_);

    FUSED_MHA_TRY(read_inputs());
    if constexpr (std::is_same_v<Source, portable::Source>) {
      if (launch.kernel->method == Method::kDecode) {
        FUSED_MHA_TRY(start(*launch.kernel, launch.blocks, to, launch.decode));
        return launch.decode.handover_count ? as_status(decode::merge(params_, to, launch.decode))
                                            : Status{};
      }
    }
    FUSED_MHA_TRY(run(launch, to, counter(0)));
    if (problem_.value_size <= tiling.value_size) return {};
    FUSED_MHA_TRY(map_values(tiling.value_size));  // See `value_slices`.
    return run(launch, to, counter(0));
  }

  template <class Source>
  Status run_backward() {
    const float gain = Dropout(params_).gain, factor = gain * problem_.scale;
    const Gradient grad_q{tensors_.destination(params_.grad_q, tensors_.q), plan_.grad_q, factor};
    const Gradient grad_k{tensors_.destination(params_.grad_k, tensors_.k), plan_.grad_k, factor};
    const Gradient grad_v{tensors_.destination(params_.grad_v, tensors_.v), plan_.grad_v, gain};
    const int launches = static_cast<int>(plan_.launches.size());
    const Launch& first = plan_.launches.front();
    const PartialSums added_sums = first.pass == Pass::kDqDkDv ? grad_q.sums : PartialSums{};

    std::vector<BackwardArguments<Source>> all_arguments(launches);
    for (int index = 0; index < launches; ++index) {
      const Launch& launch = plan_.launches[index];
      BackwardArguments<Source>& to = all_arguments[index];
      to.scheduler = Scheduler(params_, launch.partition, counter(index));
      to.scoring = scoring(launch);
      FUSED_MHA_TRY(map_backward_inputs(launch.kernel->tiling, to));
      to.makes_delta = launch.makes_delta;
      if (to.makes_delta) {
        const Tiling& tiling = launch.kernel->tiling;
        FUSED_MHA_TRY(tensors_.map({params_.out.data, params_.out.strides}, tensors_.out,
                                   tiling.rows, tiling.value_size, to.out));
      }
      to.statistics = plan_.statistics;
      to.row_sums = launch.row_sums;
      to.grad_owned = launch.kernel->tiling.owner() == Owner::kKeys ? grad_k : grad_q;
      to.grad_v = grad_v;
      to.grad_q_sums = added_sums;
      if (launch.pass != Pass::kDbias) continue;
      to.grad_owned = grad_bias(launch);
      to.bias_pass = {BiasScheduler(launch.bias_partition), static_cast<int>(problem_.queries),
                      params_.bias.is_float32};
    }

    FUSED_MHA_TRY(read_inputs());
    const RowSums& row_sums = first.row_sums;
    if (row_sums.data) {
      FUSED_MHA_TRY(
          cudaMemsetAsync(row_sums.data, 0, row_sums.floats() * sizeof(float), params_.stream));
    }
    if (plan_.statistics.lse_log2)
      FUSED_MHA_TRY(prepare_backward(params_, plan_.statistics, !first.makes_delta, plan_.counters,
                                     launches, added_sums));
    for (int index = 0; index < launches; ++index) {
      const Launch& launch = plan_.launches[index];
      FUSED_MHA_TRY(run(launch, all_arguments[index], nullptr));
      if (launch.bias_sums.data)
        FUSED_MHA_TRY(round_sums(params_,
                                 params_.bias.is_float32 ? DType::kFloat32 : problem_.dtype,
                                 {{grad_bias(launch), bias_shape()}}));
    }
    if (row_sums.data) FUSED_MHA_TRY(finish_row_sums(params_, plan_.statistics, row_sums));
    const Sequences sequences(params_);
    const int batch = static_cast<int>(problem_.batch);
    const SumsShape queries{batch, static_cast<int>(problem_.heads), sequences.queries},
        keys{batch, static_cast<int>(problem_.kv_heads), sequences.keys};
    return as_status(
        round_sums(params_, problem_.dtype, {{grad_q, queries}, {grad_k, keys}, {grad_v, keys}}));
  }

  Status plan(Direction direction) {
    DeviceFacts facts;
    FUSED_MHA_TRY(scope_.enter(params_.device));
    FUSED_MHA_TRY(scope_.facts(problem_.arch, facts));
    return make_plan(params_, direction, facts, plan_);
  }

  Status begin(Direction direction) {
    const bool is_planned = !plan_.launches.empty();
    FUSED_MHA_TRY(is_planned ? scope_.enter(params_.device) : plan(direction));
    params_.problem.arch = plan_.arch;
    if (is_planned) return {};
    FUSED_MHA_TRY(tensors_.check(direction));
    if (plan_.workspace_bytes > 0 && (!check_pointer("", params_.workspace, kRunBytes).ok() ||
                                      params_.workspace_size < plan_.workspace_bytes)) {
      return invalid("workspace must be aligned and hold " + std::to_string(plan_.workspace_bytes) +
                     " bytes");
    }
    for (const Launch& launch : plan_.launches)
      FUSED_MHA_TRY(load_kernel(*launch.kernel, problem_.dtype));
    return {};
  }

  bool is_sm90() const { return plan_.launches.front().kernel->family == 90; }

  int* counter(int index) const {
    return plan_.launches[index].counts ? plan_.counters + index : nullptr;
  }

  Scoring scoring(const Launch& launch) const {
    Scoring to;
    to.masks = {{plan_.survey.tile_map(params_), problem_},
                params_.q_segment_ids,
                params_.kv_segment_ids,
                launch.partition.lists.data != nullptr,
                (has_tile_map(params_) ? Step::kMasked : 0) |
                    (params_.q_segment_ids.data ? Step::kSegmented : 0) |
                    (params_.bias.data ? Step::kBiased : 0)};
    to.has_softcap = has_softcap(problem_);
    to.has_sum = has_sum(params_);
    if (to.has_softcap)
      to.before_tanh = std::clamp(problem_.scale / problem_.softcap, -FLT_MAX, FLT_MAX);
    to.before_sum = to.has_softcap ? problem_.softcap : problem_.scale;
    to.scale = Scale(to.has_sum ? 1 : to.before_sum);
    to.bias = params_.bias;
    to.slopes = params_.alibi_slopes;
    to.dropout = Dropout(params_);
    to.bias_is_staged = launch.kernel->stages_bias && can_stage_bias(params_, launch.pass);
    return to;
  }

  /// Surveys them, and splits them.
  Status read_inputs() const {
    if (plan_.split.parts) FUSED_MHA_TRY(split_inputs(params_, plan_.split));
    return as_status(make_survey(params_, plan_.survey));
  }

  /// Maps an input, or else its split form.
  template <class Source>
  Status map(const Input& input, const Split::Tensor& split, Shape shape, int rows, int channels,
             Source& to) const {
    if (!plan_.split.parts) return tensors_.map(input, shape, rows, channels, to);
    if (!split.view.data) return tensors_.map_floats(input, shape, rows, channels, to);
    shape.heads *= plan_.split.parts;
    shape.channels = split.view.strides.row;
    return tensors_.map({split.view.data, split.view.strides}, shape, rows, channels, to);
  }

  SplitFactors split_factors(Owner owner) const {
    const Split& split = plan_.split;
    SplitFactors to{split.q.factors, split.grad_out.factors, split.k.factors,
                    split.v.factors, split.channels,         split.scales_channels};
    if (owner == Owner::kKeys) {
      std::swap(to.owned, to.streamed);
      std::swap(to.owned_value, to.streamed_value);
    }
    return to;
  }

  Gradient grad_bias(const Launch& launch) const {
    return {tensors_.destination(params_.grad_bias), launch.bias_sums, Dropout(params_).gain};
  }

  SumsShape bias_shape() const {
    const PerDimension sizes = own_sizes(problem_, params_.grad_bias.strides);
    Side rows;
    rows.size = static_cast<int>(sizes[kQuery]);
    return {static_cast<int>(sizes[kBatch]), static_cast<int>(sizes[kHead]), rows,
            sizes[kQuery] < problem_.queries};
  }

  template <class Source>
  Status map_backward_inputs(const Tiling& tiling, BackwardArguments<Source>& to) const {
    const bool owns_keys = tiling.owner() == Owner::kKeys;
    const int queries = owns_keys ? tiling.columns : tiling.rows;
    const int keys = owns_keys ? tiling.rows : tiling.columns;
    const Split& split = plan_.split;
    FUSED_MHA_TRY(map(params_.q, split.q, tensors_.q, queries, tiling.head_size, to.owned));
    FUSED_MHA_TRY(map(params_.grad_out, split.grad_out, tensors_.out, queries, tiling.value_size,
                      to.owned_value));
    FUSED_MHA_TRY(map(params_.k, split.k, tensors_.k, keys, tiling.head_size, to.streamed));
    FUSED_MHA_TRY(map(params_.v, split.v, tensors_.v, keys, tiling.value_size, to.streamed_value));
    to.split = split_factors(tiling.owner());
    if (owns_keys) {
      std::swap(to.owned, to.streamed);
      std::swap(to.owned_value, to.streamed_value);
    }
    return to.scoring.bias_is_staged ? tensors_.map_bias(queries, to.bias) : Status{};
  }

  /// A kernel may take fewer arguments than it is given.
  template <class... Arguments>
  Status start(const Kernel& kernel, int blocks, const Arguments&... arguments) const {
    void* pointers[] = {const_cast<Arguments*>(&arguments)...};
    return as_status(launch_function(kernel.function(problem_.dtype), blocks, kernel.threads,
                                     kernel.code.shared_bytes, params_, pointers));
  }

  /// Zeroes `counter` first, if given.
  template <class Arguments>
  Status run(const Launch& launch, Arguments& arguments, int* counter) const {
    const Kernel& kernel = *launch.kernel;
    const Tiling& tiling = kernel.tiling;
    if (launch.pass != Pass::kDbias) {
      const Schedule schedule{arguments.scheduler, tiling.owner(), tiling.rows, tiling.columns,
                              arguments.scoring.masks.flags};
      FUSED_MHA_TRY(make_schedule(params_, plan_.survey, schedule, counter));
    }
    if (kernel.method == Method::kTiles) return start(kernel, launch.blocks, arguments);
    if (kernel.method == Method::kShort) {
      return start(kernel, launch.blocks, arguments, launch.steps,
                   few_keys::BackwardExtras{params_.sinks, params_.grad_lse, RowLayout(params_),
                                            tensors_.destination(params_.grad_q, tensors_.q),
                                            launch.bias_sums});
    }
    if (launch.gather.pieces > 0) {
      const sparse::Gather pieces = sparse::for_pieces(launch.gather, problem_);
      FUSED_MHA_TRY(start(kernel, pieces.grid.blocks, arguments, pieces));
    }
    return start(kernel, launch.blocks, arguments, launch.gather);
  }

  const Tensors tensors_;
  Params params_;
  const Problem& problem_;
  Plan& plan_;
  DeviceScope scope_;
};

bool has_no_items(const Problem& problem) { return problem.outer == 0 || problem.batch == 0; }

}  // namespace

size_t workspace_bytes(const Params& params, Direction direction) {
  Plan plan;
  return Call(params, plan).workspace_bytes(direction);
}

size_t workspace_bytes(const Params& params) {
  return std::max(workspace_bytes(params, Direction::kForward),
                  workspace_bytes(params, Direction::kBackward));
}

Status run(const Params& params, Direction direction, Plan& plan) {
  if (has_no_items(params.problem)) return {};
  if (direction == Direction::kBackward) return Call(params, plan).backward();
  return params.problem.queries == 0 ? Status{} : Call(params, plan).forward();
}

Status forward(const Params& params) {
  Plan plan;
  return run(params, Direction::kForward, plan);
}

Status backward(const Params& params) {
  Plan plan;
  return run(params, Direction::kBackward, plan);
}

}  // namespace fused_mha
