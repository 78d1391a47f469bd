// One bucket, addressed by full keys. `Bucket` and `BucketTree` are built on it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "tandem/io/storage/bucket_url.h"

namespace tandem::io {

// The size of each read and write: two parts of an S3 multipart upload.
constexpr int64_t kObjectBlockSize = 20 << 20;

// Returns the next block, valid until the next call, or an empty one at the end.
using BlockReader = std::function<std::string_view()>;

// Thread-safe. Every method throws if the bucket does not exist.
class ObjectStore {
 public:
  struct Entry {
    bool operator==(const Entry&) const = default;
    int64_t size;
    // Unix time in seconds.
    int64_t modified_time;
  };
  using Listing = std::map<std::string, Entry>;

  struct Content {
    int64_t size;
    // Changes when the content does.
    std::string version;
    // Throws at the end if the object was replaced meanwhile.
    BlockReader next_block;
  };

  // Sends nothing until the first call.
  static std::shared_ptr<ObjectStore> make(const BucketUrl& url);
  virtual ~ObjectStore() = default;

  virtual Listing list(const std::string& prefix, bool recursive) = 0;
  virtual std::optional<Entry> find(const std::string& key, const std::stop_token& stop) = 0;
  // Returns nullopt if there is no such object. Once `stop` is requested, no request is started or
  // retried.
  virtual std::optional<Content> open(const std::string& key, const std::stop_token& stop) = 0;
  // The object becomes visible only if `next_block` reaches the end of its data.
  virtual void put(const std::string& key, int64_t size, const BlockReader& next_block) = 0;
  // Returns false if `from` does not exist.
  virtual bool copy(const std::string& from, const std::string& to) = 0;
  virtual void remove(const std::string& key) = 0;
  virtual void remove_prefix(const std::string& prefix) = 0;
};

}  // namespace tandem::io
