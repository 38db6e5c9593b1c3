find_package(nlohmann_json CONFIG REQUIRED)

add_library(client STATIC
  client.cc
  files/exporter.cc files/files.cc files/importer.cc files/move.cc files/safetensors.cc
  files/sequence_file.cc
  nodes/admin.cc nodes/fleet.cc nodes/leases.cc nodes/placement.cc nodes/server.cc
  operators/matrix.cc operators/matrix_file.cc operators/operator_call.cc operators/operators.cc
  pages/allocate.cc pages/front_end.cc pages/parcel_session.cc pages/plan_slots.cc
  sequences/attention.cc sequences/attention_call.cc sequences/batch.cc sequences/cache.cc
  sequences/merge.cc sequences/remote_sequence.cc sequences/sequence.cc sequences/split.cc
  transport/bulk.cc transport/call.cc transport/channel.cc transport/connection.cc
  transport/convert.cc transport/grpc_call.cc transport/grpc_session.cc transport/lane_session.cc
  transport/size_check.cc transport/waiter.cc)
add_library(winnow::client ALIAS client)
target_sources(client PUBLIC FILE_SET HEADERS
  FILES winnow/client.h winnow/matrix.h winnow/operators.h winnow/types.h)
target_link_libraries(client PUBLIC common
  PRIVATE services absl::synchronization absl::time $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_target_properties(client PROPERTIES PREFIX libwinnow_)
install(TARGETS client messages services EXPORT winnow-client FILE_SET HEADERS)
