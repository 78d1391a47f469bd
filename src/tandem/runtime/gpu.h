// The GPU of this process. Tests install an emulation whose tensors are in host memory.
#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tandem/kernels/backend.h"

namespace tandem::runtime {

class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual int64_t get_available_bytes() const = 0;
  virtual int64_t get_peak_bytes() const = 0;
  virtual void synchronize() const = 0;
  virtual void allow_tf32(bool allowed) = 0;

  // Captures `work` as a CUDA graph, and returns the function that launches it. `work` must have
  // run before, and must not wait for the GPU. Graphs share their memory, so the tensors that one
  // creates are valid only until another is launched.
  virtual std::function<void()> capture_graph(const std::function<void()>& work) = 0;

  c10::Device device = c10::kCPU;  // of its tensors
  std::string name, library_versions;
  int capability = 0;                       // 90 for compute capability 9.0
  std::vector<kernels::Backend*> backends;  // in order of preference
};

// Initializes the GPU at the first call. There must be one.
Gpu& get_gpu();
bool is_gpu(c10::Device device);

// Call it before the first use of any device. `gpu` then represents every device of its type.
void install_gpu(std::unique_ptr<Gpu> gpu);

// Defined only in a CUDA build.
std::unique_ptr<Gpu> open_cuda_gpu(int index);

// Counts the host values, such as uploads and seeds, that this thread has embedded in device work.
// A CUDA graph would replay their old values, so work during which this count increases must not be
// captured.
inline thread_local int64_t host_input_count = 0;

}  // namespace tandem::runtime
