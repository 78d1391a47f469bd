#include "tandem/swarm/protocol/sample_set.h"

#include <algorithm>
#include <functional>

namespace tandem::swarm {
namespace {

template <typename Keep>
SampleSet combine_boundaries(const std::vector<int64_t>& a, const std::vector<int64_t>& b,
                             Keep keep) {
  SampleSet result;
  for (size_t i = 0, j = 0; i < a.size() || j < b.size();) {
    const int64_t boundary = j == b.size() || (i < a.size() && a[i] < b[j]) ? a[i] : b[j];
    if (i < a.size() && a[i] == boundary) ++i;
    if (j < b.size() && b[j] == boundary) ++j;
    if (keep(i % 2 == 1, j % 2 == 1) != (result.boundaries.size() % 2 == 1))
      result.boundaries.push_back(boundary);
  }
  return result;
}

}  // namespace

SampleSet SampleSet::from_range(int64_t begin, int64_t end) {
  return begin < end ? SampleSet{{begin, end}} : SampleSet();
}

int64_t SampleSet::size() const {
  int64_t size = 0;
  for (size_t i = 0; i < boundaries.size(); i += 2) size += boundaries[i + 1] - boundaries[i];
  return size;
}

SampleSet SampleSet::first(int64_t count) const {
  SampleSet result;
  for (size_t i = 0; i < boundaries.size() && count > 0; i += 2) {
    const int64_t taken = std::min(count, boundaries[i + 1] - boundaries[i]);
    result.boundaries.insert(result.boundaries.end(), {boundaries[i], boundaries[i] + taken});
    count -= taken;
  }
  return result;
}

std::vector<int64_t> SampleSet::to_vector() const {
  std::vector<int64_t> indices;
  for (size_t i = 0; i < boundaries.size(); i += 2) {
    for (int64_t index = boundaries[i]; index < boundaries[i + 1]; ++index)
      indices.push_back(index);
  }
  return indices;
}

bool SampleSet::is_valid() const {
  return boundaries.size() % 2 == 0 && (empty() || boundaries[0] >= 0) &&
         std::ranges::adjacent_find(boundaries, std::greater_equal()) == boundaries.end();
}

SampleSet SampleSet::operator+(const SampleSet& other) const {
  return combine_boundaries(boundaries, other.boundaries, std::logical_or());
}

SampleSet SampleSet::operator-(const SampleSet& other) const {
  return combine_boundaries(boundaries, other.boundaries,
                            [](bool in_left, bool in_right) { return in_left && !in_right; });
}

}  // namespace tandem::swarm
