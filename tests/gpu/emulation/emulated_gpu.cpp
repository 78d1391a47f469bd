// The emulated GPU: its memory, its runtime and its graph capture. It installs itself at start-up.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include <atomic>

#include "gpu/emulation/emulation.h"
#include "support/operator_observer.h"
#include "tandem/io/file.h"
#include "tandem/kernels/cuda/cuda.h"
#include "tandem/runtime/gpu.h"
#include "tandem/runtime/libtorch_attention.h"

// LibTorch never frees its registries.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): ASan's hook
extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32";
}

namespace tandem::emulation {
namespace {

using testing::OperatorObserver;
using Recording = std::vector<std::function<void()>>;

Recording* current_recording = nullptr;
std::atomic<int64_t> allocated_bytes = 0, peak_bytes = 0;

// New tensors are filled with NaN, so that a value that no kernel wrote is detected.
class PoisoningAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = nullptr;
    TORCH_CHECK(::posix_memalign(&data, 256, bytes) == 0, "out of memory");
    std::memset(data, 0xFF, bytes);
    peak_bytes = std::max<int64_t>(peak_bytes, allocated_bytes += ::malloc_usable_size(data));
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    allocated_bytes -= ::malloc_usable_size(data);
    std::free(data);
  }
};

// Puts a replayed operator's result into the memory that it had in the capture.
void copy_result(const c10::IValue& from, const c10::IValue& to) {
  if (to.isTensorList()) {
    for (size_t i = 0; i < to.toListRef().size(); ++i)
      copy_result(from.toListRef()[i], to.toListRef()[i]);
  } else if (to.isTensor() && to.toTensor().defined() &&
             !to.toTensor().is_alias_of(from.toTensor())) {
    to.toTensor().copy_(from.toTensor());
  }
}

void record_operator(const c10::OperatorHandle& op, const c10::Stack& arguments,
                     const c10::Stack& results) {
  TORCH_CHECK(!testing::is_synchronizing(op, arguments), op.schema().name(),
              " waits for the GPU during a graph capture");
  current_recording->emplace_back([=] {
    c10::Stack stack = arguments;
    op.callBoxed(stack);
    for (size_t i = 0; i < results.size(); ++i) copy_result(stack[i], results[i]);
  });
}

void run_on_device(const std::function<void()>& work) {
  const c10::impl::ExcludeDispatchKeyGuard unobserved(OperatorObserver::kKey);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  work();
}

class EmulatedGpu final : public runtime::Gpu {
 public:
  EmulatedGpu() {
    namespace cuda = kernels::cuda;
    c10::SetCPUAllocator(new PoisoningAllocator, /*priority=*/1);
    cuda::set_host({.get_stream = []() -> void* { return nullptr; },
                    .allocate =
                        [](int64_t bytes) {
                          const at::Tensor memory = at::empty({bytes}, at::kByte);
                          return std::shared_ptr<void>(memory.data_ptr(), [memory](void*) {});
                        }});
    Settings& settings = get_settings();
    if (const auto value = io::get_env("TANDEM_EMULATED_CAPABILITY")) {
      settings.properties.capability = std::stoi(*value);
    }
    settings.cudnn_fault = io::get_env("TANDEM_EMULATED_CUDNN_FAULT").value_or("");
    name = settings.properties.name;
    capability = settings.properties.capability;
    library_versions = std::to_string(capability) + settings.cudnn_fault;
    backends = {&cuda::get_cudnn_backend(), &runtime::get_flash_backend(),
                &runtime::get_efficient_backend(), &cuda::get_backend()};
  }

  int64_t get_available_bytes() const override { return (int64_t{8} << 30) - allocated_bytes; }
  int64_t get_peak_bytes() const override { return peak_bytes; }
  void synchronize() const override {}
  void allow_tf32(bool allowed) override { kernels::cuda::allow_tf32(allowed); }

  // The capture runs `work`, and so counts as the first launch. Later launches repeat its kernels
  // and operators on the same memory with the same scalars.
  std::function<void()> capture_graph(const std::function<void()>& work) override {
    const auto recording = std::make_shared<Recording>();
    const std::unique_ptr<Recording, void (*)(Recording*)> capturing(
        current_recording = recording.get(), [](Recording*) { current_recording = nullptr; });
    const OperatorObserver observer(record_operator);
    work();
    return [recording, is_first = true]() mutable {
      if (std::exchange(is_first, false)) return;
      for (const auto& step : *recording) run_on_device(step);
    };
  }
};

[[maybe_unused]] const bool kInstalled =
    (runtime::install_gpu(std::make_unique<EmulatedGpu>()), true);

}  // namespace

Settings& get_settings() {
  static Settings settings;
  return settings;
}

void enqueue(const std::function<void()>& work) {
  if (current_recording != nullptr) current_recording->push_back(work);
  run_on_device(work);
}

}  // namespace tandem::emulation

namespace tandem::kernels::cuda {

const Properties& get_properties() { return emulation::get_settings().properties; }

void fill_zero(void* data, int64_t bytes, void* /*stream*/) {
  emulation::enqueue([=] { std::memset(data, 0, bytes); });
}

}  // namespace tandem::kernels::cuda
