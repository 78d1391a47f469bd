// Random inputs for each op, with its fused kernel and its reference implementation.
#pragma once

#include <memory>

#include "tandem/ops/autograd.h"

namespace tandem::ops {

struct KernelCase {
  std::shared_ptr<Parameters> parameters = std::make_shared<Parameters>();
  Tensors inputs;
  TensorFunction fused, reference;
  bool has_backward = true;
  // Of a forward and a backward pass: the FLOPs of a GEMM or attention, and otherwise the minimum
  // number of bytes.
  double flops = 0, bytes = 0;
};

// Uses the widths, lengths and options of `op`, limited so that the reference fits in a few hundred
// MiB. A positive `token_count` instead creates a benchmark case of that size.
KernelCase make_kernel_case(c10::Device device, const kernels::Op& op, int64_t token_count = 0);

}  // namespace tandem::ops
