#pragma once

#include "tandem/ops/layout.h"

namespace tandem::ops {

// Copies channel groups between tokens. A token's channels are split into `parts_per_token` equal
// parts, and the parts of all tokens are indexed consecutively.
class TokenShift {
 public:
  // `sources` contains, for each part of the output, the index of an input part, or -1 for zeros.
  // The input has `input_part_count` parts, and no index may repeat.
  TokenShift(const std::vector<int32_t>& sources, int64_t input_part_count, int64_t parts_per_token,
             c10::Device device);

  Tensor operator()(const Tensor& x) const;

 private:
  struct Gather {
    Gather(const std::vector<int32_t>& sources, c10::Device device);
    Tensor apply(const Tensor& x, int64_t parts_per_token) const;

    Tensor sources, zero_indices;
  };

  int64_t parts_per_token_;
  Gather forward_, backward_;
};

}  // namespace tandem::ops
