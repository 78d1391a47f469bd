#include "tandem/core/random.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

namespace tandem {
namespace {

// Pearson's statistic, for samples in [0, 16). With 15 degrees of freedom, it exceeds 50 by chance
// about once in 100,000 times.
template <typename Sample>
double compute_chi_square(Sample sample) {
  constexpr int kPerBin = 1000;
  std::array<int, 16> counts{};
  for (uint32_t i = 0; i < 16 * kPerBin; ++i) ++counts.at(sample(i));
  double sum = 0;
  for (const int count : counts) sum += 1.0 * (count - kPerBin) * (count - kPerBin) / kPerBin;
  return sum;
}

// The seed that produces a state of 0 must produce SplitMix64's published outputs for that state.
TEST(Random, IsSplitMix64) {
  constexpr RandomKey key(-uint64_t{0x9E3779B97F4A7C15});
  EXPECT_EQ(key.bits(0), 0xE220A8397B1DCDAF);
  EXPECT_EQ(key.bits(1), 0x6E789E6AA1B965F4);
  EXPECT_EQ((RandomKey(0) / "ab").bits(0), (RandomKey(0) / 'a' / 'b').bits(0));
}

TEST(Random, SamplesAreUniformAndAdjacentKeysIndependent) {
  const RandomKey key(1);
  EXPECT_LT(compute_chi_square([&](uint32_t i) { return key.uniform_int(i, 16); }), 50);
  EXPECT_LT(compute_chi_square([&](uint32_t i) { return static_cast<int>(16 * key.uniform(i)); }),
            50);
  EXPECT_LT(compute_chi_square([&](uint32_t i) {
              return 4 * (key / (2 * i)).uniform_int(0, 4) + (key / (2 * i + 1)).uniform_int(0, 4);
            }),
            50);
  EXPECT_LT(compute_chi_square([](uint32_t i) {
              return 4 * (compute_stream_bits(1, i) >> 30) + (compute_stream_bits(2, i) >> 30);
            }),
            50);
}

TEST(Random, DerivedKeysAreUnique) {
  std::set<uint64_t> seen;
  for (uint64_t i = 0; i < 20 * 20 * 20; ++i) {
    seen.insert((RandomKey(i % 20) / (i / 20 % 20) / (i / 400)).bits(0));
  }
  EXPECT_EQ(seen.size(), 20 * 20 * 20);
}

}  // namespace
}  // namespace tandem
