find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_DOMAIN winnow NB_SUPPRESS_WARNINGS native.cc operators.cc)
target_link_libraries(_native PRIVATE winnow::client)
# grpcio and PyTorch bring their own gRPC and Protobuf, so ours must not be visible to them.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

# A checkout is installed as editable, so its extension goes beside the sources.
set(package ${CMAKE_CURRENT_SOURCE_DIR}/winnow)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
nanobind_add_stub(native_stub MODULE _native OUTPUT ${package}/_native.pyi PYTHON_PATH ${package}
  DEPENDS _native)
install(TARGETS _native DESTINATION winnow COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${package}/_native.pyi DESTINATION winnow COMPONENT python EXCLUDE_FROM_ALL)
