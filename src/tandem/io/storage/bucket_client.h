// Configuration and error classification for Arrow's S3 and GCS clients. Only for builds with
// Arrow.
#pragma once

#include <arrow/filesystem/type_fwd.h>
#include <arrow/status.h>

#include <memory>
#include <stop_token>
#include <string>

#include "tandem/io/storage/bucket_url.h"

namespace tandem::io {

std::shared_ptr<arrow::fs::FileSystem> make_client(const BucketUrl& url);

// While it exists, a request on `stop` cancels the retries of this thread's S3 requests.
class RetryCancellationScope {
 public:
  // Throws if the stop was requested already.
  explicit RetryCancellationScope(const std::stop_token& stop);
  ~RetryCancellationScope();
};

// Whether the object or its bucket is missing.
bool is_missing(const arrow::Status& status);

// `action` is a verb, such as "read".
[[noreturn]] void throw_bucket_error(const arrow::Status& status, std::string_view action,
                                     const BucketUrl& url, const std::string& key);

}  // namespace tandem::io
