// The arguments of the per-tensor optimizers' kernels. The reference implementation of each is the
// matching function in ops/update_reference.h. On a CPU the results are bitwise identical for any
// thread count.
#pragma once

#include <array>
#include <cstdint>

#include "tandem/core/random.h"
#include "tandem/kernels/type.h"

namespace tandem::kernels {

// In the 8-bit format, each block of this many values stores its maximum magnitude as a float32
// scale, and each value is the index of the code that is nearest to value / scale.
constexpr int64_t kMomentBlockSize = 4096;
constexpr int kDecadeCount = 7;

// In ascending order: 0, 1, and the midpoints of equal bins in each decade between 1e-7 and 1. Each
// decade has twice as many bins as the one below.
constexpr std::array<float, 256> make_moment_codebook(bool is_signed) {
  std::array<float, 256> codes{};
  const int zero_index = is_signed ? 127 : 0;
  int offset = 0;
  double upper_bound = 1e-6;
  for (int decade = 0; decade < kDecadeCount; ++decade, upper_bound *= 10) {
    const int bin_count = (is_signed ? 1 : 2) << decade;
    for (int bin = 0; bin < bin_count; ++bin) {
      ++offset;
      codes[zero_index + offset] =
          static_cast<float>(upper_bound * (0.1 + 0.9 * (bin + 0.5) / bin_count));
      if (is_signed) codes[zero_index - offset] = -codes[zero_index + offset];
    }
  }
  codes.back() = 1;
  return codes;
}

// `values` contains floats, or codebook indices if `scales` is set. A second moment is never
// quantized to 0, since the update divides by its square root.
struct Moment {
  void* values;
  float* scales;  // optional
};

struct Weights {
  Type type;
  int64_t row_count, column_count;
  float* master;
  void* compute;  // optional
  float* gradient;

  TANDEM_HOST_DEVICE int64_t size() const { return row_count * column_count; }
};

// The squared L2 norms of an update and of the weights that it applies to.
struct SquaredNorms {
  double update = 0, weights = 0;
};

struct AdamUpdate {
  double gradient_scale, beta1, beta2, eps;
  double bias_correction2;  // divides the second moment
  double weight_decay;
};

struct FactoredUpdate {
  double gradient_scale, beta, eps;
};

struct MomentumUpdate {
  double gradient_scale, momentum;
};

// A host value, or a pointer to a value that an earlier kernel wrote to device memory.
struct DeviceScalar {
  double value = 0;
  const double* pointer = nullptr;

  TANDEM_HOST_DEVICE float get() const { return pointer != nullptr ? *pointer : value; }
};

}  // namespace tandem::kernels
