// One repository's directory in the cache of huggingface_hub, here a model's:
//
//   models--OWNER--NAME/blobs/ETAG              a file's bytes
//   models--OWNER--NAME/snapshots/COMMIT/FILE   a relative link to its blob
//   models--OWNER--NAME/.no_exist/COMMIT/FILE   empty; the commit has no such file
//   models--OWNER--NAME/refs/REVISION           the commit that a branch or tag last named
//   .locks/models--OWNER--NAME/ETAG.lock        held by whoever writes the blob or links to it
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "tandem/io/file.h"

namespace tandem::io {

// Whether `name` is a relative path that cannot escape the directory that it is joined to.
bool is_safe_relative_path(std::string_view name);
bool is_commit(std::string_view text);
bool is_etag(std::string_view text);

// $HF_HOME or its default.
Path get_hub_home();

// Its arguments must have passed the checks above.
class HubCache {
 public:
  // `type` is "models" or "datasets".
  HubCache(const std::string& type, const std::string& id);

  const Path& root() const { return root_; }

  std::optional<std::string> read_ref(const std::string& revision) const;
  bool has_snapshot(const std::string& commit) const;
  std::optional<Path> find(const std::string& commit, const std::string& file) const;
  bool is_marked_missing(const std::string& commit, const std::string& file) const;

  // These two do nothing in a cache that is read-only.
  void write_ref(const std::string& revision, const std::string& commit) const;
  void mark_missing(const std::string& commit, const std::string& file) const;

  // Adds a file to a snapshot. If its blob is not cached, `download` must complete and sync the
  // file at the path passed to it, which may contain the start of the blob from an earlier attempt.
  // Throws HttpError, and keeps nothing, if the checksum is not `etag`.
  Path store(const std::string& commit, const std::string& file, const std::string& etag,
             const std::function<void(const Path&)>& download) const;

 private:
  Path root_, repository_directory_;
};

}  // namespace tandem::io
