// The interleaved products under each SM, against sums on the host. They skip without a GPU.
#include "fused_mha/interleaved.h"

#include <gtest/gtest.h>

#include <cmath>

#include "reference.h"

namespace fused_mha::testing {
namespace {

using interleaved::Mode;

/// The target, whether it is self-attention, and the mode of every output.
class Interleaved : public ::testing::TestWithParam<std::tuple<Target, bool, Mode>> {};

TEST_P(Interleaved, AllFourFunctionsAreRight) {
  const auto [target, is_self, mode] = GetParam();
  const auto [arch, dtype] = target;
  if (gpu_arch() < arch || !is_supported(arch, dtype))
    GTEST_SKIP() << "needs the GPU and its kernels";

  for (const int size : {13, 72}) {
    const int batch = 2, heads = 3, keys = 131, queries = is_self ? keys : 40;
    const int k = is_self ? size : 0, v = k + size;  // First channels in a head.
    const auto make = [&, dtype = dtype](bool is_filled, auto... sizes) {
      Tensor tensor(dtype, sizes...);
      if (is_filled) tensor.randomise();
      return tensor;
    };
    Tensor packed = make(true, keys, batch, heads, v + size);
    Tensor q = is_self ? packed : make(true, queries, batch, heads, size);
    Tensor grad_out = make(true, queries, batch, heads, size);
    Tensor attention = make(true, batch, heads, queries, keys);
    Tensor grad_scores = make(true, batch, heads, queries, keys);

    // Results start as NaN where they are to be written, and as numbers where they are added to.
    enum { kScores, kGradAttention, kOut, kGradQ, kFromQk, kFromValatt, kResults };
    const bool adds = mode == Mode::kAccumulate;
    std::vector<Tensor> got;
    for (int i = 0; i < kResults; ++i) {
      got.push_back(i < kOut      ? make(adds, batch, heads, queries, keys)
                    : i < kFromQk ? make(adds, queries, batch, heads, size)
                                  : make(adds, keys, batch, heads, v + size));
    }
    std::vector<Tensor> exact = got;
    for (Tensor& tensor : exact) {
      if (!adds) tensor.clear();
    }
    const double scale = 1 / std::sqrt(size);
    for (int pair = 0; pair < batch * heads * queries * keys; ++pair) {
      const int j = pair % keys, i = pair / keys % queries;
      const int h = pair / keys / queries % heads, b = pair / keys / queries / heads;
      const double weight = attention.at(b, h, i, j), slope = scale * grad_scores.at(b, h, i, j);
      for (int c = 0; c < size; ++c) {
        exact[kScores].at(b, h, i, j) += scale * q.at(i, b, h, c) * packed.at(j, b, h, k + c);
        exact[is_self ? kFromQk : kGradQ].at(i, b, h, c) += slope * packed.at(j, b, h, k + c);
        exact[kFromQk].at(j, b, h, k + c) += slope * q.at(i, b, h, c);
        exact[kOut].at(i, b, h, c) += weight * packed.at(j, b, h, v + c);
        exact[kFromValatt].at(j, b, h, v + c) += weight * grad_out.at(i, b, h, c);
        exact[kGradAttention].at(b, h, i, j) += grad_out.at(i, b, h, c) * packed.at(j, b, h, v + c);
      }
    }

    using namespace interleaved;
    const interleaved::Params p{dtype, arch, batch, queries, keys, heads, size};
    const auto in = [](const Tensor& tensor) { return interleaved::Input{tensor.input().data}; };
    const auto to = [&, mode = mode](int index) {
      return interleaved::Output{got[index].output().data, mode};
    };
    if (is_self) {
      ASSERT_TRUE(selfatt_qk(p, in(packed), to(kScores)));
      ASSERT_TRUE(selfatt_qk_backward(p, in(grad_scores), in(packed), to(kFromQk)));
      ASSERT_TRUE(selfatt_valatt(p, in(packed), in(attention), to(kOut)));
      ASSERT_TRUE(selfatt_valatt_backward(p, in(grad_out), in(packed), in(attention),
                                          to(kFromValatt), to(kGradAttention)));
    } else {
      ASSERT_TRUE(encdec_qk(p, in(q), in(packed), to(kScores)));
      ASSERT_TRUE(
          encdec_qk_backward(p, in(grad_scores), in(q), in(packed), to(kGradQ), to(kFromQk)));
      ASSERT_TRUE(encdec_valatt(p, in(packed), in(attention), to(kOut)));
      ASSERT_TRUE(encdec_valatt_backward(p, in(grad_out), in(packed), in(attention),
                                         to(kFromValatt), to(kGradAttention)));
    }
    for (int i = 0; i < kResults; ++i) {
      if (i != kGradQ || !is_self) expect_close(std::to_string(i).c_str(), got[i], exact[i], dtype);
    }

    // Two calls fill one buffer, and the second leaves every bit of the first's slots alone.
    if (adds || !is_self) continue;
    ASSERT_TRUE(selfatt_valatt_backward(p, in(grad_out), in(packed), in(attention),
                                        {to(kFromQk).data, Mode::kAccumulate}, {}));
    const std::vector<double> first = got[kFromQk].values(), &second = got[kFromValatt].values();
    got[kFromQk].download();
    for (size_t i = 0; i < first.size(); ++i)
      ASSERT_EQ(got[kFromQk].values()[i], first[i] + second[i]);
  }
}

INSTANTIATE_TEST_SUITE_P(, Interleaved,
                         ::testing::Combine(::testing::ValuesIn(kTargets), ::testing::Bool(),
                                            ::testing::Values(Mode::kWrite, Mode::kAccumulate)));

TEST(InterleavedLimits, AreNamed) {
  const auto message = [](int64_t queries, int64_t keys) {
    return interleaved::selfatt_qk({DType::kFloat16, 0, 2, queries, keys, 3, 8}, {}, {}).message;
  };
  EXPECT_EQ(message(5, 6), "self-attention needs as many queries as keys, got 5 and 6");
  EXPECT_EQ(message(-1, -1), "a size is negative");
  EXPECT_EQ(message(5, 5), "queries_keys_values is null");
  EXPECT_NE(message(1 << 22, 1 << 22).find("2^31 tiles"), std::string::npos);
}

}  // namespace
}  // namespace fused_mha::testing
