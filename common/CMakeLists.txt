add_library(common INTERFACE)
target_sources(common INTERFACE FILE_SET HEADERS
  FILES winnow/dtype.h winnow/status.h winnow/tensor.h)
target_compile_features(common INTERFACE cxx_std_20)
target_link_libraries(common INTERFACE absl::statusor absl::str_format absl::strings)
