// Tensors that live on both host and device, and attention in double precision to judge them by.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "fused_mha/attention.h"

namespace fused_mha::testing {

/// An SM to plan for, and a dtype.
using Target = std::pair<int, DType>;

inline constexpr Target kTargets[] = {
    {50, DType::kFloat16}, {50, DType::kBFloat16}, {50, DType::kFloat32},  {70, DType::kFloat16},
    {75, DType::kFloat16}, {80, DType::kFloat16},  {80, DType::kBFloat16}, {86, DType::kFloat16},
    {90, DType::kFloat16}, {90, DType::kBFloat16}, {70, DType::kFloat32},  {75, DType::kBFloat16},
    {75, DType::kFloat32}, {86, DType::kFloat32},  {90, DType::kFloat32}};

/// The current GPU's compute capability, or 0 without one.
int gpu_arch();

/// Device memory that starts as all ones, which is NaN in every float type.
std::shared_ptr<void> poisoned_memory(size_t bytes);

template <class T>
std::shared_ptr<void> upload(const std::vector<T>& values) {
  const auto memory = poisoned_memory(values.size() * sizeof(T));
  cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  return memory;
}

/// `[batch, row, head, channel]`, and NaN until it is written.
class Tensor {
 public:
  Tensor(DType dtype, int batch, int rows, int heads, int channels, bool heads_first = false);

  /// Fills each item up to its length, if there are lengths.
  void randomise(const std::vector<int32_t>& lengths = {});
  void download();
  /// Moves the first `lengths[item]` rows of each item together on the device.
  std::shared_ptr<void> packed(const std::vector<int32_t>& lengths) const;

  double& at(int item, int row, int head, int channel) {
    return values_[item * strides_.batch + row * strides_.row + head * strides_.head + channel];
  }
  const std::vector<double>& values() const { return values_; }
  int batch() const { return batch_; }
  void clear() { values_.assign(values_.size(), 0); }

  Input input() const { return {memory_.get(), strides_}; }
  Output output() const { return {memory_.get(), strides_}; }

 private:
  DType dtype_;
  int batch_, rows_, heads_, channels_;
  Strides strides_;
  std::vector<double> values_;
  std::shared_ptr<void> memory_;
};

/// Expects the device's values of `got` to be `exact`, within the rounding of `dtype`.
void expect_close(const char* name, Tensor& got, const Tensor& exact, DType dtype);

/// Random inputs for a problem, and room for its results.
struct Tensors {
  /// `key_rows` is how many rows K and V have room for.
  Tensors(const Problem& problem, std::vector<int32_t> kv_lengths, int key_rows,
          bool kv_heads_first);

  /// Expects the device's results to be those of the definition, within the dtype's rounding.
  void expect_right(bool with_gradients);

  Problem problem;
  std::vector<int32_t> kv_lengths;
  Tensor q, k, v, out, grad_out, grad_q, grad_k, grad_v;
  std::optional<Tensor> bias, grad_bias;  ///< `[1 or batch, head, query, key]`
  std::vector<uint8_t> mask;              ///< Empty, or `[query, key]`.
};

}  // namespace fused_mha::testing
