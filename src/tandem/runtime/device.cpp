#include "tandem/runtime/device.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <omp.h>

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/runtime/gpu.h"
#include "tandem/runtime/host_memory.h"

#if TANDEM_CPU_KERNELS
#include "tandem/kernels/cpu/cpu.h"
#endif
#if TANDEM_CUDA
#include "tandem/kernels/cuda/libraries/runtime.h"
#endif

namespace tandem::runtime {
namespace {

struct CpuInfo {
  std::string name;
  std::vector<kernels::Backend*> backends;
  bool has_bfloat16 = false, has_fast_int8 = false;
};

const CpuInfo& get_cpu_info() {
#if TANDEM_CPU_KERNELS
  static const CpuInfo instance = [] {
    // ATEN_CPU_CAPABILITY=avx2 restricts both LibTorch and these kernels to AVX2.
    if (at::get_cpu_capability() == "AVX2") kernels::cpu::disable_avx512();
    return CpuInfo{kernels::cpu::get_instruction_set(),
                   {&kernels::cpu::get_backend()},
                   kernels::cpu::has_bfloat16(),
                   kernels::cpu::has_fast_int8()};
  }();
#else
  static const CpuInfo instance{"no fused kernels"};
#endif
  return instance;
}

int gpu_index = 0;
bool tf32_allowed = false;
Gpu* current_gpu = nullptr;  // never destroyed, since CUDA may shut down first

}  // namespace

Gpu& get_gpu() {
#if TANDEM_CUDA
  if (current_gpu == nullptr) install_gpu(open_cuda_gpu(gpu_index));
#endif
  if (current_gpu == nullptr) throw std::logic_error("this build has no CUDA");
  return *current_gpu;
}

bool is_gpu(c10::Device device) {
  return device.is_cuda() ||
         (current_gpu != nullptr && current_gpu->device.type() == device.type());
}

void install_gpu(std::unique_ptr<Gpu> gpu) {
  current_gpu = gpu.release();
  current_gpu->allow_tf32(tf32_allowed);
}

c10::ScalarType DeviceConfig::get_dtype() const {
  if (precision == Precision::kFloat32) return c10::kFloat;
  return precision == Precision::kFloat16 ? c10::kHalf : c10::kBFloat16;
}

std::string DeviceConfig::to_string() const {
  const std::string& precision_name =
      std::ranges::find(kTrainingPrecisionNames, precision, [](const auto& entry) {
        return entry.second;
      })->first;
  if (is_gpu(device)) return std::format("{}, {}", get_gpu().name, precision_name);
  return std::format("{} CPU thread{} ({}), {}", get_thread_count(),
                     get_thread_count() == 1 ? "" : "s", get_cpu_info().name, precision_name);
}

DeviceConfig resolve_device(DeviceKind kind, Precision precision) {
  const bool cuda = kind != DeviceKind::kCpu && is_cuda_available();
  if (kind == DeviceKind::kCuda && !cuda) {
    throw UserError("the device is cuda, but {}; or use the device cpu",
                    TANDEM_CUDA ? "no NVIDIA GPU is detected. Check `nvidia-smi` and "
                                  "CUDA_VISIBLE_DEVICES"
                                : "this build has no CUDA. Build with TANDEM_DEVICE=cuda ./run");
  }
  const c10::Device device = cuda ? get_gpu().device : c10::kCPU;
  const std::string& name = cuda ? get_gpu().name : get_cpu_info().name;
  const bool has_bfloat16 = cuda ? get_gpu().capability >= 80 : get_cpu_info().has_bfloat16;
  if (cuda && precision == Precision::kBFloat16 && !has_bfloat16) {
    throw UserError("the precision is bf16, which the {} lacks; use fp16 or auto", name);
  }
  if (precision == Precision::kInt8 && (cuda || !get_cpu_info().has_fast_int8))
    throw_int8_unsupported(name);
  if (precision == Precision::kAuto) {
    const Precision fallback_precision = cuda ? Precision::kFloat16 : Precision::kFloat32;
    precision = has_bfloat16 ? Precision::kBFloat16 : fallback_precision;
  }
  return {device, precision};
}

void throw_int8_unsupported(const std::string& device_name) {
  throw UserError(
      "the precision is int8, which is for CPUs with AVX512-BF16 and no AMX, and this is {}; use "
      "auto",
      device_name);
}

void set_gpu_index(int index) { gpu_index = index; }

void allow_tf32(bool allowed) {
  tf32_allowed = allowed;
  if (current_gpu != nullptr) current_gpu->allow_tf32(allowed);
}

int get_gpu_count() {
  if (is_gpu(c10::kCPU)) return 1;
#if TANDEM_CUDA
  return kernels::cuda::get_device_count();
#else
  return 0;
#endif
}

bool is_cuda_available() { return get_gpu_count() > 0; }

std::span<kernels::Backend* const> get_backends(c10::Device device) {
  return is_gpu(device) ? get_gpu().backends : get_cpu_info().backends;
}

c10::ScalarType to_scalar_type(kernels::Type type) {
  if (type == kernels::Type::kBFloat16) return c10::kBFloat16;
  return type == kernels::Type::kFloat16 ? c10::kHalf : c10::kFloat;
}

Precision to_precision(c10::ScalarType type) {
  if (type == c10::kBFloat16) return Precision::kBFloat16;
  return type == c10::kHalf ? Precision::kFloat16 : Precision::kFloat32;
}

kernels::Type to_kernel_type(c10::ScalarType type) {
  if (type == c10::kBFloat16) return kernels::Type::kBFloat16;
  return type == c10::kHalf ? kernels::Type::kFloat16 : kernels::Type::kFloat32;
}

int64_t get_available_bytes(c10::Device device) {
  return is_gpu(device) ? get_gpu().get_available_bytes() : get_available_host_bytes();
}

int64_t get_peak_bytes(c10::Device device) {
  return is_gpu(device) ? get_gpu().get_peak_bytes() : get_peak_host_bytes();
}

std::optional<double> get_peak_flops(const DeviceConfig& device_config) {
  if (is_gpu(device_config.device)) {
    // Dense 16-bit rates from NVIDIA's data sheets, under the names that the driver reports.
    const std::pair<const char*, double> known[] = {{"H100 80GB HBM3", 989e12},
                                                    {"H200", 989e12},
                                                    {"A100-SXM4-40GB", 312e12},
                                                    {"A100-SXM4-80GB", 312e12}};
    for (const auto& [name, flops] : known) {
      const bool applies = device_config.precision != Precision::kFloat32;
      if (applies && get_gpu().name == std::string("NVIDIA ") + name) return flops;
    }
    return std::nullopt;
  }
#if TANDEM_CPU_KERNELS
  if (device_config.precision != Precision::kFloat16 &&
      device_config.precision != Precision::kInt8) {
    return kernels::cpu::measure_peak_flops(to_kernel_type(device_config.get_dtype()));
  }
#endif
  return std::nullopt;
}

std::string get_instruction_set() { return get_cpu_info().name; }

int get_thread_count() { return at::get_num_threads(); }

void set_thread_count(int count) { at::set_num_threads(count); }

void disable_intra_op_parallelism() {
  at::internal::lazy_init_num_threads();  // or ATen's first call here would undo the next line
  omp_set_num_threads(1);
}

}  // namespace tandem::runtime
