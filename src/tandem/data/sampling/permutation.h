#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "tandem/core/random.h"

namespace tandem::data {

// Maps `index` through a random permutation of [0, size), in constant memory and constant expected
// time. A Feistel network permutes a range whose size is a power of four, and is reapplied until
// the value is below `size` (cycle walking).
constexpr int64_t permute(int64_t index, int64_t size, RandomKey key) {
  constexpr uint64_t kRoundCount = 8;
  // Narrower networks are visibly not uniform.
  const int half_bit_count = std::max<int>(4, (std::bit_width<uint64_t>(size) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bit_count) - 1;
  uint64_t left = static_cast<uint64_t>(index) >> half_bit_count, right = index & mask;
  do {
    for (uint64_t round = 0; round < kRoundCount; ++round) {
      left = std::exchange(right, left ^ (key.bits(right * kRoundCount + round) & mask));
    }
    index = static_cast<int64_t>(left << half_bit_count | right);
  } while (index >= size);
  return index;
}

template <typename T>
void shuffle(std::vector<T>& values, RandomKey key) {
  for (size_t i = 1; i < values.size(); ++i)
    std::swap(values[i], values[key.uniform_int(i, i + 1)]);
}

}  // namespace tandem::data
