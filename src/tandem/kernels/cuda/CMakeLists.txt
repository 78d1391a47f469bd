set(TANDEM_CUDA_ARCHITECTURES "75-real;80-real;90-real;100-real;120" CACHE STRING
  "The GPUs to compile kernels for")

file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu libraries/*.cpp)
add_library(tandem_kernels_cuda STATIC ${sources})
set_target_properties(tandem_kernels_cuda PROPERTIES
  CUDA_ARCHITECTURES "${TANDEM_CUDA_ARCHITECTURES}")
target_link_libraries(tandem_kernels_cuda PUBLIC tandem_settings
  PRIVATE CUDA::cudart CUDA::cublasLt CUDA::nvrtc cudnn)
find_path(cudnn_frontend_INCLUDE_DIR cudnn_frontend.h HINTS ${TORCH_INSTALL_PREFIX}/../include REQUIRED)
target_include_directories(tandem_kernels_cuda SYSTEM PRIVATE ${cudnn_frontend_INCLUDE_DIR})
# Without flushing of denormals, each exponential takes three more instructions.
target_compile_options(tandem_kernels_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--ftz=true;-Xptxas=--warn-on-spills>")
# The cuDNN front end is header-only, and takes minutes to optimize.
set_source_files_properties(libraries/cudnn.cpp PROPERTIES COMPILE_OPTIONS -O0)
install(TARGETS tandem_kernels_cuda EXPORT tandem)
