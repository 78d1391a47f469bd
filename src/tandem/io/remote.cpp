#include "tandem/io/remote.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <span>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/hash.h"
#include "tandem/io/http/download.h"
#include "tandem/io/hub/hub_api.h"
#include "tandem/io/hub/hub_cache.h"
#include "tandem/io/hub/hub_tree.h"
#include "tandem/io/storage/bucket.h"
#include "tandem/io/storage/bucket_tree.h"

namespace tandem::io {
namespace {

using PathComponents = std::vector<std::string>;

constexpr auto kHiddenQuery = "?HIDDEN";

PathComponents split_path(std::string_view path) {
  PathComponents parts;
  for (const Path& part : Path(path).relative_path()) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::string join_path(std::span<const std::string> parts) {
  return join({parts.begin(), parts.end()}, "/");
}

std::string get_scheme(const std::string& url) { return to_lower(url.substr(0, url.find("://"))); }

// Removes the user, password and fragment from `scheme://user:password@host/path?query#fragment`.
std::string strip_userinfo(const std::string& url) {
  std::string rest = url.substr(url.find("://") + 3);
  const size_t authority_end = rest.find_first_of("/?#");
  const std::string authority = rest.substr(0, authority_end);
  const size_t last = authority.find_last_not_of("0123456789");
  const size_t colon = authority.find(':', authority.rfind('@') + 1);
  // A colon that starts no port is in a login whose password has an unescaped `/`, `?` or `#`.
  const bool is_userinfo_split = colon != std::string::npos && !authority.contains(']') &&
                                 (colon != last || colon + 1 == authority.size());
  rest.erase(0, rest.rfind('@', is_userinfo_split ? std::string::npos : authority_end) + 1);
  return get_scheme(url) + "://" + rest.substr(0, rest.find('#'));
}

RemoteFile make_http_file(const std::string& url, bool revalidate) {
  const std::string name = redact_url(url), hash = Hash().add(strip_userinfo(url)).to_hex();
  if (url.ends_with(kHiddenQuery)) {
    throw UserError("a run does not record the query of {}; pass the complete URL again", name);
  }
  std::string encoded_url = get_scheme(url);
  for (const char c : url.substr(encoded_url.size()))
    encoded_url += c == ' ' ? "%20" : std::string(1, c);
  const auto fetch = [=](const std::stop_token& stop) {
    Path path = get_download_path(hash, name);
    (revalidate ? download_if_changed : download_once)(
        {.url = encoded_url, .timeout = 30, .stop = stop}, name, path);
    return path;
  };
  return {name, hash, std::nullopt, fetch};
}

// hf://[datasets/]OWNER/NAME[@REVISION]/PATH
struct HubUrl {
  std::string type = "models", id, revision = "main";
  PathComponents path;

  explicit HubUrl(const std::string& url) : path(split_path(url.substr(5))) {
    const auto pop_components = [&](size_t count) {
      count = std::min(count, path.size());
      std::string joined = join_path(std::span(path).first(count));
      path.erase(path.begin(), path.begin() + count);
      return joined;
    };
    if (!path.empty() && (path[0] == "datasets" || path[0] == "models")) type = pop_components(1);
    id = pop_components(2);
    if (const size_t position = id.find('@'); position != std::string::npos) {
      revision = id.substr(position + 1);
      id.resize(position);
    }
    // These revisions are written with their slashes; in any other, a slash is %2F.
    if (revision == "refs" && path.size() >= 2 && (path[0] == "convert" || path[0] == "pr")) {
      revision += "/" + pop_components(2);
    }
    for (size_t position = 0; (position = revision.find("%2F")) != std::string::npos;)
      revision.replace(position, 3, "/");
    if (!is_hub_id(id) || !id.contains('/') || !is_safe_relative_path(revision) ||
        (!path.empty() && !is_safe_relative_path(join_path(path)))) {
      throw UserError("'{}' is not of the form hf://datasets/OWNER/NAME[@REVISION]/PATH", url);
    }
  }
};

enum class GlobMatch { kNone, kInDirectory, kByName };

// A pattern that ends before the path does has matched one of the path's parent directories.
GlobMatch match_glob(std::span<const std::string> pattern, std::span<const std::string> path) {
  if (pattern.empty()) return path.empty() ? GlobMatch::kByName : GlobMatch::kInDirectory;
  if (path.empty() || ::fnmatch(pattern[0].c_str(), path[0].c_str(), FNM_PERIOD) != 0) {
    return GlobMatch::kNone;
  }
  if (pattern.size() == 1 && pattern[0].find_first_not_of('*') == std::string::npos) {
    return GlobMatch::kInDirectory;
  }
  if (pattern[0] != "**") return match_glob(pattern.subspan(1), path.subspan(1));
  return std::max(match_glob(pattern.subspan(1), path), match_glob(pattern, path.subspan(1)));
}

}  // namespace

bool is_url(const std::string& text) {
  const size_t end = text.find("://");
  return end != std::string::npos && end > 0 &&
         std::all_of(text.begin(), text.begin() + end,
                     [](unsigned char c) { return std::isalnum(c); });
}

bool is_glob(const std::string& text) { return text.find_first_of("*?[") != std::string::npos; }

Path get_cache_directory(const std::string& name) try {
  const auto cache_override = get_env("TANDEM_CACHE");
  Path directory =
      (cache_override ? Path(*cache_override) : get_user_cache_directory() / "tandem") / name;
  make_directories(directory);
  return directory;
} catch (const UserError& error) {
  throw UserError("{}; set TANDEM_CACHE to a writable directory", error.what());
}

Path get_download_path(const std::string& hash, const std::string& name) {
  // The original file name is included for messages about its content.
  return get_cache_directory("downloads") /
         std::format("{}-{:.100}", hash, percent_encode(Path(name).filename().native(), ""));
}

std::string resolve_relative_url(const std::string& url, const std::string& path) {
  if (!is_bucket_url(url)) return url.substr(0, url.rfind('/', url.find('?')) + 1) + path;
  const BucketUrl bucket_url(url);
  return bucket_url.with_path((Path(bucket_url.path).parent_path() / path).lexically_normal());
}

std::string redact_url(const std::string& url) {
  if (!is_url(url)) return url;
  if (is_bucket_url(url)) {
    const BucketUrl bucket_url(url);
    return bucket_url.format_name(bucket_url.path);
  }
  const std::string name = strip_userinfo(url);
  return name.substr(0, name.find('?'));
}

std::string redact_urls(std::string_view text) {
  std::string redacted;
  for (size_t separator = 0; (separator = text.find("://")) != std::string_view::npos;) {
    size_t start = separator;
    while (start > 0 && std::isalnum(static_cast<unsigned char>(text[start - 1])) != 0) --start;
    // Punctuation after a URL belongs to the sentence.
    const size_t last =
        text.find_last_not_of(".,:;)]'`", text.find_first_of(" \t\n\"", separator) - 1);
    const size_t end = std::max(last + 1, separator + 3);
    const std::string url(text.substr(start, end - start));
    redacted += text.substr(0, start);
    if (get_scheme(url) != "hf" && !is_bucket_url(url)) {
      redacted += redact_url(url);
    } else {
      // Here `?` is a wildcard or starts public settings, and `anonymous@` is not a secret.
      const bool has_password =
          url.contains('@') && url.find(':', separator - start + 1) < url.find('@');
      redacted += has_password ? strip_userinfo(url) : url;
    }
    text.remove_prefix(end);
  }
  return redacted += text;
}

std::string redact_secrets(const std::string& text) {
  const size_t start = text.rfind('=', text.find("://")) + 1;
  const std::string url = text.substr(start);
  if (!is_url(url) || !get_scheme(url).starts_with("http")) return text;
  const bool has_query = strip_userinfo(url).contains('?');
  return text.substr(0, start) + redact_url(url) + (has_query ? kHiddenQuery : "");
}

std::vector<RemoteFinder::FoundFile> RemoteFinder::find(const std::string& url) {
  const std::string scheme = get_scheme(url);
  if (get_env(kPublicOnlyVariable) && scheme != "hf" && scheme != "https") {
    throw UserError(
        "{}: a swarm's peers fetch only public https:// and hf:// data; publish it there",
        redact_url(url));
  }
  std::vector<FoundFile> found;
  if (scheme == "hf") {
    found = find_on_hub(url);
  } else if (is_bucket_url(url)) {
    found = find_in_bucket(url);
  } else if (scheme != "http" && scheme != "https") {
    throw UserError(
        "{}: {}:// URLs are not supported; download the files, or use an https://, hf://, s3:// or "
        "gs:// URL",
        redact_url(url), scheme);
  } else if (redact_url(url).contains('*')) {
    throw UserError(
        "{}: a web server cannot be searched; use a range such as {{000..127}}, or an .index file",
        redact_url(url));
  } else {
    found.push_back({make_http_file(url, revalidate_)});
  }
  for (auto& [file, is_directory_member, relative_path] : found) {
    file.fetch = [fetch = std::move(file.fetch), name = file.name](const std::stop_token& stop) {
      try {
        return fetch(stop);
      } catch (const HttpError& error) {
        throw UserError("cannot download {}: {}", name, error.what());
      }
    };
  }
  return found;
}

std::vector<RemoteFinder::FoundFile> RemoteFinder::find_on_hub(const std::string& url) try {
  const HubUrl hub_url(url);
  auto& tree = trees_[std::format("{}/{}@{}", hub_url.type, hub_url.id, hub_url.revision)];
  if (!tree) tree = std::make_shared<HubTree>(hub_url.type, hub_url.id, hub_url.revision);

  const std::span path(hub_url.path);
  const size_t literal_count = std::ranges::find_if(path, is_glob) - path.begin();
  if (literal_count == path.size() && literal_count > 0) {
    const HubTree::Listing& parent_listing =
        tree->list(join_path(path.first(literal_count - 1)), false);
    const auto entry = parent_listing.find(join_path(path));
    if (entry == parent_listing.end()) return {};
    if (entry->second) return {{*entry->second}};
  }
  std::vector<FoundFile> found;
  for (const auto& [name, file] : tree->list(join_path(path.first(literal_count)), true)) {
    const GlobMatch kind = file ? match_glob(path, split_path(name)) : GlobMatch::kNone;
    if (kind != GlobMatch::kNone)
      found.push_back(
          {*file, kind == GlobMatch::kInDirectory,
           join_path(std::span<const std::string>(split_path(name)).subspan(literal_count))});
  }
  return found;
} catch (const HttpError& error) {
  throw UserError("cannot list {}: {}", url, error.what());
}

std::vector<RemoteFinder::FoundFile> RemoteFinder::find_in_bucket(const std::string& url) {
  const BucketUrl bucket_url(url);
  auto& tree = buckets_[bucket_url.with_path("")];
  if (!tree) tree = std::make_shared<BucketTree>(bucket_url);

  const PathComponents path = split_path(bucket_url.path);
  const size_t literal_count = std::ranges::find_if(path, is_glob) - path.begin();
  if (literal_count == path.size() && literal_count > 0) {
    if (auto file = tree->find(bucket_url.path)) return {{std::move(*file)}};
  }
  std::vector<FoundFile> found;
  for (auto& [key, file] : tree->list(join_path(std::span(path).first(literal_count)))) {
    const GlobMatch kind = match_glob(path, split_path(key));
    if (kind != GlobMatch::kNone)
      found.push_back(
          {std::move(file), kind == GlobMatch::kInDirectory,
           join_path(std::span<const std::string>(split_path(key)).subspan(literal_count))});
  }
  return found;
}

}  // namespace tandem::io
