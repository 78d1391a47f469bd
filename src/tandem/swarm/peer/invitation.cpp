#include "tandem/swarm/peer/invitation.h"

#include <sys/stat.h>

#include <algorithm>
#include <ranges>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/options.h"
#include "tandem/core/strings.h"
#include "tandem/swarm/transport/session.h"

namespace tandem::swarm {
namespace {

using nlohmann::json;

constexpr int kInvitationFormatVersion = 1;
constexpr size_t kMaxBundledFiles = 100'000;
constexpr int64_t kMaxInvitationBytes = 256 << 20;

bool is_bundled_path(const std::string& path) {
  Strings parts;
  for (const auto part : std::views::split(path, '/')) parts.emplace_back(part.begin(), part.end());
  const bool has_valid_prefix =
      (parts.size() == 2 && parts[0] == "model") || (parts.size() == 3 && parts[0] == "data");
  return has_valid_prefix && std::ranges::equal(parts, parts, {}, sanitize_bundled_name);
}

std::string parse_base64_field(const json& text) try {
  return from_base64(text.get_ref<const std::string&>());
} catch (const UserError&) {
  throw std::invalid_argument("it contains invalid base64");
}

std::string parse_address_field(const json& text) {
  if (is_address(text.get<std::string>())) return text;
  throw std::invalid_argument(text.dump(-1, ' ', true) + " is not a valid HOST:PORT");
}

Invitation parse_invitation_json(const json& root) {
  Invitation invitation{.credentials = {.authority = root.at("authority")}};
  if (root.contains("service")) {
    Invitation::Service& service = invitation.service.emplace();
    service.address = parse_address_field(root["service"].at("address"));
    parse_base64_field(root["service"].at("key"))
        .copy(reinterpret_cast<char*>(service.key.data()), 32);
    return invitation;
  }
  root.at("certificate").get_to(invitation.credentials.certificate);
  root.at("key").get_to(invitation.credentials.key);
  root.at("recipe").get_to(invitation.recipe);
  root.at("data_fingerprint").get_to(invitation.data_fingerprint);
  root.at("rows").get_to(invitation.sample_count);
  if (invitation.sample_count < 1 || invitation.sample_count > int64_t{1} << 45 ||
      root.at("files").size() > kMaxBundledFiles) {
    throw std::invalid_argument("its size is out of range");
  }
  for (const json& peer : root.at("peers"))
    invitation.address_book.addresses.push_back(parse_address_field(peer));
  for (const auto& [name, signature] : root.at("revoked").items()) {
    invitation.address_book.revocations.push_back({name, parse_base64_field(signature)});
  }
  for (const auto& [path, bytes] : root.at("files").items()) {
    if (!is_bundled_path(path)) {
      throw std::invalid_argument(json(path).dump(-1, ' ', true) +
                                  " is not a valid name for a bundled file");
    }
    invitation.files[path] = parse_base64_field(bytes);
  }
  return invitation;
}

}  // namespace

// The result is not a hidden file, a glob pattern or an index file, which could list any path.
std::string sanitize_bundled_name(std::string name) {
  constexpr size_t kMaxLength = 200;
  if (name.size() > kMaxLength) name.erase(0, name.size() - kMaxLength);
  std::string lower;
  for (char& c : name) {
    const auto byte = static_cast<unsigned char>(c);
    if ((byte > 127 || std::isalnum(byte) == 0) && c != '.' && c != '-') c = '_';
    lower += static_cast<char>(std::tolower(c));
  }
  for (size_t offset = 0; (offset = lower.find(".index", offset)) != std::string::npos; ++offset)
    name[offset] = '_';
  if (name.empty()) return "_";
  if (name[0] == '.') name[0] = '_';
  return name;
}

std::string Invitation::compute_swarm_id() const {
  return std::format("{:016x}", truncate_digest(compute_sha256(credentials.authority)));
}

std::string Invitation::serialize() const {
  nlohmann::ordered_json root = {{"tandem_invitation", kInvitationFormatVersion}};
  root["authority"] = credentials.authority;
  if (service) {
    root["service"] = {{"address", service->address},
                       {"key", to_base64(std::string(service->key.begin(), service->key.end()))}};
    return root.dump(2) + '\n';
  }
  root.update({{"certificate", credentials.certificate},
               {"key", credentials.key},
               {"peers", address_book.addresses},
               {"revoked", json::object()},
               {"recipe", recipe},
               {"rows", sample_count},
               {"data_fingerprint", data_fingerprint}});
  for (const auto& [name, signature] : address_book.revocations)
    root["revoked"][name] = to_base64(signature);
  // Inserting each into an ordered_json would take quadratic time.
  json encoded_files = json::object();
  for (const auto& [path, bytes] : files) encoded_files[path] = to_base64(bytes);
  root["files"] = encoded_files;
  return root.dump(2) + '\n';
}

void Invitation::validate_size() const {
  constexpr int64_t kReservedBytes = 1 << 20;  // for addresses and revocations that come later
  if (files.size() <= kMaxBundledFiles && std::ssize(recipe) <= kMaxYamlBytes / 2 &&
      std::ssize(serialize()) <= kMaxInvitationBytes - kReservedBytes) {
    return;
  }
  throw UserError(
      "an invitation cannot contain these {} files (the limits are {} files and {}); merge the "
      "data into fewer files, or publish it and pass its https:// or hf:// URL",
      format_integer(std::ssize(files)), format_integer(kMaxBundledFiles),
      format_bytes(kMaxInvitationBytes));
}

Invitation Invitation::parse(std::string_view text, const std::string& source) {
  const json root = io::parse_json(text, source);
  if (!root.contains("tandem_invitation")) {
    throw UserError(
        "{} is not an invitation; the administrator creates one with `tandem swarm invite`",
        source);
  }
  if (root["tandem_invitation"] != kInvitationFormatVersion) {
    throw UserError("{} is from a newer Tandem than {}; upgrade", source, TANDEM_VERSION);
  }
  try {
    return parse_invitation_json(root);
  } catch (const std::exception& error) {
    throw UserError("{} is corrupt: {}; ask for a new invitation", source, error.what());
  }
}

Invitation Invitation::read(const io::Path& file) {
  return parse(io::read_file(file, kMaxInvitationBytes), file);
}

void write_private_file(const io::Path& file, std::string_view text) {
  const std::shared_ptr<void> restore(
      nullptr, [previous_mask = ::umask(077)](void*) { ::umask(previous_mask); });
  io::write_file(file, text);
}

}  // namespace tandem::swarm
