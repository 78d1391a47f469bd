#include "tandem/io/hub/hub_tree.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <set>

#include "tandem/core/error.h"
#include "tandem/io/hash.h"
#include "tandem/io/http/download.h"
#include "tandem/io/hub/hub_api.h"
#include "tandem/io/hub/hub_cache.h"

namespace tandem::io {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr size_t kMaxResponseSize = 64 << 20, kMaxEntries = 1'000'000;

const char* get_repository_kind(const std::string& type) {
  return type == "models" ? "model" : "dataset";
}

HttpError make_invalid_response_error() {
  return HttpError("the server does not respond like the hub; check HF_ENDPOINT and any proxy");
}

HttpResponse get_text(HttpClient& http, const HttpRequest& request, std::string& text) {
  return http.get(request, [&](int64_t offset, std::string_view bytes) {
    text.resize(offset);
    text += bytes;
    if (text.size() > kMaxResponseSize) throw make_invalid_response_error();
  });
}

json parse_response_body(const std::string& text) try {
  return parse_json(text, "it");
} catch (const UserError&) {
  throw make_invalid_response_error();
}

// From a header such as `<URL>; rel="next"`. Empty on the last page.
std::string get_next_page_url(const HttpResponse& response) {
  const std::string link = response.get_header("link");
  const size_t relation = link.find("rel=\"next\""), start = link.rfind('<', relation);
  if (relation == std::string::npos || start == std::string::npos) return "";
  return link.substr(start + 1, link.find('>', start) - start - 1);
}

// The fields of an entry that are cached. An LFS file's blob is named by the hash of its content,
// not that of its pointer.
json extract_cached_fields(const json& entry, const char* kind) {
  const std::string path = entry.at("path");
  if (!is_safe_relative_path(path)) throw make_invalid_response_error();
  if (entry.at("type") != "file") return {{"path", path}};
  const std::string etag = (entry.value("lfs", json()).is_null() ? entry : entry["lfs"]).at("oid");
  // The hub lists a gated repository for everyone, but masks its hashes.
  if (etag.starts_with('*')) throw HttpError(get_gating_advice(kind));
  if (!is_etag(etag)) throw make_invalid_response_error();
  return {{"path", path}, {"etag", etag}, {"size", entry.at("size").get<int64_t>()}};
}

}  // namespace

HubTree::HubTree(std::string type, std::string id, std::string revision)
    : type_(std::move(type)), id_(std::move(id)), revision_(std::move(revision)) {
  if (is_hub_offline()) offline_reason_ = "HF_HUB_OFFLINE is set; unset it to download";
  if (is_commit(revision_)) {
    commit_ = revision_;
  } else {
    resolve_commit();
  }
}

Path HubTree::get_listing_cache_path(const std::string& key) const {
  return get_cache_directory("downloads") /
         (Hash().add(std::format("{}/{}\n{}", type_, id_, key)).to_hex() + ".hub");
}

void HubTree::resolve_commit() {
  if (fs::exists(get_listing_cache_path(revision_)))
    commit_ = read_file(get_listing_cache_path(revision_));
  try {
    if (!offline_reason_.empty()) throw HttpError(offline_reason_);
    HttpRequest request = make_hub_request(
        std::format("/api/{}/{}/revision/{}?expand=sha", type_, id_, percent_encode(revision_, "")),
        "HF_HUB_ETAG_TIMEOUT");
    if (is_commit(commit_)) use_short_timeout(request);
    std::string text;
    const HttpResponse response = get_text(http_, request, text);
    if (!response.ok())
      throw HttpError(format_hub_error(response, get_repository_kind(type_), revision_));
    const json body = parse_response_body(text), sha = body.contains("sha") ? body["sha"] : json();
    if (!sha.is_string() || !is_commit(sha.get<std::string>())) throw make_invalid_response_error();
    commit_ = sha;
  } catch (const HttpError& error) {
    if (!is_commit(commit_)) throw;
    if (offline_reason_.empty())
      spdlog::warn("Using the cached listing of {} ({})", id_, error.what());
    offline_reason_ = error.what();
  }
}

const HubTree::Listing& HubTree::list(const std::string& directory, bool recursive) try {
  const std::string key = std::format("{}\n{}\n{}", commit_, directory, recursive);
  if (const auto found = listings_.find(key); found != listings_.end()) return found->second;
  const bool is_cached = fs::exists(get_listing_cache_path(key));
  const json entries =
      is_cached ? read_json(get_listing_cache_path(key)) : fetch_entries(directory, recursive);
  if (!is_cached && !entries.empty()) write_file(get_listing_cache_path(key), entries.dump());
  // Written after the listing, so that the commit that a later run falls back to has one.
  if (offline_reason_.empty() && revision_ != commit_)
    write_file(get_listing_cache_path(revision_), commit_);

  Listing& listing = listings_[key];
  for (const json& entry : entries) {
    auto& file = listing[entry.at("path")];
    if (entry.contains("etag")) file = make_file(entry);
  }
  return listing;
} catch (const json::exception&) {
  throw make_invalid_response_error();
}

json HubTree::fetch_entries(const std::string& directory, bool recursive) {
  if (!offline_reason_.empty()) throw HttpError(offline_reason_);
  HttpRequest request = make_hub_request(
      std::format("/api/{}/{}/tree/{}{}{}?recursive={}&expand=false", type_, id_, commit_,
                  directory.empty() ? "" : "/", percent_encode(directory, ""), recursive),
      "HF_HUB_ETAG_TIMEOUT");
  json entries = json::array();
  for (std::set<std::string> requested_urls; !request.url.empty();) {
    if (!requested_urls.insert(request.url).second) throw make_invalid_response_error();
    std::string text;
    const HttpResponse response = get_text(http_, request, text);
    if (requested_urls.size() == 1 && response.get_header("x-error-code") == "EntryNotFound") break;
    if (!response.ok())
      throw HttpError(format_hub_error(response, get_repository_kind(type_), revision_));
    for (const json& entry : parse_response_body(text))
      entries.push_back(extract_cached_fields(entry, get_repository_kind(type_)));
    if (entries.size() > kMaxEntries)
      throw HttpError("it has over a million files; specify a subdirectory");
    request.url = get_next_page_url(response);
    if (!request.url.starts_with(get_hub_endpoint() + "/")) request.token.clear();
  }
  return entries;
}

RemoteFile HubTree::make_file(const json& entry) const {
  const std::string path = entry["path"], etag = entry["etag"];
  const std::string repository = type_ == "models" ? id_ : type_ + "/" + id_;
  const std::string name = std::format("hf://{}/{}", repository, path);
  const int64_t size = entry["size"];
  const auto fetch = [=, type = type_, id = id_, commit = commit_](const std::stop_token& stop) {
    const HubCache cache(type, id);
    if (auto found = cache.find(commit, path)) return *found;
    return cache.store(commit, path, etag, [&](const Path& partial_path) {
      if (is_hub_offline()) throw HttpError("HF_HUB_OFFLINE is set; unset it to download");
      HttpRequest request = make_hub_request(
          std::format("/{}/resolve/{}/{}", repository, commit, percent_encode(path, "/")),
          "HF_HUB_DOWNLOAD_TIMEOUT");
      request.stop = stop;
      HttpClient http;
      if (const auto error_response = download_immutable(http, request, name, size, partial_path)) {
        throw HttpError(format_hub_error(*error_response, get_repository_kind(type), commit));
      }
    });
  };
  // A commit that changes only other files does not change this file's fingerprint.
  return {name, name + " " + etag, size, fetch};
}

}  // namespace tandem::io
