find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_executable(winnow-tests
  cpp/arena_test.cc cpp/engine_test.cc cpp/flags_test.cc cpp/lane_test.cc cpp/layer_test.cc
  cpp/scheduler_test.cc)
target_link_libraries(winnow-tests PRIVATE flags transports winnow::client GTest::gmock GTest::gtest_main)
gtest_discover_tests(winnow-tests PROPERTIES TIMEOUT 120)
