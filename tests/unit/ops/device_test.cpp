#include <ATen/ops/conv2d.h>

#include "support/device_configs.h"

namespace tandem::ops {
namespace {

// By default cuDNN computes float32 convolutions in TF32.
using Device = tandem::testing::DeviceConfigTest;

TEST_P(Device, ConvolutionsKeepDtypePrecision) {
  const at::Tensor x = make_random_normal({2, 64, 16, 16}, type()),
                   weight = make_random_normal({64, 64, 3, 3}, type());
  const at::Tensor expected = at::conv2d(x.cpu().to(at::kDouble), weight.cpu().to(at::kDouble));
  EXPECT_LT(tandem::testing::compute_relative_error(at::conv2d(x, weight).cpu(), expected),
            get_tolerance());
}

TANDEM_ON_EACH_GPU(Device);

}  // namespace
}  // namespace tandem::ops
