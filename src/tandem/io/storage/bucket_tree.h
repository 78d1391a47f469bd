#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "tandem/io/remote.h"
#include "tandem/io/storage/object_store.h"

namespace tandem::io {

// The objects of one bucket, as files that are downloaded into the cache.
class BucketTree {
 public:
  explicit BucketTree(BucketUrl url);

  std::optional<RemoteFile> find(const std::string& key);
  // The objects at any depth under `prefix`, by key. The root is "".
  std::map<std::string, RemoteFile> list(const std::string& prefix);

 private:
  struct PrefixState {
    int lookup_count = 0;
    ObjectStore::Listing listing;
  };

  RemoteFile make_file(const std::string& key, ObjectStore::Entry entry) const;

  BucketUrl url_;
  std::shared_ptr<ObjectStore> store_;
  std::map<std::string, PrefixState> prefixes_;
};

}  // namespace tandem::io
