#pragma once

#include <algorithm>
#include <cstdint>

namespace tandem {

// The indices in [begin, end).
struct Range {
  int64_t size() const { return end - begin; }

  // Empty if the ranges do not overlap.
  Range intersect(Range other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }

  // At most `limit` indices starting at `first`; empty if `first` is past the end.
  Range get_subrange(int64_t first, int64_t limit) const {
    return {first, std::clamp(end, first, first + limit)};
  }

  int64_t begin = 0, end = 0;
};

}  // namespace tandem
