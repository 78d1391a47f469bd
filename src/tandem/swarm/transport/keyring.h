#pragma once

#include <map>
#include <shared_mutex>

#include "tandem/swarm/protocol/messages.h"
#include "tandem/swarm/transport/certificates.h"
#include "tandem/swarm/transport/channel.h"

namespace tandem::swarm {

struct Revocation {
  static Revocation create(const std::string& name, const Credentials& authority);

  std::string name, signature;
  auto fields() { return std::tie(name, signature); }
};

// Authenticates peers end to end, whatever path a frame takes. Each process signs a new session key
// with its certificate's key, and two processes that have exchanged signed keys share a Channel.
// Thread-safe.
class Keyring {
 public:
  // Throws UserError if the key and the certificates of `credentials` do not match.
  explicit Keyring(Credentials credentials);

  PeerId id() const { return id_; }
  const CertificateSubject& subject() const { return subject_; }

  // Returns this process's signed key or, if the peer `to` is revoked, its revocation.
  std::string make_handshake(PeerId to) const;
  // Whether `peer` has sent a valid signed key, and is neither expired nor revoked.
  bool is_admitted(PeerId peer) const { return find_contact(peer) != nullptr; }

  // Empty if the peer is not admitted.
  std::string seal(PeerId to, size_t size_hint,
                   const std::function<void(std::string&)>& write) const;
  struct OpenedFrame {
    PeerId from;
    std::string name;
    Blob plaintext;  // null for a new peer's handshake
  };
  std::optional<OpenedFrame> open(std::string frame);

  // Returns whether `revocation` is authentic and new.
  bool revoke(const Revocation& revocation);
  std::vector<Revocation> get_revocations() const;
  bool is_revoked(const std::string& name) const;

 private:
  struct Contact {
    CertificateSubject subject;
    std::unique_ptr<Channel> channel;
  };

  const Contact* find_contact(PeerId peer) const;
  std::optional<OpenedFrame> accept_signed_key(const Blob& bytes);

  Credentials credentials_;
  CertificateSubject subject_;
  Channel::Secret secret_ = Channel::Secret::generate();
  PeerId id_;
  std::string signed_key_frame_;
  mutable std::shared_mutex mutex_;
  // Contacts are never removed, since their old frames could then be replayed.
  std::map<PeerId, Contact> contacts_;
  std::map<std::string, Revocation> revoked_;
};

}  // namespace tandem::swarm
