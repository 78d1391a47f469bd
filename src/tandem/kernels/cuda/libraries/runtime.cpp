#include "tandem/kernels/cuda/libraries/runtime.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <format>
#include <stdexcept>

#include "tandem/kernels/cuda/libraries/cudnn.h"

namespace tandem::kernels::cuda {

void check_status(int status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(
      std::format("CUDA: {}: {}", action, cudaGetErrorString(static_cast<cudaError_t>(status))));
}

int get_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

const Properties& get_properties() {
  static const Properties properties = [] {
    int device = 0, driver_version = 0;
    check_status(cudaGetDevice(&device), "finding the device");
    check_status(cudaDriverGetVersion(&driver_version), "reading the driver version");
    cudaDeviceProp all{};
    check_status(cudaGetDeviceProperties(&all, device), "reading the device properties");
    return Properties{
        .name = all.name,
        .capability = 10 * all.major + all.minor,
        .multiprocessor_count = all.multiProcessorCount,
        .shared_bytes_per_multiprocessor = static_cast<int64_t>(all.sharedMemPerMultiprocessor),
        .library_versions = std::format("driver API {}, cuBLASLt {}, cuDNN {}", driver_version,
                                        cublasLtGetVersion(), cudnn::get_version())};
  }();
  return properties;
}

int64_t get_free_bytes() {
  size_t free = 0, total = 0;
  check_status(cudaMemGetInfo(&free, &total), "reading the free memory");
  return static_cast<int64_t>(free);
}

void fill_zero(void* data, int64_t bytes, void* stream) {
  check_status(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)),
               "zeroing memory");
}

}  // namespace tandem::kernels::cuda
