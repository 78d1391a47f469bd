# The CUDA kernels, compiled for the CPU under sanitizers. It is a shared library, so that a test can
# preload a changed copy of one file.
set(cuda_directory ${PROJECT_SOURCE_DIR}/src/tandem/kernels/cuda)
file(GLOB kernels CONFIGURE_DEPENDS ${cuda_directory}/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulated_kernels SHARED EXCLUDE_FROM_ALL ${kernels} ${cuda_directory}/cuda_backend.cpp fibers.cpp)
target_include_directories(emulated_kernels BEFORE PRIVATE include ../..)
target_link_libraries(emulated_kernels PRIVATE tandem_settings)
# ASan does not know the fibers' stacks, so -fsanitize=bounds checks local arrays instead.
target_compile_options(emulated_kernels PRIVATE -O1 -g1 -mf16c -fno-strict-aliasing -fcf-protection=none
  -fsanitize=address,alignment,bounds,signed-integer-overflow -fno-sanitize-recover=all
  --param=asan-stack=0 -Wno-unknown-pragmas)
# Most of the emulation's time is spent in these two.
set_property(SOURCE ${cuda_directory}/attention.cu PROPERTY COMPILE_OPTIONS -O3)
set_property(SOURCE fibers.cpp PROPERTY COMPILE_OPTIONS -O3 -fno-sanitize=all)
target_link_options(emulated_kernels PUBLIC -fsanitize=address,undefined)

# A program that links this has an emulated GPU in place of its CPU.
add_library(emulated_gpu OBJECT EXCLUDE_FROM_ALL emulated_gpu.cpp gemm_double.cpp attention_doubles.cpp)
target_include_directories(emulated_gpu PRIVATE ../..)
target_link_libraries(emulated_gpu PUBLIC emulated_kernels tandem_ops)
target_compile_options(emulated_gpu PRIVATE -O0)
set_target_properties(emulated_gpu PROPERTIES UNITY_BUILD ${TANDEM_UNITY})

add_executable(tandem_emulated EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/src/tandem/cli/main.cpp)
target_link_libraries(tandem_emulated PRIVATE emulated_gpu tandem_cli)

# The tests that run on each device, and those of the emulation alone.
add_executable(test_emulated_gpu EXCLUDE_FROM_ALL large_test.cpp kernel_check_test.cpp)
target_link_libraries(test_emulated_gpu PRIVATE emulated_gpu device_tests skip_check)
target_compile_options(test_emulated_gpu PRIVATE -O0)
set_target_properties(test_emulated_gpu PROPERTIES UNITY_BUILD ${TANDEM_UNITY})
foreach(type Float BFloat16 Half)
  add_test(NAME emulated_gpu_${type} COMMAND test_emulated_gpu --gtest_brief=1 --gtest_filter=*/emulated_${type})
endforeach()
add_test(NAME emulated_gpu COMMAND test_emulated_gpu --gtest_brief=1 --gtest_filter=-*/emulated_*)
get_directory_property(all_tests TESTS)
set_tests_properties(${all_tests} PROPERTIES
  ENVIRONMENT "OMP_NUM_THREADS=1;TANDEM_CACHE=${CMAKE_CURRENT_BINARY_DIR}/cache")

add_custom_target(emulation)
add_dependencies(emulation test_emulated_gpu tandem_emulated tandem)
add_dependencies(tests emulation)
