// What happens when a kernel fails the check.
#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include "tandem/kernels/cuda/cuda.h"
#include "tandem/ops/dispatch.h"
#include "tandem/ops/ops.h"
#include "tandem/ops/reference.h"
#include "tandem/runtime/gpu.h"

namespace tandem::ops {
namespace {

// Computes a different activation than requested, and omits the gradient of the logits.
class WrongBackend final : public kernels::Backend {
 public:
  std::string_view name() const override { return "wrong"; }
  bool supports(const kernels::Op& op) const override {
    return std::holds_alternative<kernels::Activation>(op) ||
           std::holds_alternative<kernels::CrossEntropy>(op);
  }
  void activation(const kernels::Activation& op, void* out) override {
    kernels::Activation changed = op;
    changed.kind = kernels::ActivationKind::kGeluTanh;
    kernels::cuda::get_backend().activation(changed, out);
  }
  void activation_backward(const kernels::Activation& op, const void* d_out, void* d_x,
                           float* d_bias) override {
    kernels::cuda::get_backend().activation_backward(op, d_out, d_x, d_bias);
  }
  void cross_entropy(const kernels::CrossEntropy& op) override {
    kernels::CrossEntropy changed = op;
    changed.compute_gradient = false;
    kernels::cuda::get_backend().cross_entropy(changed);
  }
};

class KernelCheck : public ::testing::Test {
 protected:
  void TearDown() override { runtime::get_gpu().backends = saved_backends_; }

  WrongBackend wrong_;
  kernels::Backend* correct_ = &kernels::cuda::get_backend();
  const kernels::Activation gelu_{kernels::Type::kFloat32, 3, 24, kernels::ActivationKind::kGelu};
  const kernels::CrossEntropy loss_{.type = kernels::Type::kFloat32, .class_count = 77};

 private:
  std::vector<kernels::Backend*> saved_backends_ = runtime::get_gpu().backends;
};

TEST_F(KernelCheck, SelectsTheNextImplementationOnlyForWhatFails) {
  runtime::get_gpu().backends = {&wrong_, correct_};
  EXPECT_EQ(select_backend(c10::kCPU, gelu_), correct_);
  EXPECT_EQ(select_backend(c10::kCPU, loss_), correct_);
  kernels::Activation gelu_tanh = gelu_;
  gelu_tanh.kind = kernels::ActivationKind::kGeluTanh;
  EXPECT_EQ(select_backend(c10::kCPU, gelu_tanh), &wrong_);
}

TEST_F(KernelCheck, FallsBackToTheReferenceOnlyIfItsMemoryIsSmall) {
  runtime::get_gpu().backends = {&wrong_};
  const int64_t fallback_count = get_fallback_count();
  const Tensor x = at::ones({3, 24});
  const VarlenLayout layout({{0, 3, 0, 3}}, {}, c10::kCPU);
  const ActivationSpec spec{kernels::ActivationKind::kGelu};
  EXPECT_TRUE(
      activate(x, nullptr, spec, layout).equal(reference::activate(x, nullptr, spec, layout)));
  EXPECT_GT(get_fallback_count(), fallback_count);
  EXPECT_THAT([&] { select_backend(c10::kCPU, loss_); },
              ::testing::ThrowsMessage<std::runtime_error>(
                  ::testing::HasSubstr("no implementation of 'fp32 cross-entropy 77'")));
}

}  // namespace
}  // namespace tandem::ops
