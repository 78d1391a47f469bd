#include "tandem/io/storage/bucket_url.h"

#include <algorithm>
#include <cctype>
#include <ranges>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/storage/bucket.h"

namespace tandem::io {
namespace {

constexpr auto kNpos = std::string::npos;

bool is_alphanumeric(std::string_view text, std::string_view extra_characters) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || extra_characters.find(c) != kNpos;
  });
}

size_t find_query_start(std::string_view text) {
  for (size_t position = text.find('?'); position != kNpos;
       position = text.find('?', position + 1)) {
    const size_t end = text.find_first_of("=/?", position + 1);
    if (end != kNpos && text[end] == '=') return position;
  }
  return text.size();
}

void parse_query(BucketUrl& url) {
  const std::string name = url.format_name(url.path);
  std::string endpoint_scheme;
  for (const auto range : std::views::split(std::string_view(url.query).substr(1), '&')) {
    const std::string pair(range.begin(), range.end()), key = pair.substr(0, pair.find('='));
    const std::string value = pair.substr(std::min(key.size() + 1, pair.size()));
    if (key == "region" && url.scheme == "s3" && is_alphanumeric(value, "-_")) {
      url.region = value;
    } else if (key == "endpoint_override" && is_alphanumeric(value, "-_.:/[]")) {
      url.endpoint = value;
    } else if (key == "scheme" && (value == "http" || value == "https")) {
      endpoint_scheme = value;
    } else {
      throw UserError(
          "{}: the query may contain only {}endpoint_override=HOST:PORT and scheme=http or https; "
          "set credentials in the environment",
          name, url.scheme == "s3" ? "region=NAME, " : "");
    }
  }
  if (!url.endpoint.empty() && url.endpoint.find("://") == kNpos) {
    url.endpoint.insert(0, (endpoint_scheme.empty() ? "https" : endpoint_scheme) + "://");
  } else if (!endpoint_scheme.empty()) {
    throw UserError("{}: scheme={} requires endpoint_override=HOST:PORT; remove it", name,
                    endpoint_scheme);
  }
}

}  // namespace

bool is_bucket_url(std::string_view url) {
  const std::string start = to_lower(url.substr(0, 5));
  return start == "s3://" || start == "gs://";
}

BucketUrl::BucketUrl(const std::string& url) : scheme(to_lower(url.substr(0, 2))) {
  if (!is_bucket_url(url)) throw UserError("a bucket URL starts with s3:// or gs://");
  std::string_view rest = std::string_view(url).substr(5);
  query = rest.substr(find_query_start(rest));
  rest.remove_suffix(query.size());
  constexpr std::string_view kAnonymous = "anonymous@";
  anonymous = rest.starts_with(kAnonymous);
  if (anonymous) rest.remove_prefix(kAnonymous.size());

  bucket = rest.substr(0, rest.find('/'));
  // A secret key may contain slashes, so the `@` can come after the first slash.
  if (bucket.find_first_of(":@") != kNpos && url.find('@') != kNpos) {
    throw UserError(
        "a URL of the form {}://LOGIN@... would put a secret into recipes and logs; remove "
        "the login, and set credentials in the environment",
        scheme);
  }
  if (!is_alphanumeric(bucket, "-_.")) {
    throw UserError("{}://{}: '{}' is not a valid bucket name; write {}://BUCKET/PATH", scheme,
                    rest, bucket, scheme);
  }
  path = rest.substr(std::min(bucket.size() + 1, rest.size()));
  path.erase(path.find_last_not_of('/') + 1);
  for (const auto range : std::views::split(path, '/')) {
    const std::string_view part(range.begin(), range.end());
    if (part.empty() || part == "." || part == "..") {
      throw UserError("{}: a path in a bucket cannot have '//', '.' or '..'; write it in full",
                      format_name(path));
    }
  }
  if (!query.empty()) parse_query(*this);
}

std::string BucketUrl::format_name(const std::string& key) const {
  return std::format("{}://{}{}{}", scheme, bucket, key.empty() ? "" : "/", key);
}

std::string BucketUrl::with_path(const std::string& key) const {
  return std::format("{}://{}{}/{}{}", scheme, anonymous ? "anonymous@" : "", bucket, key, query);
}

}  // namespace tandem::io
