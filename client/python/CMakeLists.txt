find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

function(add_extension name library)
  nanobind_add_module(${name} NB_DOMAIN winnow NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE ${library})
  # grpcio and PyTorch bring their own gRPC, Protobuf and CUDA, so ours must not be visible to them.
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)

  # A checkout is installed as editable, so its extensions go beside the sources.
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/winnow)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  nanobind_add_stub(${name}_stub MODULE ${name} OUTPUT ${package}/${name}.pyi PYTHON_PATH ${package}
    DEPENDS ${name})
  install(TARGETS ${name} DESTINATION winnow COMPONENT python EXCLUDE_FROM_ALL)
  install(FILES ${package}/${name}.pyi DESTINATION winnow COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

add_extension(_native winnow::client native.cc operators.cc)
add_extension(_kernels winnow::kernels kernels.cc)
