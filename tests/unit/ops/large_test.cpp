#include "support/device_configs.h"
#include "tandem/ops/pointers.h"

namespace tandem::ops {
namespace {

using Large = tandem::testing::DeviceConfigTest;

// `linear_cross_entropy` passes smaller chunks than this, so the kernel is called directly.
TEST_P(Large, CrossEntropyPastTwoToThe31Logits) {
  constexpr int64_t kClasses = 65'521, kStride = 65'536, kRows = 32'770;
  if (type() != at::kBFloat16) return;
  if (runtime::get_available_bytes(device()) < 3 * kRows * kStride) GTEST_SKIP() << "needs 6 GiB";
  const Tensor row = make_random_normal({kStride}, type());
  const Tensor logits = row.expand({kRows, kStride}).contiguous();
  const Tensor targets = row.new_full({kRows}, 5, at::kInt),
               losses = row.new_empty({kRows}, at::kFloat);
  runtime::get_backends(device()).back()->cross_entropy({.type = to_kernel_type(logits),
                                                         .row_count = kRows,
                                                         .class_count = kClasses,
                                                         .stride = kStride,
                                                         .logits = get_pointer(logits),
                                                         .targets = targets.data_ptr<int32_t>(),
                                                         .losses = get_float_pointer(losses),
                                                         .compute_gradient = true,
                                                         .gradient_scale = 1});

  const Tensor log_probabilities = row.slice(0, 0, kClasses).to(at::kDouble).log_softmax(0);
  EXPECT_LT(losses.add(log_probabilities[5]).abs().max().item<double>(), 1e-4);
  const Tensor gradient = log_probabilities.exp();
  gradient[5].sub_(1);
  EXPECT_LT(tandem::testing::compute_relative_error(logits[-1].slice(0, 0, kClasses), gradient),
            get_tolerance());
}

TANDEM_ON_DEVICE_CONFIGS(Large, tandem::testing::get_device_configs(/*fused=*/true));

}  // namespace
}  // namespace tandem::ops
