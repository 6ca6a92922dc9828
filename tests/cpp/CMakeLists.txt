include(${PROJECT_SOURCE_DIR}/third_party/googletest.cmake)

add_executable(fused_mha_tests
  adapter_test.cpp
  bad_params_test.cpp
  interleaved_test.cpp
  kernel_test.cpp
  plan_test.cpp
  reference.cpp
  scheduler_test.cpp
  shares_test.cpp
  visibility_test.cpp)
target_link_libraries(fused_mha_tests PRIVATE fused_mha fused_mha_internals GTest::gtest_main)
gtest_discover_tests(fused_mha_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
