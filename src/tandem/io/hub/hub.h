#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "tandem/core/error.h"
#include "tandem/io/file.h"
#include "tandem/io/http/http.h"
#include "tandem/io/hub/hub_cache.h"

namespace tandem::io {

// One commit of a model on the Hugging Face hub. The first lookup resolves the commit; after that,
// requests are sent only for files that have no cache entry.
class HubModel {
 public:
  // `error_prefix` starts the error message if the model cannot be found.
  HubModel(std::string id, std::string revision, std::string error_prefix);

  // `file` must satisfy `is_safe_relative_path`.
  std::optional<Path> find(const std::string& file);

  // The error for `files` that were not found.
  UserError make_not_found_error(const std::string& files) const;

 private:
  std::optional<HttpResponse> look_up_or_go_offline(const std::string& file);
  HttpResponse look_up(const std::string& file, bool allow_retries);
  HttpRequest make_request(const std::string& file, const char* timeout_variable) const;
  void download(const std::string& file, std::optional<int64_t> size, const Path& partial_path);

  std::string id_, revision_, error_prefix_;
  HubCache cache_;
  HttpClient http_;
  mutable std::mutex mutex_;
  std::optional<std::string> commit_;
  bool is_hub_reached_ = false;
  // Non-empty in offline mode, in which only the cache is searched.
  std::string offline_reason_;
};

}  // namespace tandem::io
