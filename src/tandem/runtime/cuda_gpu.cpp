// An NVIDIA GPU, with LibTorch's allocator and streams.
#include "tandem/runtime/gpu.h"

#if TANDEM_CUDA
#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "tandem/kernels/cuda/cuda.h"
#include "tandem/kernels/cuda/libraries/runtime.h"
#include "tandem/runtime/libtorch_attention.h"

namespace tandem::runtime {
namespace {

namespace cuda = kernels::cuda;
namespace allocator = c10::cuda::CUDACachingAllocator;

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(c10::DeviceIndex index) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    // By default ATen rounds a float32 convolution's operands, and a 16-bit GEMM's partial sums.
    at::globalContext().setAllowTF32CuDNN(false);
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
    c10::cuda::set_device(index);
    cuda::set_host({.get_stream = []() -> void* { return c10::cuda::getCurrentCUDAStream(); },
                    .allocate =
                        [](int64_t bytes) {
                          return std::shared_ptr<void>(allocator::raw_alloc(bytes),
                                                       allocator::raw_delete);
                        }});
    const cuda::Properties& properties = cuda::get_properties();
    device = {c10::kCUDA, index};
    name = properties.name;
    library_versions = properties.library_versions;
    capability = properties.capability;
    backends = {&cuda::get_cudnn_backend(), &get_flash_backend(), &get_efficient_backend(),
                &cuda::get_backend()};
  }

  int64_t get_available_bytes() const override { return cuda::get_free_bytes(); }

  int64_t get_peak_bytes() const override {
    return allocator::getDeviceStats(device.index()).allocated_bytes[0].peak;
  }

  void synchronize() const override { c10::cuda::device_synchronize(); }

  void allow_tf32(bool allowed) override {
    at::globalContext().setAllowTF32CuBLAS(allowed);
    cuda::allow_tf32(allowed);
  }

  std::function<void()> capture_graph(const std::function<void()>& work) override {
    // A pool lasts as long as a graph uses it, and reuses memory only within one stream.
    const std::shared_ptr<at::cuda::CUDAGraph> previous_graph = last_graph_.lock();
    if (!capture_stream_) capture_stream_ = c10::cuda::getStreamFromPool();
    const c10::cuda::CUDAStreamGuard guard(*capture_stream_);
    const auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads may use the GPU meanwhile.
    graph->capture_begin(previous_graph ? previous_graph->pool() : c10::cuda::MempoolId_t{0, 0},
                         cudaStreamCaptureModeThreadLocal);
    work();
    graph->capture_end();
    last_graph_ = graph;
    return [graph] { graph->replay(); };
  }

 private:
  std::weak_ptr<at::cuda::CUDAGraph> last_graph_;
  std::optional<c10::cuda::CUDAStream> capture_stream_;
};

}  // namespace

std::unique_ptr<Gpu> open_cuda_gpu(int index) {
  return std::make_unique<CudaGpu>(static_cast<c10::DeviceIndex>(index));
}

}  // namespace tandem::runtime
#endif
