// Support for tests that run on each available device, in each dtype.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <vector>

#include "tandem/ops/dispatch.h"
#include "tandem/runtime/device.h"
#include "tandem/runtime/gpu.h"

namespace tandem::testing {

// One config for each dtype that the GPU supports; empty without a GPU.
inline std::vector<runtime::DeviceConfig> get_gpu_device_configs() {
  using enum runtime::Precision;
  std::vector<runtime::DeviceConfig> configs;
  for (const auto precision : {kFloat32, kBFloat16, kFloat16}) {
    if (runtime::is_cuda_available() &&
        (precision != kBFloat16 || runtime::get_gpu().capability >= 80)) {
      configs.push_back({runtime::get_gpu().device, precision});
    }
  }
  return configs;
}

// With `fused`, only the configs that have fused kernels.
inline std::vector<runtime::DeviceConfig> get_device_configs(bool fused = false) {
  using enum runtime::Precision;
  std::vector<runtime::DeviceConfig> configs = get_gpu_device_configs();
  for (const auto precision : {kFloat32, kBFloat16, kFloat16}) {
    const runtime::DeviceConfig cpu{c10::kCPU, precision};
    if (runtime::is_gpu(cpu.device)) break;
    if (!fused ||
        ops::supports(cpu.device, kernels::Linear{runtime::to_kernel_type(cpu.get_dtype())}))
      configs.push_back(cpu);
  }
  return configs;
}

inline std::string get_device_config_name(
    const ::testing::TestParamInfo<runtime::DeviceConfig>& info) {
  const c10::Device device = info.param.device;
  return (device.is_cuda() ? "cuda_" : (runtime::is_gpu(device) ? "emulated_" : "cpu_")) +
         std::string(c10::toString(info.param.get_dtype()));
}

// While it exists, CPU tensors use the CPU's kernels even where a GPU is emulated.
class RealCpuScope {
 public:
  RealCpuScope() = default;
  RealCpuScope(const RealCpuScope&) = delete;
  RealCpuScope& operator=(const RealCpuScope&) = delete;
  ~RealCpuScope() { runtime::get_gpu().device = device_; }

 private:
  c10::Device device_ = std::exchange(runtime::get_gpu().device, c10::kMeta);
};

class DeviceConfigTest : public ::testing::TestWithParam<runtime::DeviceConfig> {
 protected:
  c10::Device device() const { return GetParam().device; }
  c10::ScalarType type() const { return GetParam().get_dtype(); }

  // The relative error that rounding to the dtype allows.
  double get_tolerance() const {
    if (type() == at::kFloat) return 2e-5;
    return type() == at::kHalf ? 2e-3 : 1.2e-2;
  }

  at::Tensor make_random_normal(at::IntArrayRef shape, c10::ScalarType dtype) {
    return at::randn(shape, generator_).to(device(), dtype);
  }

 private:
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};

// |actual - expected| / |expected|: NaN if either contains a NaN, and |actual| if `expected` is 0.
inline double compute_relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor expected_fp64 = expected.detach().to(at::kDouble);
  const auto scale = expected_fp64.norm().item<double>();
  return actual.detach().to(at::kDouble).sub(expected_fp64).norm().item<double>() /
         (scale == 0 ? 1 : scale);
}

}  // namespace tandem::testing

#define TANDEM_ON_DEVICE_CONFIGS(Suite, list)                    \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);          \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::ValuesIn(list), \
                           tandem::testing::get_device_config_name)
#define TANDEM_ON_EACH_DEVICE_CONFIG(Suite) \
  TANDEM_ON_DEVICE_CONFIGS(Suite, tandem::testing::get_device_configs())
#define TANDEM_ON_EACH_GPU(Suite) \
  TANDEM_ON_DEVICE_CONFIGS(Suite, tandem::testing::get_gpu_device_configs())
