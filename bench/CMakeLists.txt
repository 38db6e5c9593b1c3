add_library(bench_rig MODULE rig.cc)
target_link_libraries(bench_rig PRIVATE winnow::engine)
target_link_options(bench_rig PRIVATE LINKER:--exclude-libs,ALL)

find_package(CUDAToolkit QUIET)
if(CMAKE_CUDA_COMPILER)
  add_executable(bench_echo echo.cc)
  target_link_libraries(bench_echo PRIVATE flags kernels services CUDA::cudart_static)
endif()
