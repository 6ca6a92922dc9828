# Builds the kernels and the Python module `_C`. setup.py drives it.
cmake_minimum_required(VERSION 3.25)
project(fused_mha LANGUAGES CXX CUDA)

set(FUSED_MHA_KERNELS "." CACHE STRING "A regular expression of the kernels to build, by name")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(CUDAToolkit 12.5 REQUIRED)
include(third_party/cutlass.cmake)
include(csrc/host/kernels.cmake)

stamp_kernels(kernel_sources)
add_library(fused_mha STATIC
  csrc/core/side_kernels.cu
  csrc/host/device.cpp
  csrc/host/launch.cpp
  csrc/host/plan.cpp
  csrc/sm90/tensor_map.cpp
  ${kernel_sources})
target_include_directories(fused_mha PUBLIC csrc/include csrc)
target_link_libraries(fused_mha PUBLIC cutlass_headers CUDA::cudart_static)
# NDEBUG in every build type: an assert in a kernel makes ptxas serialise its wgmma.
target_compile_definitions(fused_mha PRIVATE NDEBUG CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
target_compile_options(fused_mha PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xptxas=--warn-on-spills>)

pybind11_add_module(_C NO_EXTRAS csrc/binding.cpp)
target_link_libraries(_C PRIVATE fused_mha)
# The CUDA runtime inside must not mix with the one that PyTorch loads.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL $<$<CONFIG:Release>:-s>)
