# Builds by itself against an installed Winnow, or as part of the whole.
cmake_minimum_required(VERSION 3.25)
project(winnow-example LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(winnow REQUIRED)
endif()

add_executable(winnow-example decode.cc)
target_link_libraries(winnow-example PRIVATE winnow::client)

add_executable(winnow-operators-example operators.cc)
target_link_libraries(winnow-operators-example PRIVATE winnow::client)

add_executable(winnow-library-example library.cc)
target_link_libraries(winnow-library-example PRIVATE winnow::kernels)
