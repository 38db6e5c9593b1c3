# What the client needs. The installed package includes this file too.
find_package(Threads REQUIRED)
# Current Protobuf ships a CMake package. Debian's older one is found by CMake's own module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
