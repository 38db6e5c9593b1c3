find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# The library, with neither gRPC nor protobuf.
add_executable(winnow-library-tests kernels/paged_test.cc)
target_link_libraries(winnow-library-tests PRIVATE winnow::kernels GTest::gmock_main)
gtest_discover_tests(winnow-library-tests PROPERTIES TIMEOUT 120)

# These need no gRPC, so ThreadSanitizer can run them.
add_executable(winnow-engine-tests
  server/cache/arena_test.cc server/engine/engine_test.cc server/cache/layer_test.cc
  server/engine/race_test.cc server/engine/scheduler_test.cc)
target_link_libraries(winnow-engine-tests PRIVATE methods GTest::gmock_main)
gtest_discover_tests(winnow-engine-tests PROPERTIES TIMEOUT 120 LABELS engine)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  target_sources(winnow-engine-tests PRIVATE server/engine/tsan_abseil.cc)
endif()

add_executable(winnow-tests
  common/flags_test.cc server/transports/lane_test.cc
  server/process/process_test.cc server/transports/tokens_test.cc)
target_link_libraries(winnow-tests PRIVATE flags process GTest::gmock_main)
gtest_discover_tests(winnow-tests PROPERTIES TIMEOUT 120)

# With every object of both sides, so that anything that both define fails to link.
add_executable(winnow-one-program-test
  client/cpp/one_program_test.cc client/cpp/operators_test.cc
  kernels/remote/relay_test.cc)
target_link_libraries(winnow-one-program-test PRIVATE process winnow::client GTest::gmock_main)
target_link_options(winnow-one-program-test PRIVATE LINKER:--whole-archive
  $<TARGET_FILE:client> $<TARGET_FILE:kernels> $<TARGET_FILE:engine> $<TARGET_FILE:methods>
  $<TARGET_FILE:transports> $<TARGET_FILE:process> LINKER:--no-whole-archive)
gtest_discover_tests(winnow-one-program-test PROPERTIES TIMEOUT 120)

# Every build compiles the fuzz target, and one with libFuzzer links it.
add_library(fuzz_target OBJECT server/fuzz/script.cc server/fuzz/target.cc)
target_compile_definitions(fuzz_target PRIVATE WINNOW_FUZZ_CALLS="${CMAKE_CURRENT_SOURCE_DIR}/server/fuzz/calls.txtpb")
target_link_libraries(fuzz_target PUBLIC transports)
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(winnow-fuzz)
  target_link_libraries(winnow-fuzz PRIVATE fuzz_target -fsanitize=fuzzer)
endif()
