add_library(client STATIC
  admin.cc attention.cc bulk.cc cache.cc call.cc client.cc connection.cc convert.cc exporter.cc
  files.cc fleet.cc flight.cc grpc_call.cc grpc_session.cc importer.cc lane_session.cc matrix.cc
  matrix_file.cc merge.cc move.cc operator_call.cc operators.cc placement.cc safetensors.cc sent.cc
  sequence.cc sequence_file.cc split.cc tracker.cc visit.cc)
add_library(winnow::client ALIAS client)
target_sources(client PUBLIC FILE_SET HEADERS
  FILES winnow/client.h winnow/matrix.h winnow/operators.h winnow/types.h)
target_link_libraries(client PUBLIC common PRIVATE services absl::synchronization absl::time)
set_target_properties(client PROPERTIES PREFIX libwinnow_)
install(TARGETS client messages services EXPORT winnow-client FILE_SET HEADERS)
