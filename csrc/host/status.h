// Short ways to make and pass on a `Status`.
#pragma once

#include <utility>

#include "fused_mha/attention.h"

#define FUSED_MHA_TRY(call)                                                                        \
  do {                                                                                             \
    if (::fused_mha::Status status_ = ::fused_mha::as_status(call); !status_.ok()) return status_; \
  } while (false)

namespace fused_mha {

inline Status invalid(std::string message) {
  return {Status::Code::kInvalidArgument, std::move(message)};
}

inline Status unsupported(std::string message) {
  return {Status::Code::kUnsupported, std::move(message)};
}

inline Status check_pointer(const char* name, const void* pointer, int element_bytes) {
  if (!pointer) return invalid(std::string(name) + " is null");
  if (reinterpret_cast<uintptr_t>(pointer) % element_bytes == 0) return {};
  return invalid(std::string(name) + " is not aligned to its element type");
}

inline Status as_status(Status status) { return status; }

inline Status as_status(cudaError_t error) {
  if (error == cudaSuccess) return {};
  return {Status::Code::kCudaError, cudaGetErrorString(error)};
}

}  // namespace fused_mha
