// The only file that a joining peer needs. Paths in it are untrusted.
#pragma once

#include <map>

#include "tandem/io/file.h"
#include "tandem/swarm/transport/address_book.h"

namespace tandem::swarm {

constexpr int64_t kMaxBundledBytes = 128 << 20;

// The name of the administrator's own peer.
constexpr auto kHostName = "host";

struct Invitation {
  Credentials credentials;
  AddressBook address_book;
  std::string recipe;
  std::map<std::string, std::string> files;  // by `model/NAME` or `data/NUMBER/NAME`
  std::string data_fingerprint;
  int64_t sample_count = 0;  // of the entire run

  // Set in an admission token, which contains only the authority's certificate and this service,
  // from which to request an invitation.
  struct Service {
    std::string address;
    Digest key;
  };
  std::optional<Service> service;

  // Returns the swarm's unique id.
  std::string compute_swarm_id() const;
  std::string serialize() const;
  // Throws UserError if peers would reject it as too large.
  void validate_size() const;
  // `source` identifies `text` in error messages.
  static Invitation parse(std::string_view text, const std::string& source);
  static Invitation read(const io::Path& file);
};

// Replaces the characters that are not allowed in the name of a bundled file.
std::string sanitize_bundled_name(std::string name);

// Writes a file that only its owner can read.
void write_private_file(const io::Path& file, std::string_view text);

}  // namespace tandem::swarm
