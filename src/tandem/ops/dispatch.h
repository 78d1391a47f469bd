// The choice of an implementation for each op.
#pragma once

#include <c10/core/Device.h>

#include <string>

#include "tandem/kernels/backend.h"

namespace tandem::ops {

// Whether the device has a kernel for `op`.
bool supports(c10::Device device, const kernels::Op& op);

// The device's first back end that supports `op` and, on a GPU, passes the kernel check for it.
// Null if there is none. It is for fusions that the caller can also compose from other ops.
kernels::Backend* find_backend(c10::Device device, const kernels::Op& op);

// Like `find_backend`, but null means that the caller runs the reference implementation, which is
// logged once for each kind of op.
kernels::Backend* select_backend(c10::Device device, const kernels::Op& op);

// How often a kernel was skipped for failing its check, or a reference implementation was used.
int64_t get_fallback_count();

// All that selects a kernel's code path, without the token count: "bf16 layer-norm 768".
std::string format_signature(const kernels::Op& op);

// During its lifetime, this thread runs ops of the same kind as `op` on `backend`, unchecked.
class ForcedBackend {
 public:
  ForcedBackend(const kernels::Op& op, kernels::Backend& backend);
  ForcedBackend(const ForcedBackend&) = delete;
  ForcedBackend& operator=(const ForcedBackend&) = delete;
  ~ForcedBackend();

 private:
  size_t kind_;
  kernels::Backend* previous_;
};

}  // namespace tandem::ops
