add_library(bench_rig MODULE rig.cc)
target_link_libraries(bench_rig PRIVATE winnow::engine)
target_link_options(bench_rig PRIVATE LINKER:--exclude-libs,ALL)
