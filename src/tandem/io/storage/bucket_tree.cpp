#include "tandem/io/storage/bucket_tree.h"

#include <spdlog/spdlog.h>

#include "tandem/core/error.h"
#include "tandem/io/hash.h"
#include "tandem/io/http/download.h"

namespace tandem::io {
namespace {

// One request lists 1,000 objects, but a prefix may contain millions that are not needed.
constexpr int kLookupsBeforeListing = 16;

}  // namespace

BucketTree::BucketTree(BucketUrl url) : url_(std::move(url)), store_(ObjectStore::make(url_)) {}

std::optional<RemoteFile> BucketTree::find(const std::string& key) {
  const std::string parent = Path(key).parent_path();
  PrefixState& prefix_state = prefixes_[parent];
  if (++prefix_state.lookup_count == kLookupsBeforeListing) {
    try {
      prefix_state.listing = store_->list(parent, /*recursive=*/false);
    } catch (const UserError& error) {
      // Public objects often cannot be listed.
      spdlog::debug("{}", error.what());
    }
  }
  const auto listed = prefix_state.listing.find(key);
  const auto entry = listed != prefix_state.listing.end() ? listed->second : store_->find(key, {});
  return entry ? std::optional(make_file(key, *entry)) : std::nullopt;
}

std::map<std::string, RemoteFile> BucketTree::list(const std::string& prefix) {
  std::map<std::string, RemoteFile> files;
  for (const auto& [key, entry] : store_->list(prefix, /*recursive=*/true)) {
    files.emplace(key, make_file(key, entry));
  }
  return files;
}

// A listing contains only a size and a modification time in seconds. The cache key also includes
// the object's version, which costs a request.
RemoteFile BucketTree::make_file(const std::string& key, ObjectStore::Entry entry) const {
  const std::string name = url_.format_name(key);
  const std::string fingerprint =
      Hash().add(std::format("{} {} {}", name, entry.size, entry.modified_time)).to_hex();
  const auto fetch = [=, store = store_](const std::stop_token& stop) {
    const auto content = store->open(key, stop);
    if (!content || store->find(key, stop) != entry) {
      throw UserError(
          "{} was changed or deleted since it was listed; do not modify data during a run", name);
    }
    Path path = get_download_path(Hash().add(fingerprint).add(content->version).to_hex(), name);
    if (std::filesystem::exists(path)) return path;
    const File lock = lock_download(path.native() + ".lock", name);
    if (!std::filesystem::exists(path)) {
      download_blocks(content->next_block, name, content->size, path.native() + ".partial", path);
    }
    return path;
  };
  return {name, fingerprint, entry.size, fetch};
}

}  // namespace tandem::io
