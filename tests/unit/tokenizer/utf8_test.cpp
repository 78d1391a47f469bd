#include "tandem/tokenizer/utf8.h"

#include <gtest/gtest.h>

#include "tandem/core/random.h"

namespace tandem::tokenizer {
namespace {

TEST(Utf8, KeepsValidText) {
  const std::string text = "aé€\uD7FF\uFFFD😀\U0010FFFF";
  EXPECT_EQ(sanitize_utf8(text), text);
}

// The expected values are those of Python's bytes.decode(errors="replace").
TEST(Utf8, ReplacesEachMaximalInvalidPart) {
  EXPECT_EQ(sanitize_utf8("\xF1\x80\x80\xE1\x80\xC2z\x80"), "\uFFFD\uFFFD\uFFFDz\uFFFD");
  EXPECT_EQ(sanitize_utf8("\xC0\xAF"), "\uFFFD\uFFFD");
  EXPECT_EQ(sanitize_utf8("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");
  EXPECT_EQ(sanitize_utf8("\xF4\x90z"), "\uFFFD\uFFFDz");
  EXPECT_EQ(sanitize_utf8("z\xF0\x9F\x98"), "z\uFFFD");
}

TEST(Utf8, StreamBuffersOnlyAnIncompleteCharacter) {
  Utf8Stream stream;
  EXPECT_EQ(stream.add("z\xF0\x9F"), "z");
  EXPECT_EQ(stream.add("\x98"), "");
  EXPECT_EQ(stream.add("\x80\xFF"), "😀\uFFFD");
  EXPECT_EQ(stream.finish(), "");
}

TEST(Utf8, StreamOutputIsIndependentOfChunking) {
  const RandomKey key(1);
  std::string bytes, streamed;
  Utf8Stream stream;
  for (uint64_t i = 0; i < 5000; ++i) {
    bytes += "z\x80\x9F\xA0\xBF\xC3\xE0\xED\xF0\xF4"[key.uniform_int(i, 10)];
    streamed += stream.add({&bytes.back(), 1});
  }
  EXPECT_EQ(streamed + stream.finish(), sanitize_utf8(bytes));
}

}  // namespace
}  // namespace tandem::tokenizer
