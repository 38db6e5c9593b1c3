find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)

add_library(engine STATIC
  cache/arena.cc cache/layer.cc cache/page_table.cc
  engine/attention.cc engine/auditor.cc engine/audits.cc engine/batch.cc engine/caches.cc
  engine/check.cc engine/engine.cc engine/handles.cc engine/launch.cc engine/named_reads.cc
  engine/operators.cc engine/querier.cc engine/query_plan.cc engine/reads.cc engine/scheduler.cc
  engine/selector.cc engine/sequences.cc engine/state.cc engine/writer.cc)
add_library(winnow::engine ALIAS engine)
target_compile_definitions(engine PUBLIC WINNOW_VERSION="${PROJECT_VERSION}")
target_link_libraries(engine PUBLIC
  kernels messages absl::btree absl::flat_hash_map absl::flat_hash_set absl::synchronization)

add_library(flag_types STATIC flag_types.cc)
target_include_directories(flag_types PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(flag_types PUBLIC absl::strings absl::time)

add_executable(winnow-server main.cc metrics/metrics.cc rpc/server.cc rpc/session.cc rpc/unary.cc)
target_link_libraries(winnow-server PRIVATE
  engine flag_types services absl::flags absl::flags_parse gRPC::grpc++_reflection
  prometheus-cpp::pull spdlog::spdlog)
install(TARGETS winnow-server)
