#include "tandem/io/remote.h"

#include <gtest/gtest.h>

namespace tandem::io {
namespace {

TEST(RedactUrls, RemovesLoginsAndQueriesFromFreeText) {
  for (const auto& [text, expected] : {
           std::pair("a https://me:pw@host/f?sig=1: b", "a https://host/f: b"),
           std::pair("'HTTP://token@host:80/@f#x', t=ftp://me:p@w@h",
                     "'http://host:80/@f', t=ftp://h"),
           std::pair("https://me:p/w?#@host/f", "https://host/f"),
           std::pair("s3://key:se/cret@bucket/f", "s3://bucket/f"),
           std::pair("use https://, not ://", "use https://, not ://"),
           std::pair("hf://a/b@main/?.txt gs://anonymous@b/f?scheme=http",
                     "hf://a/b@main/?.txt gs://anonymous@b/f?scheme=http"),
       }) {
    EXPECT_EQ(redact_urls(text), expected);
  }
}

}  // namespace
}  // namespace tandem::io
