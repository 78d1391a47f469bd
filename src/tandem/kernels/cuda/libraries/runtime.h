// The adapter of the CUDA runtime.
#pragma once

#include <cstdint>
#include <string>

namespace tandem::kernels::cuda {

// 0 where there is no driver.
int get_device_count();

struct Properties {
  std::string name;
  int capability;  // 90 for 9.0
  int multiprocessor_count;
  int64_t shared_bytes_per_multiprocessor;
  std::string library_versions;
};
// Of the current device.
const Properties& get_properties();

int64_t get_free_bytes();

void fill_zero(void* data, int64_t bytes, void* stream);

// Throws unless the cudaError_t `status` is success.
void check_status(int status, const char* action);

}  // namespace tandem::kernels::cuda
