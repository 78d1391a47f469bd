#if TANDEM_ARROW
#include "tandem/io/storage/bucket_client.h"

#include <arrow/filesystem/gcsfs.h>
#include <arrow/filesystem/s3fs.h>
#include <arrow/util/config.h>
#include <arrow/util/io_util.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>

#include "tandem/core/error.h"
#include "tandem/io/file.h"

namespace tandem::io {
namespace {

using ClientResult = arrow::Result<std::shared_ptr<arrow::fs::FileSystem>>;

thread_local std::stop_token current_stop;

// The endpoint in `url`, else the value of the first variable that is set, else "".
[[maybe_unused]] std::string get_endpoint(const BucketUrl& url, const char* first_variable,
                                          const char* second_variable) {
  if (!url.endpoint.empty()) return url.endpoint;
  return get_env(first_variable).value_or(get_env(second_variable).value_or(""));
}

#ifdef ARROW_S3
// Up to seven retries, with a delay that starts at 250 ms and doubles.
class ExponentialBackoff final : public arrow::fs::S3RetryStrategy {
 public:
  explicit ExponentialBackoff(std::string name) : name_(std::move(name)) {}

  bool ShouldRetry(const AWSErrorDetail& error, int64_t retry_count) override {
    if (!error.should_retry || retry_count >= 7 || current_stop.stop_requested()) return false;
    spdlog::warn("{}: {}; trying again", name_, error.message);
    return true;
  }

  int64_t CalculateDelayBeforeNextRetry(const AWSErrorDetail&, int64_t retry_count) override {
    return int64_t{250} << retry_count;
  }

 private:
  std::string name_;
};

ClientResult make_s3(const BucketUrl& url) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  ARROW_RETURN_NOT_OK(arrow::fs::EnsureS3Initialized());
  using arrow::fs::S3Options;
  S3Options options = url.anonymous ? S3Options::Anonymous() : S3Options::Defaults();
  options.endpoint_override = get_endpoint(url, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL");
  options.region = url.region;
  if (options.region.empty() && options.endpoint_override.empty()) {
    // A bucket responds only in its own region, which can differ from the configured one.
    options.region = arrow::fs::ResolveS3BucketRegion(url.bucket).ValueOr("");
  }
  options.tls_ca_file_path = get_env("AWS_CA_BUNDLE").value_or("");
  options.connect_timeout = 10;
  options.request_timeout = 30;
  options.retry_strategy = std::make_shared<ExponentialBackoff>(url.format_name(""));
  // A small object then needs only one request.
  options.allow_delayed_open = true;
  ClientResult client = arrow::fs::S3FileSystem::Make(options);
  // Arrow's statics are created with the first client, and finalization needs them. An atexit
  // handler that is registered after them runs before they are destroyed.
  [[maybe_unused]] static const int registered =
      std::atexit([] { ARROW_UNUSED(arrow::fs::EnsureS3Finalized()); });
  return client;
}
#else
ClientResult make_s3(const BucketUrl&) {
  return arrow::Status::NotImplemented("this Arrow has no S3; use one built with ARROW_S3=ON");
}
#endif

#ifdef ARROW_GCS
ClientResult make_gcs(const BucketUrl& url) {
  using arrow::fs::GcsOptions;
  // Google's library itself gives the first variable precedence over any other setting.
  const std::string endpoint =
      get_endpoint(url, "CLOUD_STORAGE_EMULATOR_ENDPOINT", "STORAGE_EMULATOR_HOST");
  // Google's bearer token works for anyone who obtains it, so it is never sent to a custom
  // endpoint.
  GcsOptions options =
      url.anonymous || !endpoint.empty() ? GcsOptions::Anonymous() : GcsOptions::Defaults();
  if (!endpoint.empty()) {
    const size_t split = endpoint.find("://");
    options.scheme = split == std::string::npos ? "http" : endpoint.substr(0, split);
    std::string host = endpoint.substr(split == std::string::npos ? 0 : split + 3);
    options.endpoint_override = host.erase(host.find_last_not_of('/') + 1);
  }
  options.retry_limit_seconds = 30;
  return arrow::fs::GcsFileSystem::Make(options);
}
#else
ClientResult make_gcs(const BucketUrl&) {
  return arrow::Status::NotImplemented("this Arrow has no GCS; use one built with ARROW_GCS=ON");
}
#endif

// For most errors, Arrow reports the cause only in the message text.
bool message_contains_any(const arrow::Status& status,
                          std::initializer_list<const char*> substrings) {
  return std::ranges::any_of(
      substrings, [&](const char* substring) { return status.message().contains(substring); });
}

bool is_access_denied(const arrow::Status& status) {
  return arrow::internal::ErrnoFromStatus(status) == EACCES ||
         message_contains_any(status,
                              {"Error ACCESS_DENIED", "Error INVALID_ACCESS_KEY_ID",
                               "Error SIGNATURE_DOES_NOT_MATCH", "ExpiredToken", "InvalidToken",
                               "(HTTP status 401)", "(HTTP status 403)", "OAuth2 access token"});
}

}  // namespace

std::shared_ptr<arrow::fs::FileSystem> make_client(const BucketUrl& url) {
  ClientResult client = url.scheme == "s3" ? make_s3(url) : make_gcs(url);
  if (!client.ok()) {
    throw UserError("cannot use {}: {}", url.format_name(""), client.status().message());
  }
  return *client;
}

RetryCancellationScope::RetryCancellationScope(const std::stop_token& stop) {
  if (stop.stop_requested()) throw std::runtime_error("the download was stopped");
  current_stop = stop;
}

RetryCancellationScope::~RetryCancellationScope() { current_stop = {}; }

bool is_missing(const arrow::Status& status) {
  return arrow::internal::ErrnoFromStatus(status) == ENOENT ||
         message_contains_any(status, {"Error NO_SUCH_BUCKET"});
}

void throw_bucket_error(const arrow::Status& status, std::string_view action, const BucketUrl& url,
                        const std::string& key) {
  const std::string context = std::format("cannot {} {}", action, url.format_name(key));
  const bool is_s3 = url.scheme == "s3";
  if (is_access_denied(status)) {
    throw UserError("{}: access is denied; {}, for an account that has permission ({})", context,
                    url.anonymous ? "remove `anonymous@` and set credentials"
                    : is_s3 ? "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
                            : "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth "
                              "application-default login`",
                    status.message());
  }
  throw std::runtime_error(std::format("{}: {}; check the network{}, and run again", context,
                                       status.message(),
                                       is_s3 ? ", the endpoint and the region" : ""));
}

}  // namespace tandem::io
#endif
