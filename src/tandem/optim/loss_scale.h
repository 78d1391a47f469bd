#pragma once

#include <algorithm>
#include <cstdint>

namespace tandem::optim {

// The dynamic loss scale for float16, which prevents small gradients from underflowing. It follows
// torch.amp.GradScaler's defaults, but has a minimum of 1.
struct LossScale {
  static constexpr int64_t kGrowthInterval = 2000;

  double value = 65536;
  int64_t finite_step_count = 0;

  void record_finite_step() {
    if (++finite_step_count < kGrowthInterval) return;
    *this = {2 * value, 0};
  }

  // Returns false if the scale is already at its minimum, in which case it did not cause the
  // overflow.
  bool record_overflow() {
    const bool can_decrease = value > 1;
    *this = {std::max(1.0, value / 2), 0};
    return can_decrease;
  }
};

}  // namespace tandem::optim
