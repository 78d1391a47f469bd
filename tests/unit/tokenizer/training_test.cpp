#include "tandem/tokenizer/training.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <format>

#include "tandem/core/random.h"

namespace tandem::tokenizer {
namespace {

TEST(WordCounts, FrequentWordsKeepExactCountsWhileRareOnesAreDropped) {
  constexpr size_t kMaxBytes = 2000;
  WordCounts counts(kMaxBytes);
  std::vector<int64_t> expected(10);
  for (uint64_t i = 0; i < 20'000; ++i) {
    const uint64_t common = RandomKey(0).uniform_int(i, expected.size());
    ++expected[common];
    counts.add(std::to_string(common));
    counts.add(std::format("rare{}", i));
  }
  const std::vector<WordCount> all_words = counts.get_most_frequent(1 << 30);
  size_t bytes = 0;
  for (const WordCount& entry : all_words) bytes += entry.word.size();
  EXPECT_LE(bytes, kMaxBytes);
  EXPECT_TRUE(std::ranges::is_sorted(all_words, std::greater(), &WordCount::count));

  const std::vector<WordCount> top = counts.get_most_frequent(expected.size());
  ASSERT_EQ(top.size(), expected.size());
  for (const auto& [word, count] : top) EXPECT_EQ(count, expected[std::stoi(word)]);
}

}  // namespace
}  // namespace tandem::tokenizer
