#include "tandem/swarm/transport/keyring.h"

#include <spdlog/spdlog.h>

#include <ranges>

#include "tandem/core/error.h"
#include "tandem/swarm/protocol/wire.h"

namespace tandem::swarm {
namespace {

// A frame's first byte.
constexpr char kSignedKeyFrame = 'c', kSealedFrame = 's', kRevocationFrame = 'r';
constexpr size_t kFrameHeaderBytes = 1 + sizeof(PeerId);
constexpr size_t kMaxContacts = 1 << 17, kMaxCleartextFrameBytes = 4096;
// Increment it whenever the format or the meaning of a message changes.
constexpr uint32_t kProtocolVersion = 1;

struct SignedKey {
  uint32_t protocol_version = kProtocolVersion;
  std::string certificate;
  Digest key{};
  std::string signature;

  auto fields() { return std::tie(protocol_version, certificate, key, signature); }
  std::string get_signed_bytes() const {
    return wire::encode(protocol_version) + wire::encode(key);
  }
  PeerId compute_peer_id() const { return truncate_digest(compute_sha256(wire::encode(key))) | 1; }
};

}  // namespace

Revocation Revocation::create(const std::string& name, const Credentials& authority) {
  return {name, sign_bytes(authority.key, "revocation", name)};
}

Keyring::Keyring(Credentials credentials) : credentials_(std::move(credentials)) {
  SignedKey signed_key{.certificate = credentials_.certificate,
                       .key = secret_.compute_public_key()};
  signed_key.signature = sign_bytes(credentials_.key, "card", signed_key.get_signed_bytes());
  const auto subject = read_verified_subject(signed_key.certificate, credentials_.authority);
  if (!subject || !verify_signature(signed_key.certificate, "card", signed_key.get_signed_bytes(),
                                    signed_key.signature)) {
    throw UserError("the invitation's key and certificates do not match; ask for a new one");
  }
  subject_ = *subject;
  id_ = signed_key.compute_peer_id();
  signed_key_frame_ = kSignedKeyFrame + wire::encode(signed_key);
}

const Keyring::Contact* Keyring::find_contact(PeerId peer) const {
  const std::shared_lock lock(mutex_);
  const auto found = contacts_.find(peer);
  if (found == contacts_.end()) return nullptr;
  const CertificateSubject& subject = found->second.subject;
  return subject.is_expired() || revoked_.contains(subject.name) ? nullptr : &found->second;
}

std::string Keyring::make_handshake(PeerId to) const {
  const std::shared_lock lock(mutex_);
  const auto known = contacts_.find(to);
  const auto revoked =
      known == contacts_.end() ? revoked_.end() : revoked_.find(known->second.subject.name);
  return revoked == revoked_.end() ? signed_key_frame_
                                   : kRevocationFrame + wire::encode(revoked->second);
}

std::string Keyring::seal(PeerId to, size_t size_hint,
                          const std::function<void(std::string&)>& write) const {
  const Contact* const found = find_contact(to);
  if (found == nullptr) return "";
  std::string header = kSealedFrame + wire::encode(id_);
  header.reserve(size_hint + 256);
  return found->channel->seal(std::move(header), write);
}

std::optional<Keyring::OpenedFrame> Keyring::open(std::string frame) try {
  if (frame.size() < kFrameHeaderBytes) return std::nullopt;
  if (frame[0] == kSealedFrame) {
    const auto from = wire::decode<PeerId>(Blob(frame.substr(1, sizeof(PeerId))));
    const Contact* const found = find_contact(from);
    const Blob plaintext =
        found != nullptr ? found->channel->open(std::move(frame), kFrameHeaderBytes) : Blob();
    return plaintext ? std::optional(OpenedFrame{from, found->subject.name, plaintext})
                     : std::nullopt;
  }
  if (frame.size() > kMaxCleartextFrameBytes) return std::nullopt;
  const Blob body(frame.substr(1));
  if (frame[0] == kRevocationFrame) revoke(wire::decode<Revocation>(body));
  return frame[0] == kSignedKeyFrame ? accept_signed_key(body) : std::nullopt;
} catch (const ParseError&) {
  return std::nullopt;
}

std::optional<Keyring::OpenedFrame> Keyring::accept_signed_key(const Blob& bytes) {
  const auto signed_key = wire::decode<SignedKey>(bytes);
  const PeerId from = signed_key.compute_peer_id();
  if (const std::shared_lock lock(mutex_); from == id_ || contacts_.contains(from)) return {};
  auto subject = read_verified_subject(signed_key.certificate, credentials_.authority);
  if (!subject || !verify_signature(signed_key.certificate, "card", signed_key.get_signed_bytes(),
                                    signed_key.signature))
    return {};
  auto channel = Channel::create(secret_, signed_key.key);
  if (!channel) return {};
  if (signed_key.protocol_version != kProtocolVersion) {
    spdlog::warn("{} uses protocol version {}, and this Tandem uses {}; the older one must upgrade",
                 subject->name, signed_key.protocol_version, kProtocolVersion);
    subject->expiry_time = 0;
  }
  const std::scoped_lock lock(mutex_);
  if (contacts_.size() == kMaxContacts) return {};
  contacts_.try_emplace(from, Contact{*subject, std::move(channel)});
  return OpenedFrame{from, subject->name};
}

bool Keyring::revoke(const Revocation& revocation) {
  if (is_revoked(revocation.name) || !verify_signature(credentials_.authority, "revocation",
                                                       revocation.name, revocation.signature)) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  return revoked_.try_emplace(revocation.name, revocation).second;
}

std::vector<Revocation> Keyring::get_revocations() const {
  const std::shared_lock lock(mutex_);
  const auto all = std::views::values(revoked_);
  return {all.begin(), all.end()};
}

bool Keyring::is_revoked(const std::string& name) const {
  const std::shared_lock lock(mutex_);
  return revoked_.contains(name);
}

}  // namespace tandem::swarm
