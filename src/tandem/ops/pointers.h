// Converts tensors and parameters to raw pointers for the kernels. An undefined tensor or a null
// parameter becomes a null pointer.
#pragma once

#include "tandem/ops/dispatch.h"
#include "tandem/ops/parameter.h"

namespace tandem::ops {

inline void* get_pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr() : nullptr;
}

inline float* get_float_pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

inline const float* get_master_pointer(const Parameter* parameter) {
  return parameter != nullptr ? get_float_pointer(parameter->master()) : nullptr;
}

inline const void* get_compute_pointer(const Parameter* parameter) {
  return parameter != nullptr ? get_pointer(parameter->compute()) : nullptr;
}

inline float* get_gradient_pointer(const Parameter* parameter) {
  return parameter != nullptr ? get_float_pointer(parameter->gradient()) : nullptr;
}

inline kernels::Type to_kernel_type(const Tensor& like) {
  return runtime::to_kernel_type(like.scalar_type());
}

}  // namespace tandem::ops
