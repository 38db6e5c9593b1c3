add_library(client STATIC
  admin.cc attention.cc attention_call.cc batch.cc bulk.cc cache.cc call.cc channel.cc client.cc
  connection.cc convert.cc exporter.cc files.cc fleet.cc grpc_call.cc grpc_session.cc importer.cc
  lane_session.cc leases.cc matrix.cc matrix_file.cc merge.cc move.cc operator_call.cc operators.cc
  placement.cc remote_sequence.cc safetensors.cc sequence.cc sequence_file.cc server.cc
  size_check.cc split.cc waiter.cc
  pages/allocate.cc pages/front_end.cc pages/page_session.cc pages/plan_slots.cc)
add_library(winnow::client ALIAS client)
target_sources(client PUBLIC FILE_SET HEADERS
  FILES winnow/client.h winnow/matrix.h winnow/operators.h winnow/types.h)
target_link_libraries(client PUBLIC common PRIVATE services absl::synchronization absl::time)
set_target_properties(client PROPERTIES PREFIX libwinnow_)
install(TARGETS client messages services EXPORT winnow-client FILE_SET HEADERS)
