# `messages` needs only Protobuf; `services` adds gRPC's stubs.
set(services admin attention cache lane operators pages session)
foreach(name IN LISTS services ITEMS error export matrix stored tensor)
  list(APPEND protos ${CMAKE_CURRENT_SOURCE_DIR}/winnow/v1/${name}.proto)
  list(APPEND message_sources ${CMAKE_CURRENT_BINARY_DIR}/winnow/v1/${name}.pb.cc)
endforeach()
foreach(name IN LISTS services)
  list(APPEND service_sources ${CMAKE_CURRENT_BINARY_DIR}/winnow/v1/${name}.grpc.pb.cc)
endforeach()
set(headers ${message_sources} ${service_sources})
list(TRANSFORM headers REPLACE "cc$" h)

add_custom_command(
  OUTPUT ${message_sources} ${service_sources} ${headers}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${protos}
  DEPENDS ${protos})

add_library(messages STATIC
  ${message_sources} winnow/lane_end.cc winnow/unix_socket.cc winnow/wire.cc)
target_include_directories(messages PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_include_directories(messages SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(messages PUBLIC common protobuf::libprotobuf)

add_library(services STATIC ${service_sources} winnow/framing.cc)
target_link_libraries(services PUBLIC messages gRPC::grpc++)

install(FILES ${protos} DESTINATION ${CMAKE_INSTALL_DATADIR}/proto/winnow/v1)
set_target_properties(messages services PROPERTIES PREFIX libwinnow_)
# Protobuf's files have private names in common.
set_source_files_properties(${message_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
