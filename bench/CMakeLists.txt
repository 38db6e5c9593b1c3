if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

add_library(bench_rig MODULE rig_operators.cc)
target_link_libraries(bench_rig PRIVATE operator_kernels CUDA::cudart_static)
target_link_options(bench_rig PRIVATE LINKER:--exclude-libs,ALL)

add_executable(bench_echo echo.cc)
target_link_libraries(bench_echo PRIVATE flags device services CUDA::cudart_static)

if(WINNOW_PYTHON)
  nanobind_add_module(bench_server NB_DOMAIN winnow $<TARGET_OBJECTS:_native> linked_server.cc)
  set_target_properties(bench_server PROPERTIES OUTPUT_NAME _native)
  target_link_libraries(bench_server PRIVATE transports winnow::client)
  target_link_options(bench_server PRIVATE LINKER:--exclude-libs,ALL)
endif()
