find_package(benchmark REQUIRED)

add_executable(bench_kernels EXCLUDE_FROM_ALL kernels.cpp)
target_link_libraries(bench_kernels PRIVATE tandem_kernels_cpu benchmark::benchmark_main)
