include(CheckLanguage)

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(NOTICE "No nvcc found: building the CPU back end alone.")
  return()
endif()

# Machine code for Ampere and Hopper, and PTX for whatever comes after.
set(WINNOW_CUDA_TARGETS "arch=compute_80,code=[sm_80,compute_80]" "arch=compute_90a,code=sm_90a"
    CACHE STRING "nvcc's -gencode values")
option(WINNOW_BLACKWELL "Also compile machine code for Blackwell, which takes twice as long" OFF)
if(WINNOW_BLACKWELL)
  list(APPEND WINNOW_CUDA_TARGETS "arch=compute_100,code=sm_100" "arch=compute_120,code=sm_120")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
# Debian 12's CMake, 3.25.1, is one release short of knowing this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

# Adds .cu files to a library. They are objects of their own, so that its users need no nvcc.
function(winnow_cuda_sources library)
  set(objects ${library}_cuda)
  add_library(${objects} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  list(TRANSFORM WINNOW_CUDA_TARGETS PREPEND "--generate-code=" OUTPUT_VARIABLE gencode)
  target_compile_options(${objects} PRIVATE ${gencode} --expt-relaxed-constexpr)
  target_include_directories(${objects} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/common)
  set_target_properties(${objects} PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(${library} PRIVATE CUDA::cudart_static)
endfunction()
