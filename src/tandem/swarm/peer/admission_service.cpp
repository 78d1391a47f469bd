#include "tandem/swarm/peer/admission_service.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <ranges>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/text_reader.h"
#include "tandem/io/hub/hub_api.h"
#include "tandem/runtime/runtime.h"
#include "tandem/swarm/peer/join.h"
#include "tandem/swarm/peer/swarm_admin.h"
#include "tandem/swarm/transport/admission.h"

namespace tandem::swarm {
namespace {

std::set<std::string> read_allowlist(const io::Path& file) {
  std::string text;
  for (data::TextReader reader(file); reader.append_to(text);) {
    if (text.size() > 16 << 20)
      throw UserError("{} is too large for a list of accounts", file.string());
  }
  std::set<std::string> accounts;
  int64_t line_number = 0;
  for (const auto range : std::views::split(text, '\n')) {
    std::string line(range.begin(), std::ranges::find(range, '#'));
    line.erase(line.find_last_not_of(" \t") + 1).erase(0, line.find_first_not_of(" \t"));
    ++line_number;
    if (line.empty()) continue;
    if (!is_valid_peer_name(line)) {
      throw UserError("{}:{}: this is not a valid account name; put one on each line",
                      file.string(), line_number);
    }
    accounts.insert(to_lower(line));
  }
  return accounts;
}

// Returns the user account of `token`, or an empty string if the hub does not recognize it as a
// user's.
std::string fetch_account_name(std::string_view token) {
  if (token.empty() || !std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; }))
    return "";
  std::string body;
  const auto response = io::HttpClient().get(
      {.url = io::get_hub_endpoint() + "/api/whoami-v2",
       .token = std::string(token),
       .max_retries = 2},
      [&](int64_t offset, std::string_view bytes) { body.erase(offset) += bytes; });
  if (!response.ok()) return "";
  const nlohmann::json profile = io::parse_json(body, "the hub's response");
  return profile.value("type", "") == "user" ? to_lower(profile.value("name", "")) : "";
}

// Returns an invitation, or the reason for the rejection. Both files are reread for each request,
// so that changes take effect immediately.
std::string handle_admission_request(const AdmissionServiceOptions& options,
                                     std::string_view token) try {
  const std::string account = fetch_account_name(token);
  if (account.empty()) return "Hugging Face does not recognize this token";
  if (!read_allowlist(options.allowlist_path).contains(account))
    return account + " is not on the list";
  std::string invitation = SwarmAdmin(options.admin_directory)
                               .create_invitation(account + "@hf", options.validity_days)
                               .serialize();
  spdlog::info("admitted {}@hf", account);
  return invitation;
} catch (const std::exception& error) {
  spdlog::warn("admission failed: {}", error.what());
  return "see the administrator's log for the reason";
}

}  // namespace

void serve_admissions(const AdmissionServiceOptions& options) {
  const SwarmAdmin admin(options.admin_directory);
  train::SwarmOptions addresses{.listen_address = options.listen,
                                .advertised_address = options.announce};
  resolve_addresses(addresses);
  const size_t account_count = read_allowlist(options.allowlist_path).size();
  const io::Path admission_token_path = options.admin_directory / "ticket.invite";
  io::write_file(admission_token_path,
                 admin.make_admission_token(addresses.advertised_address).serialize());
  spdlog::info("{} accounts can join with {}, which contains no secret", account_count,
               admission_token_path.string());
  runtime::catch_stop_signals();
  serve_admission_requests(
      options.listen, admin.credentials(), admin.derive_service_secret(),
      [&](std::string_view token) { return handle_admission_request(options, token); },
      [] { return runtime::get_stop_signal() != 0; });
}

}  // namespace tandem::swarm
