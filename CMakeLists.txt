# The C++ library with its tests, and the Python module `_C` when setup.py asks for it.
cmake_minimum_required(VERSION 3.26)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES native)
endif()
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(fused_mha VERSION 0.1.0 LANGUAGES CXX CUDA)
if(CMAKE_CUDA_ARCHITECTURES STREQUAL native)
  set(CMAKE_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
endif()

set(FUSED_MHA_PRESET release CACHE STRING "release: each GPU's own kernels; all: older ones too")
set(FUSED_MHA_KERNELS "." CACHE STRING "A regular expression of the kernels to build, by name")
option(FUSED_MHA_PYTHON "Build the Python module" OFF)
option(FUSED_MHA_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

if(FUSED_MHA_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
endif()
find_package(CUDAToolkit 12.5 REQUIRED)
include(GNUInstallDirs)
include(third_party/cutlass.cmake)
include(csrc/host/kernels.cmake)

add_library(fused_mha_internals INTERFACE)
target_include_directories(fused_mha_internals INTERFACE csrc/include csrc)
target_link_libraries(fused_mha_internals INTERFACE cutlass_headers CUDA::cudart_static)
# NDEBUG in every build type: an assert in a kernel makes ptxas serialise its wgmma.
target_compile_definitions(fused_mha_internals INTERFACE NDEBUG)
target_compile_options(fused_mha_internals INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xptxas=--warn-on-spills
                             -Wno-deprecated-gpu-targets>)

add_library(fused_mha STATIC
  csrc/core/schedule.cu
  csrc/core/side_kernels.cu
  csrc/core/split.cu
  csrc/core/survey.cu
  csrc/decode/merge.cu
  csrc/decode/plan.cpp
  csrc/host/checks.cpp
  csrc/host/device.cpp
  csrc/host/launch.cpp
  csrc/host/memory_efficient_attention.cpp
  csrc/host/partition.cpp
  csrc/host/plan.cpp
  csrc/host/tensors.cpp
  csrc/interleaved/launch.cpp
  csrc/interleaved/plan.cpp
  csrc/short/plan.cpp
  csrc/sm90/tensor_map.cpp
  csrc/sparse/pack.cu
  csrc/sparse/plan.cpp)
add_library(fused_mha::fused_mha ALIAS fused_mha)
add_kernels(fused_mha)
target_compile_features(fused_mha PUBLIC cxx_std_17)
target_include_directories(fused_mha PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fused_mha
  PUBLIC CUDA::cudart_static PRIVATE $<BUILD_LOCAL_INTERFACE:fused_mha_internals>)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/fused_mha)
install(TARGETS fused_mha EXPORT fused_mha-targets)
install(EXPORT fused_mha-targets NAMESPACE fused_mha:: DESTINATION ${package_directory})
install(FILES csrc/fused_mha-config.cmake DESTINATION ${package_directory})
install(DIRECTORY csrc/include/ TYPE INCLUDE)
install(FILES LICENSE third_party/cutlass.LICENSE TYPE DOC)

if(FUSED_MHA_PYTHON)
  pybind11_add_module(_C NO_EXTRAS csrc/binding.cpp)
  target_link_libraries(_C PRIVATE fused_mha fused_mha_internals)
  # The CUDA runtime inside must not mix with the one that PyTorch loads.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL $<$<CONFIG:Release>:-s>)
endif()

if(FUSED_MHA_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
