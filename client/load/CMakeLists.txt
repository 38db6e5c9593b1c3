add_executable(winnow-load front_end.cc main.cc report.cc workload.cc)
target_link_libraries(winnow-load PRIVATE flags winnow::client)
install(TARGETS winnow-load)
