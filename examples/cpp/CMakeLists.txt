cmake_minimum_required(VERSION 3.26)
project(attend LANGUAGES CXX)

find_package(fused_mha REQUIRED)
add_executable(attend attend.cpp)
target_link_libraries(attend PRIVATE fused_mha::fused_mha)
