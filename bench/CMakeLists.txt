if(NOT CMAKE_CUDA_COMPILER)
  return()
endif()

add_library(bench_rig MODULE rig_operators.cc)
target_link_libraries(bench_rig PRIVATE operator_kernels CUDA::cudart_static)
target_link_options(bench_rig PRIVATE LINKER:--exclude-libs,ALL)

add_executable(bench_echo echo.cc)
target_link_libraries(bench_echo PRIVATE flags device services CUDA::cudart_static)
