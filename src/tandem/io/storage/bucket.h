// Objects on Amazon S3, on an S3-compatible server, or on Google Cloud Storage.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "tandem/io/file.h"

namespace tandem::io {

class ObjectStore;

// Whether `url` starts with s3:// or gs://.
bool is_bucket_url(std::string_view url);

// A prefix in a bucket, such as `s3://name/runs/a`, to which all keys are relative. Copies share
// their connections, and all methods are thread-safe. Transient failures are retried for half a
// minute. Denied access and a missing bucket throw UserError.
class Bucket {
 public:
  // Throws UserError if `url` is invalid or contains a secret. Sends no request.
  explicit Bucket(const std::string& url);

  // For messages: without a query or a trailing slash.
  const std::string& url() const { return url_; }

  // The size of each object at any depth under `prefix`, by its key relative to `prefix`.
  std::map<std::string, int64_t> list(const std::string& prefix = "") const;

  // Atomic: no partial object becomes visible, however the call or the process ends.
  void upload(const Path& file, const std::string& key) const;
  void write(const std::string& key, std::string_view bytes) const;
  void copy(const std::string& from, const std::string& to) const;

  // Creates the parent directories of `file`, and replaces it atomically and durably.
  void download(const std::string& key, const Path& file) const;
  // Returns nullopt if there is no such object. Throws UserError if it exceeds 256 MiB.
  std::optional<std::string> read(const std::string& key) const;

  // A missing object is not an error. On S3, `remove` leaves an empty directory marker for the
  // object's prefix, which `list` skips and `remove_prefix` deletes with the other objects.
  void remove(const std::string& key) const;
  void remove_prefix(const std::string& prefix) const;

 private:
  std::string get_full_key(const std::string& key) const;

  std::string url_, prefix_;
  std::shared_ptr<ObjectStore> store_;
};

}  // namespace tandem::io
