#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

namespace tandem::swarm {

// A set of global indices of training sequences, stored as ranges.
struct SampleSet {
  static SampleSet from_range(int64_t begin, int64_t end);

  bool empty() const { return boundaries.empty(); }
  int64_t size() const;
  // Returns the lowest `count` indices, or all if there are fewer.
  SampleSet first(int64_t count) const;
  std::vector<int64_t> to_vector() const;
  bool contains(const SampleSet& other) const { return (other - *this).empty(); }

  auto fields() { return std::tie(boundaries); }
  bool is_valid() const;

  SampleSet operator+(const SampleSet& other) const;
  SampleSet operator-(const SampleSet& other) const;
  bool operator==(const SampleSet&) const = default;

  // The begin and end of each range, strictly increasing.
  std::vector<int64_t> boundaries;
};

}  // namespace tandem::swarm
