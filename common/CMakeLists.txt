add_library(common INTERFACE)
target_sources(common INTERFACE FILE_SET HEADERS
  FILES winnow/admin.h winnow/dtype.h winnow/page_spec.h
        winnow/representation.h winnow/results.h winnow/selection.h
        winnow/status.h winnow/status_macros.h winnow/tensor.h)
target_compile_features(common INTERFACE cxx_std_20)
target_link_libraries(common INTERFACE absl::statusor absl::str_format absl::strings)
install(TARGETS common EXPORT winnow-common FILE_SET HEADERS)

add_library(flags STATIC EXCLUDE_FROM_ALL winnow/flags.cc)
target_compile_definitions(flags PRIVATE WINNOW_VERSION="${PROJECT_VERSION}")
target_link_libraries(flags PUBLIC common absl::flags PRIVATE absl::flags_parse absl::time)
