#include "tandem/io/hub/hub_cache.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cctype>
#include <ranges>

#include "tandem/io/digest.h"
#include "tandem/io/http/download.h"

namespace tandem::io {
namespace {

namespace fs = std::filesystem;

Path get_cache_root() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto directory = get_env(name)) return expand_home(*directory);
  }
  return get_hub_home() / "hub";
}

bool is_file(const Path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error);
}

void write_if_possible(const Path& path, std::string_view text) {
  try {
    make_directories(path.parent_path());
    write_file(path, text);
  } catch (const std::runtime_error& error) {
    spdlog::debug("{}", error.what());
  }
}

}  // namespace

bool is_safe_relative_path(std::string_view name) {
  const auto is_valid_component = [](auto characters) {
    const std::string_view part(characters.begin(), characters.end());
    return !part.empty() && part != "." && part != ".." &&
           std::ranges::none_of(part, [](unsigned char c) { return c < ' ' || c == '\\'; });
  };
  return !name.empty() && std::ranges::all_of(std::views::split(name, '/'), is_valid_component);
}

bool is_commit(std::string_view text) {
  return (text.size() == 40 || text.size() == 64) &&
         text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_etag(std::string_view text) {
  const auto is_valid_character = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_';
  };
  return !text.empty() && text.size() <= 128 && std::ranges::all_of(text, is_valid_character);
}

Path get_hub_home() {
  return expand_home(get_env("HF_HOME").value_or(get_user_cache_directory() / "huggingface"));
}

HubCache::HubCache(const std::string& type, const std::string& id) : root_(get_cache_root()) {
  std::string name = type + "--" + id;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  repository_directory_ = root_ / name;
}

std::optional<std::string> HubCache::read_ref(const std::string& revision) const {
  const Path path = repository_directory_ / "refs" / revision;
  if (!is_file(path)) return std::nullopt;
  std::string commit = read_file(path);
  commit.erase(commit.find_last_not_of("\r\n") + 1);
  return is_commit(commit) ? std::optional(commit) : std::nullopt;
}

bool HubCache::has_snapshot(const std::string& commit) const {
  std::error_code error;
  return !fs::is_empty(repository_directory_ / "snapshots" / commit, error) && !error;
}

std::optional<Path> HubCache::find(const std::string& commit, const std::string& file) const {
  const Path path = repository_directory_ / "snapshots" / commit / file;
  return is_file(path) ? std::optional(path) : std::nullopt;
}

bool HubCache::is_marked_missing(const std::string& commit, const std::string& file) const {
  return is_file(repository_directory_ / ".no_exist" / commit / file);
}

void HubCache::write_ref(const std::string& revision, const std::string& commit) const {
  if (revision != commit && read_ref(revision) != commit) {
    write_if_possible(repository_directory_ / "refs" / revision, commit);
  }
}

void HubCache::mark_missing(const std::string& commit, const std::string& file) const {
  write_if_possible(repository_directory_ / ".no_exist" / commit / file, "");
}

Path HubCache::store(const std::string& commit, const std::string& file, const std::string& etag,
                     const std::function<void(const Path&)>& download) const {
  const Path blob = repository_directory_ / "blobs" / etag;
  const Path lock_path = root_ / ".locks" / repository_directory_.filename() / (etag + ".lock");
  Path link = repository_directory_ / "snapshots" / commit / file;
  for (const Path& path : {blob, lock_path, link}) make_directories(path.parent_path());

  const File lock = lock_download(lock_path, file);
  if (!is_file(blob)) {
    // A Tandem-specific suffix, since only a file that was written sequentially can be resumed.
    const Path partial_path = blob.string() + ".tandem.incomplete";
    download(partial_path);
    if (!matches_hub_etag(partial_path, etag)) {
      fs::remove(partial_path);
      throw HttpError(std::format(
          "the content does not have the checksum {}, so it was corrupted in transit; try again",
          etag));
    }
    rename_durably(partial_path, blob);
  }
  if (!is_file(link)) {
    fs::remove(link);  // A link whose blob was deleted.
    std::error_code symlink_error;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, symlink_error);
    // On a file system without links, huggingface_hub too keeps the bytes in the snapshot.
    if (symlink_error && !is_file(link)) rename_durably(blob, link);
  }
  return link;
}

}  // namespace tandem::io
