#pragma once

#include <functional>
#include <string>

#include "tandem/ops/check/kernel_check.h"
#include "tandem/runtime/device.h"

namespace tandem::ops {

struct KernelReport {
  std::string signature;
  std::string implementation;
  KernelErrors errors;
  std::string rate;  // empty unless timing was requested and the check passed
};

// Checks every implementation of typical uses of each op, the preferred one first. A
// `timed_token_count` also measures their rates at that size.
void check_kernels(const runtime::DeviceConfig& device_config, int64_t timed_token_count,
                   const std::function<void(const KernelReport&)>& report);

}  // namespace tandem::ops
