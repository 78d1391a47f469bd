#include "tandem/generation/sampling.h"

#include <gmock/gmock.h>

#include <cmath>
#include <vector>

namespace tandem::generation {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;

// Returns how often each of four tokens with probabilities 0.1, 0.4, 0.2 and 0.3 is sampled, over a
// uniform grid.
std::vector<double> measure_frequencies(const SamplingOptions& sampling) {
  constexpr int kSampleCount = 10'000;
  const float logits[] = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  std::vector<double> frequencies(4);
  for (int i = 0; i < kSampleCount; ++i) {
    frequencies[sample_token(logits, sampling, 1.0 * i / kSampleCount)] += 1.0 / kSampleCount;
  }
  return frequencies;
}

auto is_near(const std::vector<double>& expected) { return Pointwise(DoubleNear(3e-4), expected); }

TEST(SamplingOptions, MatchesTheProbabilities) {
  EXPECT_THAT(measure_frequencies({}), is_near({0.1, 0.4, 0.2, 0.3}));
}

TEST(SamplingOptions, LowTemperatureSharpensTheDistribution) {
  EXPECT_THAT(measure_frequencies({.temperature = 0.5}),
              is_near({1 / 30., 16 / 30., 4 / 30., 9 / 30.}));
  EXPECT_THAT(measure_frequencies({.temperature = 1e-30}), is_near({0, 1, 0, 0}));
  EXPECT_THAT(measure_frequencies({.temperature = 0}), is_near({0, 1, 0, 0}));
}

TEST(SamplingOptions, TopKKeepsMostLikelyTokens) {
  EXPECT_THAT(measure_frequencies({.top_k = 2}), is_near({0, 4 / 7., 0, 3 / 7.}));
}

TEST(SamplingOptions, TopPKeepsTokenThatCrossesThreshold) {
  EXPECT_THAT(measure_frequencies({.top_p = 0.75}), is_near({0, 4 / 9., 2 / 9., 3 / 9.}));
  EXPECT_THAT(measure_frequencies({.top_p = 0}), is_near({0, 1, 0, 0}));
  // After top-k the first token alone has 4/7.
  EXPECT_THAT(measure_frequencies({.top_k = 2, .top_p = 0.5}), is_near({0, 1, 0, 0}));
}

TEST(SamplingOptions, RejectsNonFiniteLogits) {
  const float logits[] = {1, NAN};
  EXPECT_THROW(sample_token(logits, {}, 0.5), std::runtime_error);
}

}  // namespace
}  // namespace tandem::generation
