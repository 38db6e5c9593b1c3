# What find_package(winnow) reads.
include(CMakePackageConfigHelpers)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/winnow)
install(EXPORT winnow-common NAMESPACE winnow:: DESTINATION ${package_directory})
install(EXPORT winnow-kernels NAMESPACE winnow:: DESTINATION ${package_directory})
if(WINNOW_CLIENT)
  install(EXPORT winnow-client NAMESPACE winnow:: DESTINATION ${package_directory})
endif()

configure_file(cmake/winnow-config.cmake.in winnow-config.cmake @ONLY)
write_basic_package_version_file(winnow-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/client-dependencies.cmake ${PROJECT_BINARY_DIR}/winnow-config.cmake
              ${PROJECT_BINARY_DIR}/winnow-config-version.cmake
        DESTINATION ${package_directory})
