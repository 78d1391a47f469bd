#include "tandem/io/hub/hub.h"

#include <spdlog/spdlog.h>

#include "tandem/io/http/download.h"
#include "tandem/io/hub/hub_api.h"

namespace tandem::io {
namespace {

// For an LFS file the response is a redirect, whose own ETag and length are not the file's.
std::string get_etag(const HttpResponse& head) {
  std::string etag =
      head.get_header(head.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  if (!is_etag(etag)) throw HttpError("the server sent no usable ETag; check HF_ENDPOINT");
  return etag;
}

std::optional<int64_t> get_content_size(const HttpResponse& head) {
  const bool is_linked = head.is_redirect() || head.headers.contains("x-linked-size");
  return parse_leading_integer(head.get_header(is_linked ? "x-linked-size" : "content-length"));
}

}  // namespace

HubModel::HubModel(std::string id, std::string revision, std::string error_prefix)
    : id_(std::move(id)),
      revision_(std::move(revision)),
      error_prefix_(std::move(error_prefix)),
      cache_("models", id_) {
  if (is_commit(revision_)) commit_ = revision_;
}

std::optional<Path> HubModel::find(const std::string& file) try {
  const std::scoped_lock lock(mutex_);
  const bool is_cached =
      commit_ && (cache_.find(*commit_, file) || cache_.is_marked_missing(*commit_, file));
  const auto head =
      is_cached || !offline_reason_.empty() ? std::nullopt : look_up_or_go_offline(file);
  if (!commit_) return std::nullopt;
  auto path = cache_.find(*commit_, file);
  if (!head) return path;

  if (head->get_header("x-error-code") == "EntryNotFound") cache_.mark_missing(*commit_, file);
  if (!path && head->status != 404) {
    path = cache_.store(*commit_, file, get_etag(*head), [&](const Path& partial_path) {
      download(file, get_content_size(*head), partial_path);
    });
  }
  cache_.write_ref(revision_, *commit_);
  return path;
} catch (const HttpError& error) {
  throw UserError("cannot download {} of {}: {}", file, id_, error.what());
}

UserError HubModel::make_not_found_error(const std::string& files) const {
  const std::scoped_lock lock(mutex_);
  if (!offline_reason_.empty()) {
    return UserError("the cached copy of {} has no {} ({})", id_, files, offline_reason_);
  }
  if (commit_) return UserError("{} has no {}", id_, files);
  return UserError("{}, and the hub has no such model with {}; check the spelling", error_prefix_,
                   files);
}

std::optional<HttpResponse> HubModel::look_up_or_go_offline(const std::string& file) {
  if (is_hub_reached_) return look_up(file, /*allow_retries=*/true);
  auto cached_commit = commit_ ? commit_ : cache_.read_ref(revision_);
  if (cached_commit && !cache_.has_snapshot(*cached_commit)) cached_commit.reset();

  const bool is_offline = is_hub_offline();
  std::string reason = "HF_HUB_OFFLINE is set; unset it to download";
  try {
    if (!is_offline) {
      HttpResponse head = look_up(file, /*allow_retries=*/!cached_commit);
      if (is_hub_reached_ || !cached_commit || !cache_.find(*cached_commit, file)) return head;
      reason = format_hub_error(head, "model", revision_);
    }
  } catch (const HttpError& error) {
    reason = error.what();
  }
  if (!cached_commit) {
    throw UserError("{}, and is not in the cache at {}: {}", error_prefix_, cache_.root().string(),
                    reason);
  }
  if (!is_offline) spdlog::warn("Using the cached copy of {} ({})", id_, reason);
  commit_ = cached_commit;
  offline_reason_ = reason;
  return std::nullopt;
}

// Returns a response that confirms that `file` exists, or a 404.
HttpResponse HubModel::look_up(const std::string& file, bool allow_retries) {
  HttpRequest request = make_request(file, "HF_HUB_ETAG_TIMEOUT");
  if (!allow_retries) use_short_timeout(request);
  HttpResponse head = http_.head(request);
  const std::string code = head.get_header("x-error-code"),
                    commit = head.get_header("x-repo-commit");
  const bool is_not_found = head.status == 404 && (code.empty() || code == "EntryNotFound");
  if (!is_not_found && !head.ok() && !head.is_redirect())
    throw HttpError(format_hub_error(head, "model", revision_));
  // Some mirrors respond with a bare 404, whether the file or the model is missing.
  if (is_not_found && commit.empty()) return head;
  if (!is_commit(commit) || commit != commit_.value_or(commit)) {
    throw HttpError("the server does not respond like the hub; check HF_ENDPOINT and any proxy");
  }
  commit_ = commit;
  is_hub_reached_ = true;
  return head;
}

HttpRequest HubModel::make_request(const std::string& file, const char* timeout_variable) const {
  return make_hub_request(
      std::format("/{}/resolve/{}/{}", id_, percent_encode(commit_.value_or(revision_), ""),
                  percent_encode(file, "/")),
      timeout_variable);
}

void HubModel::download(const std::string& file, std::optional<int64_t> size,
                        const Path& partial_path) {
  const auto error_response = download_immutable(
      http_, make_request(file, "HF_HUB_DOWNLOAD_TIMEOUT"), id_ + "/" + file, size, partial_path);
  if (error_response) throw HttpError(format_hub_error(*error_response, "model", revision_));
}

}  // namespace tandem::io
