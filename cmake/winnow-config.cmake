# find_package(winnow) provides the target winnow::client.
include(${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/winnow-targets.cmake)
