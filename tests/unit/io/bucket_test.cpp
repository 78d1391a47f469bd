#include "tandem/io/storage/bucket.h"

#include "support/files.h"
#include "tandem/io/storage/bucket_url.h"

namespace tandem::io {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(BucketUrl, ParsesComponents) {
  const BucketUrl minimal("GS://name");
  EXPECT_EQ(minimal.format_name(minimal.path), "gs://name");
  EXPECT_FALSE(minimal.anonymous);

  const BucketUrl full(
      "s3://anonymous@a.b/x?/year=1/u@v-??.txt/?region=eu-1&endpoint_override=h:9&scheme=http");
  EXPECT_TRUE(full.anonymous);
  EXPECT_EQ(full.format_name(full.path), "s3://a.b/x?/year=1/u@v-??.txt");
  EXPECT_EQ(full.region, "eu-1");
  EXPECT_EQ(full.endpoint, "http://h:9");
  EXPECT_EQ(full.with_path("k"),
            "s3://anonymous@a.b/k?region=eu-1&endpoint_override=h:9&scheme=http");
  EXPECT_EQ(BucketUrl("s3://a?endpoint_override=h").endpoint, "https://h");

  EXPECT_TRUE(is_bucket_url("S3://a"));
  for (const char* other : {"", "s3", "runs/s3://a", "hf://a/b"})
    EXPECT_FALSE(is_bucket_url(other));
}

TEST(BucketUrl, RejectsSecretsWithoutEchoingThem) {
  for (const char* url : {"s3://key:s3cr3t@a/b", "s3://key:s3cr3t/s3cr3t@a/b", "gs://s3cr3t@a",
                          "s3://a/b?secret_key=s3cr3t", "s3://a?region=x&X-Amz-Signature=s3cr3t",
                          "s3://a?endpoint_override=key:s3cr3t@h"}) {
    EXPECT_THAT([&] { Bucket{url}; },
                ::testing::ThrowsMessage<UserError>(
                    ::testing::AllOf(HasSubstr("in the environment"), Not(HasSubstr("s3cr3t")))));
  }
}

TEST(BucketUrl, ReportsInvalidUrls) {
  for (const auto& [url, message] :
       std::map<std::string, std::string>{{"s3://", "not a valid bucket name"},
                                          {"s3:///a", "not a valid bucket name"},
                                          {"gs://a*/b", "'a*' is not a valid"},
                                          {"s3://a//b", "cannot have '//'"},
                                          {"s3://a/b/../c", "s3://a/b/../c: "},
                                          {"gs://a?region=x", "may contain only endpoint_override"},
                                          {"s3://a?scheme=http", "requires endpoint_override"}}) {
    EXPECT_THAT([&] { Bucket{url}; }, testing::throws_user_error(message));
  }
}

#if !TANDEM_ARROW
TEST(Bucket, NeedsArrow) {
  EXPECT_THAT([] { Bucket{"s3://a/b"}; }, testing::throws_user_error("TANDEM_ARROW=ON"));
}
#endif

}  // namespace
}  // namespace tandem::io
