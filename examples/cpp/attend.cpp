// Causal attention in float32. All scores are equal, so row i is the mean of the values 0 to i.
#include <cuda_runtime.h>
#include <fused_mha/attention.h>

#include <cstdio>
#include <vector>

int main() {
  constexpr int kLength = 1000, kHeadSize = 64, kElements = kLength * kHeadSize;
  constexpr size_t kBytes = kElements * sizeof(float);

  std::vector<float> host(kElements);
  for (int i = 0; i < kElements; ++i) host[i] = i / kHeadSize;
  float* memory;
  if (const cudaError_t error = cudaMalloc(&memory, 3 * kBytes)) {
    std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
    return 1;
  }
  float *zeros = memory, *values = zeros + kElements, *out = values + kElements;
  cudaMemset(zeros, 0, kBytes);
  cudaMemcpy(values, host.data(), kBytes, cudaMemcpyHostToDevice);

  fused_mha::Params params;
  fused_mha::Problem& problem = params.problem;
  problem.dtype = fused_mha::DType::kFloat32;
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.queries = problem.keys = kLength;
  problem.head_size = problem.value_size = kHeadSize;
  problem.scale = 0.125f;
  problem.causal = fused_mha::Causal::kBottomRight;

  fused_mha::Strides strides;
  strides.row = kHeadSize;
  params.q = params.k = {zeros, strides};
  params.v = {values, strides};
  params.out = {out, strides};
  params.workspace_size = fused_mha::workspace_bytes(params, fused_mha::Direction::kForward);
  cudaMalloc(&params.workspace, params.workspace_size);

  if (const fused_mha::Status status = fused_mha::forward(params); !status) {
    std::fprintf(stderr, "%s\n", status.message.c_str());
    return 1;
  }
  cudaMemcpy(host.data(), out, kBytes, cudaMemcpyDeviceToHost);
  std::printf("The last row is %g, the mean of 0 to %d.\n", host.back(), kLength - 1);
  cudaFree(params.workspace);
  cudaFree(memory);
}
