#pragma once

#include <gtest/gtest.h>
#include <hwy/base.h>
#include <hwy/targets.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "tandem/kernels/cpu/cpu.h"
#include "tandem/kernels/cpu/gemm/matrix.h"

namespace tandem::kernels::cpu {

using Doubles = std::vector<double>;

// An array of a kernel's dtype, in an allocation of exactly its size.
class Array {
 public:
  Array(Type type, int64_t size, float value = NAN)
      : type_(type), bytes_(size * get_element_size(type)) {
    for (int64_t i = 0; i < size; ++i) set(i, value);
  }

  void set(int64_t index, float value) {
    if (type_ == Type::kFloat32) {
      floats()[index] = value;
    } else {
      static_cast<hwy::bfloat16_t*>(data())[index] = hwy::BF16FromF32(value);
    }
  }

  Doubles to_doubles() {
    Doubles result(bytes_.size() / get_element_size(type_));
    const auto* bf16_values = static_cast<hwy::bfloat16_t*>(data());
    for (size_t i = 0; i < result.size(); ++i) {
      result[i] = type_ == Type::kFloat32 ? floats()[i] : hwy::F32FromBF16(bf16_values[i]);
    }
    return result;
  }

  void* data(int64_t index = 0) { return bytes_.data() + index * get_element_size(type_); }
  float* floats() { return static_cast<float*>(data()); }
  Type type() const { return type_; }
  bool operator==(const Array&) const = default;

 private:
  Type type_;
  std::vector<unsigned char> bytes_;
};

// Checks that each error is at most `tolerance` * max(1, largest expected magnitude), plus the
// rounding error of the dtype.
inline testing::AssertionResult is_close(Array& array, const Doubles& expected,
                                         double tolerance = 2e-6) {
  const Doubles actual = array.to_doubles();
  const double rounding = array.type() == Type::kFloat32 ? 0 : 0x1p-8;
  double max_abs = 1;
  for (const double value : expected) max_abs = std::max(max_abs, std::abs(value));
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected.at(i));
    if (error <= tolerance * max_abs + rounding * std::abs(expected[i])) continue;
    return testing::AssertionFailure()
           << "[" << i << "] is " << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

// The factor that a dropout applies to value `index` of a stream.
inline double get_dropout_factor(const Dropout& dropout, uint32_t stream, int64_t index) {
  return compute_stream_bits(stream, index) >= dropout.threshold ? dropout.scale : 0;
}

// Runs a test for each instruction set that this CPU supports, and each dtype.
class KernelTest : public testing::TestWithParam<std::tuple<int64_t, Type>> {
 protected:
  KernelTest() { hwy::SetSupportedTargetsForTest(std::get<0>(GetParam())); }
  ~KernelTest() override {
    hwy::SetSupportedTargetsForTest(0);
    omp_set_num_threads(saved_thread_count_);
  }

  // Uniform in [-bound, bound).
  Array make_random_array(Type element_type, int64_t size, double bound = 1) {
    const RandomKey key(++random_counter_);
    Array array(element_type, size, 0);
    for (int64_t i = 0; i < size; ++i) array.set(i, (2 * key.uniform(i) - 1) * bound);
    return array;
  }

  // Uniform in [1, limit].
  int64_t sample_size(int64_t limit) {
    return 1 + RandomKey(++random_counter_).uniform_int(0, limit);
  }

  // Dropout with rate 0.25.
  Dropout make_dropout(int64_t token_count) {
    token_keys_.resize(token_count);
    for (uint32_t& key : token_keys_) key = mix32(++random_counter_);
    return {.token_keys = token_keys_.data(), .salt = 7, .threshold = 1U << 30, .scale = 4.0F / 3};
  }

  const Type type = std::get<1>(GetParam());

 private:
  int saved_thread_count_ = omp_get_max_threads();
  uint32_t random_counter_ = 0;
  std::vector<uint32_t> token_keys_;
};

#define TANDEM_KERNEL_SUITE(Name)                                               \
  INSTANTIATE_TEST_SUITE_P(                                                     \
      Cpu, Name,                                                                \
      testing::Combine(testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),  \
                       testing::Values(Type::kFloat32, Type::kBFloat16)),       \
      [](const auto& test) {                                                    \
        return std::string(hwy::TargetName(std::get<0>(test.param))) +          \
               (std::get<1>(test.param) == Type::kFloat32 ? "_fp32" : "_bf16"); \
      })

}  // namespace tandem::kernels::cpu
