#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "tandem/io/http/http.h"
#include "tandem/io/remote.h"

namespace tandem::io {

// The directory listings of one commit of a model or dataset on the Hugging Face hub. They are
// cached on disk, as a fallback when the hub is unreachable. Failures throw HttpError.
class HubTree {
 public:
  // By path. The value for a directory is nullopt.
  using Listing = std::map<std::string, std::optional<RemoteFile>>;

  // `type` is "models" or "datasets".
  HubTree(std::string type, std::string id, std::string revision);

  // Empty if there is no such directory. The root is "".
  const Listing& list(const std::string& directory, bool recursive);

 private:
  Path get_listing_cache_path(const std::string& key) const;
  void resolve_commit();
  nlohmann::json fetch_entries(const std::string& directory, bool recursive);
  RemoteFile make_file(const nlohmann::json& entry) const;

  std::string type_, id_, revision_, commit_;
  // Non-empty in offline mode, in which only cached listings are read.
  std::string offline_reason_;
  HttpClient http_;
  std::map<std::string, Listing> listings_;
};

}  // namespace tandem::io
