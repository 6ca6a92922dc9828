#include "reference.h"

#include <cutlass/numeric_types.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <random>

namespace fused_mha::testing {
namespace {

template <class Use>
void with_element(DType dtype, Use use) {
  if (dtype == DType::kFloat16) use(cutlass::half_t{});
  if (dtype == DType::kBFloat16) use(cutlass::bfloat16_t{});
  if (dtype == DType::kFloat32) use(float{});
}

}  // namespace

// A few units in the last place of the largest value. Float32 sums gather more than one rounding.
void expect_close(const char* name, Tensor& got, const Tensor& exact, DType dtype) {
  const double ulps = dtype == DType::kFloat16    ? 2 * 0x1p-10
                      : dtype == DType::kBFloat16 ? 2 * 0x1p-7
                                                  : 16 * 0x1p-23;
  double largest = 1;
  for (double value : exact.values()) largest = std::max(largest, std::abs(value));
  got.download();
  for (size_t i = 0; i < exact.values().size(); ++i) {
    ASSERT_NEAR(got.values()[i], exact.values()[i], ulps * largest) << name << " element " << i;
  }
}

int gpu_arch() {
  int major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0);
  return 10 * major + minor;
}

std::shared_ptr<void> poisoned_memory(size_t bytes) {
  void* memory = nullptr;
  EXPECT_EQ(cudaMalloc(&memory, bytes), cudaSuccess);
  cudaMemset(memory, 0xff, bytes);
  return {memory, cudaFree};
}

Tensor::Tensor(DType dtype, int batch, int rows, int heads, int channels, bool heads_first)
    : dtype_(dtype),
      batch_(batch),
      rows_(rows),
      heads_(heads),
      channels_(channels),
      strides_{0, rows * heads * channels, heads_first ? channels : heads * channels,
               heads_first ? rows * channels : channels},
      values_(batch * strides_.batch, NAN),
      memory_(poisoned_memory(values_.size() * (dtype == DType::kFloat32 ? 4 : 2))) {}

void Tensor::randomise(const std::vector<int32_t>& lengths) {
  static std::mt19937 generator(1);
  std::normal_distribution<float> normal;
  with_element(dtype_, [&](auto element) {
    using Element = decltype(element);
    for (int item = 0; item < batch_; ++item) {
      for (int row = 0; row < (lengths.empty() ? rows_ : lengths[item]); ++row) {
        for (int i = 0; i < heads_ * channels_; ++i) {
          at(item, row, i / channels_, i % channels_) = float(Element(normal(generator)));
        }
      }
    }
    memory_ = upload(std::vector<Element>(values_.begin(), values_.end()));
  });
}

std::shared_ptr<void> Tensor::packed(const std::vector<int32_t>& lengths) const {
  const size_t row = strides_.row * (dtype_ == DType::kFloat32 ? 4 : 2);
  const auto memory = poisoned_memory(row * std::accumulate(lengths.begin(), lengths.end(), 0));
  char* to = static_cast<char*>(memory.get());
  for (int item = 0; item < batch_; to += row * lengths[item++]) {
    cudaMemcpy(to, static_cast<char*>(memory_.get()) + item * rows_ * row, row * lengths[item],
               cudaMemcpyDeviceToDevice);
  }
  return memory;
}

void Tensor::download() {
  with_element(dtype_, [&](auto element) {
    std::vector<decltype(element)> stored(values_.size());
    ASSERT_EQ(cudaMemcpy(stored.data(), memory_.get(), stored.size() * sizeof(element),
                         cudaMemcpyDeviceToHost),
              cudaSuccess);
    std::transform(stored.begin(), stored.end(), values_.begin(), [](auto x) { return float(x); });
  });
}

Tensors::Tensors(const Problem& p, std::vector<int32_t> lengths, int key_rows, bool kv_heads_first)
    : problem(p),
      kv_lengths(lengths.empty() ? std::vector<int32_t>(p.batch, p.keys) : lengths),
      q(p.dtype, p.batch, p.queries, p.heads, p.head_size),
      k(p.dtype, p.batch, key_rows, p.kv_heads, p.head_size, kv_heads_first),
      v(p.dtype, p.batch, key_rows, p.kv_heads, p.value_size, kv_heads_first),
      out(p.dtype, p.batch, p.queries, p.heads, p.value_size),
      grad_out(p.dtype, p.batch, p.queries, p.heads, p.value_size),
      grad_q(p.dtype, p.batch, p.queries, p.heads, p.head_size, true),
      grad_k(p.dtype, p.batch, key_rows, p.kv_heads, p.head_size),
      grad_v(p.dtype, p.batch, key_rows, p.kv_heads, p.value_size) {
  q.randomise();
  k.randomise(kv_lengths);
  v.randomise(kv_lengths);
  grad_out.randomise();
}

void Tensors::expect_right(bool with_gradients) {
  const Problem& p = problem;
  Tensor exact_out = out, exact_q = grad_q, exact_k = grad_k, exact_v = grad_v;
  for (Tensor* sum : {&exact_out, &exact_q, &exact_k, &exact_v}) sum->clear();
  std::optional<Tensor> exact_bias = grad_bias;
  if (exact_bias) exact_bias->clear();
  const auto dot = [](const double* a, const double* b, int size) {
    return std::inner_product(a, a + size, b, 0.0);
  };
  const auto add = [](double* sum, double factor, const double* row, int size) {
    for (int c = 0; c < size; ++c) sum[c] += factor * row[c];
  };

  for (int row = 0; row < p.batch * p.heads * p.queries; ++row) {
    const int b = row / p.queries / p.heads, h = row / p.queries % p.heads, i = row % p.queries;
    const int g = h / (p.heads / p.kv_heads);
    const int shift =
        p.causal == Causal::kTopLeft ? 0 : std::max<int>(kv_lengths[b] - p.queries, 0);
    const int diagonal = i + shift + p.query_position - p.key_position;
    const int first = p.window_left < 0 ? 0 : std::max<int>(diagonal - p.window_left, 0);
    const int end =
        p.causal == Causal::kNone ? kv_lengths[b] : std::min(kv_lengths[b], diagonal + 1);

    std::vector<double> weights;
    for (int j = first; j < end; ++j) {
      const double score = p.scale * dot(&q.at(b, i, h, 0), &k.at(b, j, g, 0), p.head_size) +
                           (bias ? bias->at(b % bias->batch(), h, i, j) : 0);
      weights.push_back(mask.empty() || mask[i * p.keys + j] ? std::exp(score) : 0);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), DBL_MIN);
    for (int j = first; j < end; ++j) {
      add(&exact_out.at(b, i, h, 0), weights[j - first] / total, &v.at(b, j, g, 0), p.value_size);
    }
    const double* upstream = &grad_out.at(b, i, h, 0);
    const double delta = dot(upstream, &exact_out.at(b, i, h, 0), p.value_size);
    for (int j = first; with_gradients && j < end; ++j) {
      const double probability = weights[j - first] / total;
      const double slope = probability * (dot(upstream, &v.at(b, j, g, 0), p.value_size) - delta);
      if (exact_bias) exact_bias->at(b % bias->batch(), h, i, j) += slope;
      add(&exact_v.at(b, j, g, 0), probability, upstream, p.value_size);
      add(&exact_q.at(b, i, h, 0), slope * p.scale, &k.at(b, j, g, 0), p.head_size);
      add(&exact_k.at(b, j, g, 0), slope * p.scale, &q.at(b, i, h, 0), p.head_size);
    }
  }

  expect_close("out", out, exact_out, p.dtype);
  if (!with_gradients) return;
  if (exact_bias) expect_close("grad_bias", *grad_bias, *exact_bias, p.dtype);
  expect_close("grad_q", grad_q, exact_q, p.dtype);
  expect_close("grad_k", grad_k, exact_k, p.dtype);
  expect_close("grad_v", grad_v, exact_v, p.dtype);
}

}  // namespace fused_mha::testing
