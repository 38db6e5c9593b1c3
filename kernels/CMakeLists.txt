find_package(hwy CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# The library.
add_library(kernels STATIC
  settings.cc
  cpu/append.cc cpu/attend.cc cpu/fetch.cc cpu/kernels.cc cpu/represent.cc
  cpu/primitives/simd.cc
  cpu/selection/choose_bands.cc cpu/selection/estimate.cc cpu/selection/sample.cc
  cpu/selection/score.cc cpu/selection/select.cc cpu/selection/weigh.cc
  paged/arrays.cc paged/bounds.cc paged/pages.cc paged/plan.cc paged/scales.cc paged/step.cc
  paged/remote/calls.cc paged/remote/relay.cc
  selection/channel_spreads.cc)
add_library(winnow::kernels ALIAS kernels)
set_target_properties(kernels PROPERTIES PREFIX libwinnow_)
# Highway includes these files once per instruction set.
set_source_files_properties(cpu/selection/estimate.cc cpu/primitives/simd.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(kernels PUBLIC FILE_SET HEADERS FILES winnow/paged.h)
target_include_directories(kernels PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(kernels
  PUBLIC common absl::inlined_vector PRIVATE absl::synchronization hwy::hwy OpenMP::OpenMP_CXX)
install(TARGETS kernels EXPORT winnow-kernels FILE_SET HEADERS)

# The sparse operators, which only the server runs.
add_library(operator_kernels STATIC EXCLUDE_FROM_ALL
  cpu/operators/block_means.cc cpu/operators/block_products.cc cpu/operators/cluster.cc
  cpu/operators/products.cc cpu/operators/softmax.cc cpu/operators/top_k.cc)
target_link_libraries(operator_kernels PUBLIC kernels PRIVATE OpenMP::OpenMP_CXX)

foreach(target kernels operator_kernels)
  target_compile_options(${target} PRIVATE -O3)
endforeach()

if(NOT CMAKE_CUDA_COMPILER)
  target_sources(kernels PRIVATE cuda/absent.cc)
  return()
endif()

target_sources(kernels PRIVATE
  cuda/kernels.cc cuda/tuning.cc
  cuda/primitives/kernel_list.cc cuda/primitives/stream.cc
  cuda/relay/device.cc)
target_link_libraries(kernels PRIVATE absl::flat_hash_map absl::node_hash_map)
winnow_cuda_sources(kernels
  cuda/plan.cu
  cuda/attention/attend_narrow.cu cuda/attention/attend_prefill.cu cuda/attention/attend_wide.cu
  cuda/attention/finish.cu
  cuda/relay/exchange.cu
  cuda/sampling/draw.cu cuda/sampling/sampled_step.cu cuda/sampling/set_weights.cu
  cuda/selection/choose_bands.cu cuda/selection/measure_fixed.cu cuda/selection/score_sketches.cu
  cuda/selection/score_summaries.cu cuda/selection/select_blocks.cu cuda/selection/weigh.cu
  cuda/storage/begin.cu cuda/storage/copy_pages.cu cuda/storage/fetch.cu cuda/storage/sketch.cu
  cuda/storage/summarize.cu)
winnow_cuda_sources(operator_kernels
  cuda/operators/block_matmul.cu cuda/operators/block_matvec.cu cuda/operators/block_means.cu
  cuda/operators/cluster.cu cuda/operators/products.cu cuda/operators/sampled_product.cu
  cuda/operators/softmax.cu cuda/operators/softmax_registers.cu cuda/operators/sparse_attention.cu
  cuda/operators/resident_matmul.cu cuda/operators/tile_attention.cu
  cuda/operators/top_k.cu cuda/operators/window_attention.cu)
