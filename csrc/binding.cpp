// The Python module `fused_mha._C`. It knows addresses and strides, and nothing of PyTorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "fused_mha/interleaved.h"
#include "host/device.h"

namespace py = pybind11;
using namespace py::literals;

namespace fused_mha {
namespace {

/// An address and `Strides`.
using Tensor = std::pair<uintptr_t, std::array<int64_t, 5>>;
/// An address, or 0, and whether the elements are int64.
using LengthsTensor = std::pair<uintptr_t, bool>;
/// The workspace's address and size, the device and the stream.
using Context = std::tuple<uintptr_t, size_t, int, uintptr_t>;

template <class ViewType>
ViewType view(const Tensor& tensor) {
  const auto& [address, s] = tensor;
  return {reinterpret_cast<void*>(address), {s[0], s[1], s[2], s[3], s[4]}};
}

void check(const Status& status) {
  if (status.code == Status::Code::kInvalidArgument) throw py::value_error(status.message);
  if (!status.ok()) throw std::runtime_error("fused_mha: " + status.message);
}

Params make_params(const Problem& problem, const Context& context, const Tensor& q, const Tensor& k,
                   const Tensor& v, LengthsTensor q_lengths, LengthsTensor kv_lengths,
                   const Tensor& out, uintptr_t lse) {
  const auto& [workspace, workspace_size, device, stream] = context;
  Params params;
  params.problem = problem;
  params.q = view<Input>(q);
  params.k = view<Input>(k);
  params.v = view<Input>(v);
  params.q_lengths = {reinterpret_cast<void*>(q_lengths.first), q_lengths.second};
  params.kv_lengths = {reinterpret_cast<void*>(kv_lengths.first), kv_lengths.second};
  params.out = view<Output>(out);
  params.lse = reinterpret_cast<float*>(lse);
  params.workspace = reinterpret_cast<void*>(workspace);
  params.workspace_size = workspace_size;
  params.device = device;
  params.stream = reinterpret_cast<cudaStream_t>(stream);
  return params;
}

/// Why no kernel takes the problem, or else its workspace and launches.
py::tuple describe_plan(const Problem& problem, Direction direction, int multiprocessors) {
  Plan plan;
  const Status status = make_plan(problem, direction, {problem.arch, multiprocessors}, plan);
  if (status.code == Status::Code::kUnsupported)
    return py::make_tuple(status.message, 0, py::list());
  check(status);
  py::list launches;
  for (const Launch& launch : plan.launches) {
    const Kernel& kernel = *launch.kernel;
    const Tiling& tiling = kernel.tiling;
    const bool owns_keys = tiling.owner() == Owner::kKeys;
    launches.append(py::dict("kernel"_a = kernel.name,
                             "query_tile"_a = owns_keys ? tiling.columns : tiling.rows,
                             "key_tile"_a = owns_keys ? tiling.rows : tiling.columns,
                             "splits"_a = launch.partition.splits, "blocks"_a = launch.blocks,
                             "shared_bytes"_a = kernel.code.shared_bytes,
                             "is_built"_a = kernel.function(problem.dtype) != nullptr));
  }
  return py::make_tuple(py::none(), plan.workspace_bytes, launches);
}

/// Why `device` cannot run this build's kernels for `arch` and `dtype`, if it cannot.
std::optional<std::string> missing_code(int device, int arch, DType dtype) {
  const Status status = runs_on(device, arch, dtype);
  if (status.code == Status::Code::kUnsupported) return status.message;
  check(status);
  return std::nullopt;
}

/// An address, and the strides of the first two dimensions.
using Matrices = std::pair<uintptr_t, std::array<int64_t, 2>>;

interleaved::Input unwrap(const Matrices& tensor) {
  return {reinterpret_cast<void*>(tensor.first), tensor.second};
}

interleaved::Output unwrap(uintptr_t address) { return {reinterpret_cast<void*>(address)}; }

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
                                   head_size, device, reinterpret_cast<cudaStream_t>(stream)};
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
  py::enum_<Direction>(module, "Direction")
      .value("forward", Direction::kForward)
      .value("backward", Direction::kBackward);

  py::class_<Problem>(module, "Problem")
      .def(py::init<DType, int, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                    int64_t, float, Causal, int64_t, int64_t, int64_t, int64_t, bool>(),
           "dtype"_a, "arch"_a, "outer"_a, "batch"_a, "queries"_a, "keys"_a, "heads"_a,
           "kv_heads"_a, "head_size"_a, "value_size"_a, "scale"_a, "causal"_a, "window_left"_a,
           "window_right"_a, "query_position"_a, "key_position"_a, "deterministic"_a);

  bind_interleaved(module);
  module.def("plan", &describe_plan);
  module.def("missing_code", &missing_code);

  py::class_<Params>(module, "Params")
      .def(py::init(&make_params))
      .def(
          "forward", [](const Params& params) { check(forward(params)); },
          py::call_guard<py::gil_scoped_release>())
      .def(
          "backward",
          [](Params params, const Tensor& grad_out, uintptr_t grad_lse, const Tensor& grad_q,
             const Tensor& grad_k, const Tensor& grad_v) {
            params.grad_out = view<Input>(grad_out);
            params.grad_lse = reinterpret_cast<float*>(grad_lse);
            params.grad_q = view<Output>(grad_q);
            params.grad_k = view<Output>(grad_k);
            params.grad_v = view<Output>(grad_v);
            check(backward(params));
          },
          py::call_guard<py::gil_scoped_release>());
}
