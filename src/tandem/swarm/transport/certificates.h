// Peer identities: Ed25519 keys, and X.509 certificates from the swarm's own certificate authority.
// All are PEM text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tandem::swarm {

constexpr int64_t kSecondsPerDay = 86400;

struct Credentials {
  std::string authority, certificate, key;
};

// Creates a self-signed certificate authority.
Credentials create_authority();
Credentials issue_certificate(const Credentials& authority, const std::string& name,
                              double validity_seconds);

struct CertificateSubject {
  std::string name;
  int64_t expiry_time;  // Unix time

  bool is_expired() const;
};
// Returns nullopt unless `authority` has signed `certificate`. The certificate may have expired.
std::optional<CertificateSubject> read_verified_subject(const std::string& certificate,
                                                        const std::string& authority);

// `purpose` provides domain separation: a signature is not valid for any other purpose.
std::string sign_bytes(const std::string& key, std::string_view purpose, std::string_view bytes);
bool verify_signature(const std::string& certificate, std::string_view purpose,
                      std::string_view bytes, std::string_view signature);

}  // namespace tandem::swarm
