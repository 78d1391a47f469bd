// Files at http://, https://, hf://, s3:// and gs:// URLs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "tandem/io/file.h"

namespace tandem::io {

// If this variable is set, as in a swarm peer, only https:// and hf:// files are fetched, and
// without the user's credentials.
constexpr auto kPublicOnlyVariable = "TANDEM_PUBLIC_ONLY";

struct RemoteFile {
  // For messages: contains no password or query.
  std::string name;
  // Differs between different files, as far as can be determined without downloading them. It is
  // the same on every machine.
  std::string fingerprint;
  // In bytes, if the listing reports it.
  std::optional<int64_t> size;
  // Returns the path of the cached copy, downloading it first if necessary. Safe to call
  // concurrently from multiple threads and processes. Throws soon after a stop is requested.
  std::function<Path(const std::stop_token&)> fetch;
};

// Whether the text starts with a scheme, such as `https://`.
bool is_url(const std::string& text);

// Whether the text has a shell's wildcards.
bool is_glob(const std::string& text);

// The subdirectory `name` of Tandem's cache, created if necessary.
Path get_cache_directory(const std::string& name);

// The cache path for the download of the file `name`, which `hash` identifies uniquely.
Path get_download_path(const std::string& hash, const std::string& name);

// Resolves `path` relative to the directory of the file at `url`.
std::string resolve_relative_url(const std::string& url, const std::string& path);

// For messages: `url` without its login and query.
std::string redact_url(const std::string& url);

// Removes the login and the query from every URL in free text. Apply it to all log and error
// output.
std::string redact_urls(std::string_view text);

// For files that others may see. `text` may have `NAME=` before a URL. Removes the login of an
// http(s) URL, and replaces its query with a placeholder that `RemoteFinder` rejects.
std::string redact_secrets(const std::string& text);

class BucketTree;
class HubTree;

// All files that one RemoteFinder finds in a hub repository are from the same commit.
class RemoteFinder {
 public:
  struct FoundFile {
    RemoteFile file;
    // Found as a member of a directory, not by its name or a pattern for its name.
    bool is_directory_member = false;
    // Its path from the directory that was listed.
    std::string relative_path;
  };

  // Without `revalidate`, a cached http(s) file is used without a request.
  explicit RemoteFinder(bool revalidate = true) : revalidate_(revalidate) {}

  // Sorted by name. An http(s) URL needs no request; any other may also be a directory or a glob.
  std::vector<FoundFile> find(const std::string& url);

 private:
  std::vector<FoundFile> find_on_hub(const std::string& url);
  std::vector<FoundFile> find_in_bucket(const std::string& url);

  bool revalidate_;
  std::map<std::string, std::shared_ptr<BucketTree>> buckets_;
  std::map<std::string, std::shared_ptr<HubTree>> trees_;
};

}  // namespace tandem::io
