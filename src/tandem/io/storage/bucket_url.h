#pragma once

#include <string>

namespace tandem::io {

// SCHEME://[anonymous@]BUCKET[/PATH][?NAME=VALUE&...]. URLs are written to recipes and logs, so one
// that could contain a secret is rejected, with a message that does not repeat it.
struct BucketUrl {
  explicit BucketUrl(const std::string& url);

  // "s3://bucket/key", for messages.
  std::string format_name(const std::string& key) const;
  // The URL of `key` in the same bucket, with the same settings.
  std::string with_path(const std::string& key) const;

  // "s3" or "gs".
  std::string scheme;
  bool anonymous = false;
  std::string bucket;
  // As written, but without a leading or trailing slash. A `?` not followed by `NAME=` is part of
  // the path.
  std::string path;
  // Includes the leading `?`, if there is a query.
  std::string query;
  // From the query, or empty. `endpoint` includes its scheme.
  std::string region, endpoint;
};

}  // namespace tandem::io
