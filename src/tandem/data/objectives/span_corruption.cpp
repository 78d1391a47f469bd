#include "tandem/data/objectives/span_corruption.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "tandem/core/error.h"

namespace tandem::data {

// llrint rounds halves to even, as T5's own code does.
int64_t compute_masked_count(int64_t token_count, const DataOptions& options) {
  return std::max<int64_t>(1,
                           std::llrint(static_cast<double>(token_count) * options.noise_density));
}

SpanCorruptionCounts::SpanCorruptionCounts(int64_t token_count, const DataOptions& options)
    : token_count(token_count),
      masked_count(std::min(compute_masked_count(token_count, options), token_count - 1)),
      span_count(
          std::clamp<int64_t>(std::llrint(static_cast<double>(masked_count) / options.span_length),
                              1, std::min<int64_t>(token_count - masked_count, kSentinelCount))) {}

SpanCorruptionCounts find_max_span_corruption(const DataOptions& options) {
  const int64_t length = options.length.value();
  if (length < 3) {
    throw UserError("data.length is {}; span corruption needs at least 3", length);
  }
  const auto sizes = std::views::iota(
      int64_t{2},
      static_cast<int64_t>(static_cast<double>(length) / (1 - options.noise_density)) + 2);
  const auto fits = [&](int64_t token_count) {
    return SpanCorruptionCounts(token_count, options).get_source_length() <= length;
  };
  const SpanCorruptionCounts longest(std::ranges::partition_point(sizes, fits)[-1], options);
  if (options.target_length && *options.target_length < longest.get_target_length()) {
    throw UserError(
        "data.target_length is {}, but span corruption at data.length {} needs {}; raise it or "
        "leave it out",
        *options.target_length, length, longest.get_target_length());
  }
  return longest;
}

}  // namespace tandem::data
