tandem_library(kernels_cpu tandem_core DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
# Highway has each file include itself.
set_target_properties(tandem_kernels_cpu PROPERTIES UNITY_BUILD OFF)

# Each Highway target compiles the kernels once more. These would add little, and tiles need a
# vector length that is known at compile time.
target_compile_definitions(tandem_kernels_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)")
