find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd)

add_library(device STATIC device/cpu_backend.cc device/launch_plan.cc)
target_link_libraries(device PUBLIC operator_kernels PRIVATE absl::synchronization OpenMP::OpenMP_CXX)
if(CMAKE_CUDA_COMPILER)
  target_sources(device PRIVATE device/cuda_backend.cc device/launch_queue.cc)
  winnow_cuda_sources(device device/copies.cu device/transfer.cu)
else()
  target_sources(device PRIVATE device/cuda_absent.cc)
endif()

add_library(engine STATIC
  cache/account.cc cache/arena.cc cache/layer.cc cache/page_table.cc cache/reserved_pages.cc
  engine/admin.cc engine/engine.cc engine/options.cc engine/state.cc
  engine/attention/auditor.cc engine/attention/audits.cc engine/attention/named_reads.cc
  engine/attention/query_plan.cc engine/attention/query_stager.cc
  engine/attention/query_stager_launch.cc engine/attention/query_stager_reply.cc
  engine/attention/row_writer.cc
  engine/operators/caller.cc engine/operators/clusters.cc engine/operators/index.cc
  engine/operators/layout.cc engine/operators/matrix.cc engine/operators/matrix_contents.cc
  engine/operators/matrix_moves.cc engine/operators/matrix_products.cc engine/operators/pairs.cc
  engine/operators/products.cc engine/operators/program.cc engine/operators/retrieval.cc
  engine/operators/softmax.cc engine/operators/sparse_attention.cc engine/operators/stored.cc
  engine/pages/allocate.cc engine/pages/allocated_pages.cc engine/pages/copy.cc
  engine/pages/pending_copies.cc engine/pages/plan.cc engine/pages/step.cc
  engine/requests/check.cc engine/requests/geometry_request.cc engine/requests/region.cc
  engine/scheduling/job_queue.cc engine/scheduling/launch.cc engine/scheduling/pipeline.cc
  engine/scheduling/scheduler.cc
  engine/sequences/attention.cc engine/sequences/caches.cc engine/sequences/layer_scales.cc
  engine/sequences/partial_append.cc engine/sequences/reads.cc engine/sequences/scale_learner.cc
  engine/sequences/sequence_batch.cc engine/sequences/sequence_writer.cc
  engine/sequences/sequences.cc
  engine/tenants/handles.cc engine/tenants/host_memory.cc engine/tenants/quota.cc)
add_library(winnow::engine ALIAS engine)
# Without `messages`, none of its files can include the protocol's headers.
target_link_libraries(engine PUBLIC
  device absl::btree absl::flat_hash_map absl::flat_hash_set absl::synchronization)

add_library(methods STATIC
  messages/admin.cc messages/attention.cc messages/caches.cc messages/execute.cc messages/limits.cc
  messages/matrices.cc messages/operators.cc messages/pages.cc messages/sequences.cc)
target_compile_definitions(methods PUBLIC WINNOW_VERSION="${PROJECT_VERSION}")
target_link_libraries(methods PUBLIC engine messages)

find_path(GRPC_PROTOS grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED)
set(health grpc/health/v1/health)
add_custom_command(
  OUTPUT ${health}.pb.cc ${health}.grpc.pb.cc
  COMMAND protobuf::protoc -I ${GRPC_PROTOS} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${health}.proto)

add_library(transports STATIC
  lane/lane.cc lane/server.cc lane/tickets.cc listener.cc rpc/credentials.cc rpc/gate.cc rpc/health.cc
  rpc/open_streams.cc rpc/poller.cc rpc/server.cc rpc/stream.cc rpc/tokens.cc rpc/unary.cc session.cc
  session_table.cc ${health}.pb.cc ${health}.grpc.pb.cc)
target_include_directories(transports SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(transports PUBLIC methods services PRIVATE gRPC::grpc++_reflection OpenSSL::SSL)

add_library(process STATIC metrics/http.cc metrics/log.cc metrics/metrics.cc process.cc)
target_link_libraries(process PUBLIC
  transports spdlog::spdlog PRIVATE PkgConfig::microhttpd prometheus-cpp::core)

add_executable(winnow-server main.cc)
target_link_libraries(winnow-server PRIVATE flags process)
install(TARGETS winnow-server)
install(TARGETS winnow-server DESTINATION winnow/bin COMPONENT python EXCLUDE_FROM_ALL)
