// The Python module `fused_mha._C`. It knows addresses and strides, and nothing of PyTorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "fused_mha/interleaved.h"
#include "host/device.h"
#include "host/replay.h"
#include "sparse/pack.h"

namespace py = pybind11;
using namespace py::literals;

namespace fused_mha {
namespace {

/// An address and five strides.
using Tensor = std::pair<uintptr_t, std::array<int64_t, 5>>;

template <class T = void>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

template <class ViewType, class T = void>
ViewType view(const Tensor& tensor) {
  const auto& [address, s] = tensor;
  return {pointer<T>(address), {s[0], s[1], s[2], s[3], s[4]}};
}

template <class T>
struct OverScores {
  const T* data;
  ScoreStrides strides;
};

void check(const Status& status) {
  if (status.code == Status::Code::kInvalidArgument) throw py::value_error(status.message);
  if (!status.ok()) throw std::runtime_error("fused_mha: " + status.message);
}

template <class T>
auto set_per_item(PerItem<T> Params::* member) {
  return [member](Params& params, uintptr_t address, int64_t item_stride) {
    params.*member = {pointer<T>(address), item_stride};
  };
}

auto set_indices(Indices Params::* member) {
  return [member](Params& params, uintptr_t address, bool is_int64) {
    params.*member = {pointer(address), is_int64};
  };
}

template <Status (*kFunction)(const Params&)>
void run_once(Params& params, uintptr_t workspace, size_t workspace_size, uintptr_t stream) {
  params.workspace = pointer(workspace);
  params.workspace_size = workspace_size;
  params.stream = pointer<CUstream_st>(stream);
  const py::gil_scoped_release released;
  check(kFunction(params));
}

bool run_again(Replay& shared, const std::vector<uintptr_t>& addresses, uintptr_t workspace,
               uintptr_t stream) {
  Replay own = shared;  // Another thread may use that one while this one launches.
  if (!own.move_to(addresses, pointer(workspace), pointer<CUstream_st>(stream))) return false;
  {
    const py::gil_scoped_release released;
    check(own.run());
  }
  shared = own;
  return true;
}

/// Why no kernel takes the problem, or else its workspace and launches.
py::tuple describe_plan(const Params& params, Direction direction, int multiprocessors) {
  const Problem& problem = params.problem;
  Plan plan;
  const Status status = make_plan(params, direction, {problem.arch, multiprocessors}, plan);
  if (status.code == Status::Code::kUnsupported)
    return py::make_tuple(status.message, 0, py::list());
  check(status);
  py::list launches;
  for (const Launch& launch : plan.launches) {
    const Kernel& kernel = *launch.kernel;
    const Tiling& tiling = kernel.tiling;
    const bool owns_keys = tiling.owner() == Owner::kKeys;
    launches.append(py::dict(
        "kernel"_a = kernel.name, "query_tile"_a = owns_keys ? tiling.columns : tiling.rows,
        "key_tile"_a = owns_keys ? tiling.rows : tiling.columns,
        "splits"_a = launch.partition.splits * launch.bias_partition.splits,
        "blocks"_a = launch.blocks, "shared_bytes"_a = kernel.code.shared_bytes,
        "is_built"_a = kernel.function(problem.dtype) != nullptr));
  }
  return py::make_tuple(py::none(), plan.workspace_bytes, launches);
}

/// Nothing if this build's kernels do not take the problem.
std::optional<size_t> workspace_bytes_if_built(const Params& params, Direction direction,
                                               int multiprocessors) {
  Plan plan;
  const Status status = make_plan(params, direction, {params.problem.arch, multiprocessors}, plan);
  if (status.code == Status::Code::kUnsupported) return std::nullopt;
  check(status);
  for (const Launch& launch : plan.launches) {
    if (!launch.kernel->function(params.problem.dtype)) return std::nullopt;
  }
  return plan.workspace_bytes;
}

/// Why `device` cannot run this build's kernels for `arch` and `dtype`, if it cannot.
std::optional<std::string> missing_code(int device, int arch, DType dtype) {
  const Status status = runs_on(device, arch, dtype);
  if (status.code == Status::Code::kUnsupported) return status.message;
  check(status);
  return std::nullopt;
}

/// The sizes are those of `sparse::Csr`.
void pack_csr(uintptr_t offsets, uintptr_t columns, bool is_int64, int64_t groups, int64_t entries,
              std::array<int, 3> sizes, uintptr_t cells, uintptr_t bitmaps, int device,
              uintptr_t stream) {
  const sparse::Csr csr{{pointer(offsets), is_int64},
                        {pointer(columns), is_int64},
                        groups,
                        entries,
                        sizes[0],
                        sizes[1],
                        sizes[2]};
  check(sparse::pack(csr, pointer<int32_t>(cells), pointer<uint32_t>(bitmaps), device,
                     pointer<CUstream_st>(stream)));
}

void bind_attention(py::module_& module) {
  py::class_<Params>(module, "Params")
      .def(py::init([](const Problem& problem, int device) {
        Params params{problem};
        params.device = device;
        return params;
      }))
      .def("set_tensors",
           [](Params& params, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
              uintptr_t lse, uintptr_t lse_residual) {
             params.q = view<Input>(q);
             params.k = view<Input>(k);
             params.v = view<Input>(v);
             params.out = view<Output>(out);
             params.lse = pointer<float>(lse);
             params.lse_residual = pointer<float>(lse_residual);
           })
      .def("set_gradients",
           [](Params& params, const Tensor& grad_out, uintptr_t grad_lse, const Tensor& grad_q,
              const Tensor& grad_k, const Tensor& grad_v) {
             params.grad_out = view<Input>(grad_out);
             params.grad_lse = pointer<float>(grad_lse);
             params.grad_q = view<Output>(grad_q);
             params.grad_k = view<Output>(grad_k);
             params.grad_v = view<Output>(grad_v);
           })
      .def("set_q_lengths", set_indices(&Params::q_lengths))
      .def("set_kv_lengths", set_indices(&Params::kv_lengths))
      .def("set_q_offsets", set_indices(&Params::q_offsets))
      .def("set_kv_offsets", set_indices(&Params::kv_offsets))
      .def("set_pages",
           [](Params& params, uintptr_t table, bool is_int64, int64_t item_stride, int64_t size,
              int64_t count) {
             params.pages = {{pointer(table), is_int64}, item_stride, size, count};
           })
      .def("set_q_segment_ids", set_per_item(&Params::q_segment_ids))
      .def("set_kv_segment_ids", set_per_item(&Params::kv_segment_ids))
      .def("set_alibi_slopes", set_per_item(&Params::alibi_slopes))
      .def("set_sinks", set_per_item(&Params::sinks))
      .def("set_seeds",
           [](Params& params, uintptr_t address, int64_t items_each) {
             params.seeds = {pointer<uint32_t>(address), items_each};
           })
      .def("set_mask",
           [](Params& params, const Tensor& mask, int element_bytes) {
             params.mask = view<Mask>(mask);
             params.mask.element_bytes = element_bytes;
           })
      .def("set_tile_map",
           [](Params& params, const Tensor& cells, uintptr_t bitmaps, int64_t count,
              TileMap::Spread spread) {
             const auto [data, strides] = view<OverScores<int32_t>, int32_t>(cells);
             params.tile_map = {data, strides, pointer<uint32_t>(bitmaps), count, spread};
           })
      .def("set_entry_lists",
           [](Params& params, const Tensor& offsets, uintptr_t indices, int64_t entries) {
             const auto [data, strides] = view<OverScores<int64_t>, int64_t>(offsets);
             params.entry_lists = {data, strides, pointer<int32_t>(indices),
                                   pointer<int32_t>(indices) + entries, entries};
           })
      .def(
          "set_grad_entry_bias",
          [](Params& params, const Tensor& to) { params.grad_entry_bias = view<BiasGradient>(to); })
      .def("set_bias",
           [](Params& params, const Tensor& bias, bool is_float32) {
             params.bias = view<Bias>(bias);
             params.bias.is_float32 = is_float32;
           })
      .def("set_grad_bias",
           [](Params& params, const Tensor& to) { params.grad_bias = view<BiasGradient>(to); })
      .def("set_row_gradients",
           [](Params& params, uintptr_t row_bias, uintptr_t alibi_slopes, uintptr_t sinks) {
             params.grad_row_bias = pointer<float>(row_bias);
             params.grad_alibi_slopes = pointer<float>(alibi_slopes);
             params.grad_sinks = pointer<float>(sinks);
           })
      .def("addresses",
           [](Params& params) {
             std::vector<uintptr_t> addresses;
             for_each_tensor(params, [&](const void* data) {
               addresses.push_back(reinterpret_cast<uintptr_t>(data));
             });
             return addresses;
           })
      .def("plan", &describe_plan)
      .def("workspace_bytes_if_built", &workspace_bytes_if_built)
      .def("forward", &run_once<forward>)
      .def("backward", &run_once<backward>);
  py::class_<Replay>(module, "Replay")
      .def(py::init<const Params&, Direction>())
      .def("run", &run_again);
}

/// An address, and the strides of the first two dimensions.
using Matrices = std::pair<uintptr_t, std::array<int64_t, 2>>;

interleaved::Input unwrap(const Matrices& tensor) { return {pointer(tensor.first), tensor.second}; }

interleaved::Output unwrap(uintptr_t address) { return {pointer(address)}; }

template <class Argument>
using Wrapped =
    std::conditional_t<std::is_same_v<Argument, interleaved::Input>, Matrices, uintptr_t>;

template <class... Arguments>
auto wrap(Status (*function)(const interleaved::Params&, Arguments...)) {
  return [function](const interleaved::Params& params, Wrapped<Arguments>... arguments) {
    const py::gil_scoped_release released;
    check(function(params, unwrap(arguments)...));
  };
}

void bind_interleaved(py::module_& module) {
  using namespace interleaved;
  py::class_<interleaved::Params>(module, "Interleaved")
      .def(py::init([](DType dtype, int arch, int64_t batch, int64_t queries, int64_t keys,
                       int64_t heads, int64_t head_size, int device, uintptr_t stream) {
        return interleaved::Params{dtype,     arch,   batch,
                                   queries,   keys,   heads,
                                   head_size, device, pointer<CUstream_st>(stream)};
      }))
      .def("selfatt_qk", wrap(selfatt_qk))
      .def("selfatt_qk_backward", wrap(selfatt_qk_backward))
      .def("selfatt_valatt", wrap(selfatt_valatt))
      .def("selfatt_valatt_backward", wrap(selfatt_valatt_backward))
      .def("encdec_qk", wrap(encdec_qk))
      .def("encdec_qk_backward", wrap(encdec_qk_backward))
      .def("encdec_valatt", wrap(encdec_valatt))
      .def("encdec_valatt_backward", wrap(encdec_valatt_backward));
}

}  // namespace
}  // namespace fused_mha

PYBIND11_MODULE(_C, module) {
  using namespace fused_mha;

  py::enum_<DType>(module, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32);
  py::enum_<Causal>(module, "Causal")
      .value("none", Causal::kNone)
      .value("bottom_right", Causal::kBottomRight)
      .value("top_left", Causal::kTopLeft);
  py::enum_<TileMap::Spread>(module, "Spread")
      .value("any", TileMap::Spread::kAny)
      .value("scattered", TileMap::Spread::kScattered)
      .value("partial", TileMap::Spread::kPartial);
  py::enum_<Direction>(module, "Direction")
      .value("forward", Direction::kForward)
      .value("backward", Direction::kBackward);

  py::class_<Problem>(module, "Problem")
      .def(py::init<DType, int, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                    int64_t, int64_t, int64_t, float, float, double, Causal, int64_t, int64_t,
                    int64_t, int64_t, bool, bool, bool, bool>(),
           "dtype"_a, "arch"_a, "outer"_a, "batch"_a, "queries"_a, "keys"_a, "heads"_a,
           "kv_heads"_a, "head_size"_a, "value_size"_a, "packed_queries"_a, "packed_keys"_a,
           "scale"_a, "softcap"_a, "dropout_p"_a, "causal"_a, "window_left"_a, "window_right"_a,
           "query_position"_a, "key_position"_a, "deterministic"_a, "is_key_shard"_a,
           "forward_without_workspace"_a = false, "is_inference"_a);

  bind_attention(module);
  bind_interleaved(module);
  module.def("family_for", [](int arch, DType dtype) { return family_for(arch, dtype, true); });
  module.def("pack_csr", &pack_csr);
  module.def("missing_code", &missing_code);
}
