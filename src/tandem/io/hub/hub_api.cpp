#include "tandem/io/hub/hub_api.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <format>
#include <mutex>
#include <ranges>
#include <sstream>

#include "tandem/core/strings.h"
#include "tandem/io/file.h"
#include "tandem/io/hub/hub_cache.h"
#include "tandem/io/remote.h"

namespace tandem::io {
namespace {

// The maximum time that an unresponsive hub may delay the use of a cached file.
constexpr int64_t kTimeoutSecondsWhenCached = 3;

bool is_word_character(unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }

std::optional<std::string> get_env_with_fallback(const char* name, const char* legacy_name) {
  const auto value = get_env(name);
  return value ? value : get_env(legacy_name);
}

bool is_true(const std::optional<std::string>& setting) {
  const std::string value = to_lower(setting.value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string read_if_readable(const Path& file) {
  return ::access(file.c_str(), R_OK) == 0 ? read_file(file) : "";
}

// The `hf_token` of the section `[oauth-PROFILE]`, in the INI file that huggingface_hub writes.
std::string find_profile_token(const Path& stored_tokens, const std::string& profile) {
  std::istringstream lines(read_if_readable(stored_tokens));
  bool in_section = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('[')) in_section = line.starts_with(std::format("[oauth-{}]", profile));
    if (in_section && line.starts_with("hf_token")) return line.substr(line.find('=') + 1);
  }
  return "";
}

// In the order of huggingface_hub's `get_token`. A profile or an OIDC resource selects an account,
// so there is no fallback to a token from another source.
std::string get_hub_token() {
  if (get_env(kPublicOnlyVariable)) return "";
  if (is_true(get_env("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return "";
  static std::once_flag warned;
  const auto warn_once = [](const std::string& reason) {
    std::call_once(warned, [&] { spdlog::warn("{}; sending no token to the hub", reason); });
  };
  const Path file = expand_home(get_env("HF_TOKEN_PATH").value_or(get_hub_home() / "token"));
  std::string text;
  if (const auto profile = get_env("HF_PROFILE")) {
    text = find_profile_token(file.parent_path() / "stored_tokens", *profile);
    if (text.empty())
      warn_once(std::format("HF_PROFILE is '{}', which has no stored token", *profile));
  } else if (get_env("HF_OIDC_RESOURCE")) {
    warn_once("HF_OIDC_RESOURCE is set, but OIDC is not supported");
  } else {
    text = get_env_with_fallback("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").value_or("");
    if (text.empty()) text = read_if_readable(file);
  }
  std::erase_if(text, [](unsigned char c) { return c <= ' ' || c > '~'; });
  return text;
}

}  // namespace

bool is_hub_id(const std::string& id) {
  const auto is_valid_part = [](auto part) {
    return !part.empty() && part.size() <= 96 && is_word_character(part.front()) &&
           is_word_character(part.back()) && std::ranges::all_of(part, [](char c) {
             return is_word_character(c) || c == '-' || c == '.';
           });
  };
  return !id.empty() && std::ranges::count(id, '/') <= 1 && !id.contains("--") &&
         !id.contains("..") && !id.ends_with(".git") &&
         std::ranges::all_of(std::views::split(id, '/'), is_valid_part);
}

bool is_hub_offline() {
  return is_true(get_env_with_fallback("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

std::string get_hub_endpoint() {
  std::string endpoint = get_env("HF_ENDPOINT").value_or("https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  return endpoint;
}

HttpRequest make_hub_request(const std::string& path, const char* timeout_variable) {
  HttpRequest request{.url = get_hub_endpoint() + path, .token = get_hub_token()};
  const auto timeout = parse_leading_integer(get_env(timeout_variable).value_or(""));
  if (timeout > 0) request.timeout = *timeout;
  return request;
}

void use_short_timeout(HttpRequest& request) {
  request.max_retries = 0;
  request.timeout = std::min(request.timeout, kTimeoutSecondsWhenCached);
}

std::string percent_encode(std::string_view text, std::string_view safe_characters) {
  std::string encoded;
  for (const unsigned char c : text) {
    const bool is_safe =
        is_word_character(c) || c == '.' || c == '-' || safe_characters.contains(c);
    encoded += is_safe ? std::string(1, c) : std::format("%{:02X}", c);
  }
  return encoded;
}

std::string get_gating_advice(std::string_view kind) {
  return std::format(
      "the {} is gated; ask for access on its page on the hub, and set HF_TOKEN to a token of that "
      "account",
      kind);
}

std::string format_hub_error(const HttpResponse& response, std::string_view kind,
                             const std::string& revision) {
  const std::string code = response.get_header("x-error-code");
  if (code == "GatedRepo") return get_gating_advice(kind);
  if (code == "RevisionNotFound") {
    return std::format("the {} has no branch, tag or commit '{}'", kind, revision);
  }
  if (response.get_header("x-error-message").starts_with("Invalid credentials")) {
    return "the hub rejects the token; renew or remove HF_TOKEN or the token file";
  }
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    return std::format(
        "the hub has no such {}, or hides it (HTTP status {}); check the spelling, and set "
        "HF_TOKEN if it is private",
        kind, response.status);
  }
  return std::format("the hub responded with HTTP status {}; try again later", response.status);
}

}  // namespace tandem::io
