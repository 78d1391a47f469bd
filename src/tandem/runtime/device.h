// The device and the compute dtype of a model.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tandem/kernels/backend.h"

namespace tandem::runtime {

enum class DeviceKind { kAuto, kCpu, kCuda };
enum class Precision { kAuto, kBFloat16, kFloat16, kFloat32, kInt8 };

inline const std::vector<std::pair<std::string, DeviceKind>> kDeviceNames = {
    {"auto", DeviceKind::kAuto}, {"cpu", DeviceKind::kCpu}, {"cuda", DeviceKind::kCuda}};
inline const std::vector<std::pair<std::string, Precision>> kPrecisionNames = {
    {"auto", Precision::kAuto},
    {"bf16", Precision::kBFloat16},
    {"fp16", Precision::kFloat16},
    {"fp32", Precision::kFloat32}};
// int8 is bf16, except for the GEMMs of linear layers.
inline const std::vector<std::pair<std::string, Precision>> kTrainingPrecisionNames = [] {
  auto names = kPrecisionNames;
  names.emplace_back("int8", Precision::kInt8);
  return names;
}();

struct DeviceConfig {
  c10::Device device = c10::kCPU;
  Precision precision = Precision::kFloat32;  // never kAuto

  c10::ScalarType get_dtype() const;
  // "2 CPU threads (AVX3_ZEN4), bf16"
  std::string to_string() const;
};

// Resolves `auto`. Throws UserError if the device is unavailable or does not support `precision`.
DeviceConfig resolve_device(DeviceKind kind, Precision precision);
[[noreturn]] void throw_int8_unsupported(const std::string& device_name);

// Selects one of the visible GPUs; the default is 0. Call it before the first `resolve_device`.
void set_gpu_index(int index);
void allow_tf32(bool allowed);

int get_gpu_count();
bool is_cuda_available();

// The device's implementations of the ops, in order of preference. See dispatch.h.
std::span<kernels::Backend* const> get_backends(c10::Device device);

kernels::Type to_kernel_type(c10::ScalarType type);
c10::ScalarType to_scalar_type(kernels::Type type);
Precision to_precision(c10::ScalarType type);

// The size of one master weight plus its copy in the compute dtype.
inline int64_t get_bytes_per_parameter(const DeviceConfig& device_config) {
  return device_config.precision == Precision::kFloat32 ? 4 : 6;
}

// The memory that is available for new tensors on `device`.
int64_t get_available_bytes(c10::Device device);
// This process's peak memory use on `device`.
int64_t get_peak_bytes(c10::Device device);

// The multiply-add rate in FLOP/s: measured on a CPU, the vendor's specification for a known GPU.
std::optional<double> get_peak_flops(const DeviceConfig& device_config);

// The instruction set of the CPU kernels, such as "AVX3_ZEN4".
std::string get_instruction_set();

int get_thread_count();
void set_thread_count(int count);
// Makes the calling thread's ATen ops single-threaded, so that a background thread leaves the other
// cores to training.
void disable_intra_op_parallelism();

}  // namespace tandem::runtime
