#pragma once

#include <cstdint>

namespace tandem {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The chunk size that splits `total` evenly into the minimum number of chunks of at most
// `max_chunk_size`.
constexpr int64_t compute_balanced_chunk_size(int64_t total, int64_t max_chunk_size) {
  return ceil_div(total, ceil_div(total, max_chunk_size));
}

}  // namespace tandem
