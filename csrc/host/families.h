// Which family of kernels serves a GPU. A family is named by the first SM that can run it.
#pragma once

#include "fused_mha/attention.h"

namespace fused_mha {

inline constexpr int kOldestArch = 50;

/// Whether it multiplies `dtype` as it is. Otherwise attention splits the inputs first.
constexpr bool family_takes(int family, DType dtype) {
  return family == 50 || dtype == DType::kFloat16 || (dtype == DType::kBFloat16 && family >= 80);
}

/// The tensor-core family of `arch`, unless that would have to split and may not. Else the FMA one.
constexpr int family_for(int arch, DType dtype, bool may_split) {
  const int own = arch == 90 ? 90 : arch >= 80 ? 80 : arch >= 75 ? 75 : arch >= 70 ? 70 : 50;
  return may_split || family_takes(own, dtype) ? own : 50;
}

/// The bytes that one block may have, from the CUDA programming guide's table.
constexpr int shared_memory_limit(int arch) {
  if (arch < 70) return 48 * 1024;
  if (arch < 75) return 96 * 1024;
  if (arch < 80) return 64 * 1024;
  if (arch == 80 || arch == 87) return 163 * 1024;
  return arch >= 90 && arch < 120 ? 227 * 1024 : 99 * 1024;
}

}  // namespace fused_mha
