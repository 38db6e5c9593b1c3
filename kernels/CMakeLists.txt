find_package(hwy CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(kernels STATIC
  attention_plan.cc
  cpu/attend.cc cpu/backend.cc cpu/fetch.cc cpu/pages.cc cpu/represent.cc cpu/score.cc cpu/simd.cc
  cpu/top_k.cc cpu/weigh.cc
  cpu/operators/block_means.cc cpu/operators/block_products.cc cpu/operators/cluster.cc
  cpu/operators/products.cc cpu/operators/softmax.cc)
# Highway includes this file once per instruction set.
set_source_files_properties(cpu/simd.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_options(kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O3>)
target_link_libraries(kernels PUBLIC common PRIVATE absl::synchronization hwy::hwy OpenMP::OpenMP_CXX)

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "No nvcc found: building the CPU back end alone.")
  target_sources(kernels PRIVATE cuda/absent.cc)
  return()
endif()

# Machine code for Ampere and Hopper, and PTX for whatever comes after.
set(WINNOW_CUDA_TARGETS "arch=compute_80,code=[sm_80,compute_80]" "arch=compute_90a,code=sm_90a"
    CACHE STRING "nvcc's -gencode values")
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
# Debian 12's CMake, 3.25.1, is one release short of knowing this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

add_library(cuda_kernels OBJECT
  cuda/attend_narrow.cu cuda/attend_wide.cu cuda/measure_fixed.cu cuda/merge_splits.cu cuda/pages.cu
  cuda/round_queries.cu cuda/score_sketches.cu cuda/score_summaries.cu cuda/select_blocks.cu
  cuda/fetch.cu cuda/sketch.cu cuda/summarize.cu cuda/transfer.cu cuda/weigh.cu
  cuda/operators/block_matmul.cu cuda/operators/block_matvec.cu cuda/operators/block_means.cu
  cuda/operators/cluster.cu cuda/operators/products.cu cuda/operators/sampled_product.cu
  cuda/operators/softmax.cu cuda/operators/softmax_registers.cu cuda/operators/sparse_attention.cu
  cuda/operators/top_k.cu cuda/operators/window_attention.cu)
list(TRANSFORM WINNOW_CUDA_TARGETS PREPEND "--generate-code=" OUTPUT_VARIABLE gencode)
target_compile_options(cuda_kernels PRIVATE ${gencode} --expt-relaxed-constexpr)
target_include_directories(cuda_kernels PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/common)
set_target_properties(cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)

target_sources(kernels PRIVATE
  cuda/backend.cc cuda/configure.cc cuda/step_plan.cc cuda/step_queue.cc cuda/tuning.cc
  $<TARGET_OBJECTS:cuda_kernels>)
target_link_libraries(kernels PRIVATE absl::flat_hash_map CUDA::cudart_static)
