#include "tandem/swarm/transport/channel.h"

#include <cstring>

#include "tandem/swarm/protocol/wire.h"
#include "tandem/swarm/transport/openssl.h"

namespace tandem::swarm {
namespace {

constexpr size_t kCounterBytes = sizeof(uint64_t), kGcmTagBytes = 16;

auto make_x25519_key(const Channel::Secret& secret) {
  return wrap_unique(
      EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, secret.bytes.data(), 32),
      EVP_PKEY_free);
}

// Encrypts or decrypts `frame` in place. A frame is its header, a counter, the payload and a tag.
bool apply_aes_gcm(bool encrypt, const Digest& key, std::string& frame, size_t header_size) {
  uint8_t nonce[12] = {};
  std::memcpy(nonce, &frame[header_size], kCounterBytes);
  uint8_t* const payload = as_uint8_pointer(frame) + header_size + kCounterBytes;
  uint8_t* const tag = as_uint8_pointer(frame) + frame.size() - kGcmTagBytes;
  const auto context = wrap_unique(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* const c = context.get();
  int size = 0;
  return EVP_CipherInit(c, EVP_aes_256_gcm(), key.data(), nonce, encrypt ? 1 : 0) == 1 &&
         EVP_CipherUpdate(c, nullptr, &size, as_uint8_pointer(frame), header_size) == 1 &&
         EVP_CipherUpdate(c, payload, &size, payload, tag - payload) == 1 &&
         (encrypt || EVP_CIPHER_CTX_ctrl(c, EVP_CTRL_GCM_SET_TAG, kGcmTagBytes, tag) == 1) &&
         EVP_CipherFinal_ex(c, tag, &size) == 1 &&
         (!encrypt || EVP_CIPHER_CTX_ctrl(c, EVP_CTRL_GCM_GET_TAG, kGcmTagBytes, tag) == 1);
}

}  // namespace

Channel::Secret Channel::Secret::generate() {
  Secret secret;
  check_openssl_result(RAND_priv_bytes(secret.bytes.data(), secret.bytes.size()) == 1);
  return secret;
}

Digest Channel::Secret::compute_public_key() const {
  Digest key;
  size_t size = key.size();
  check_openssl_result(
      EVP_PKEY_get_raw_public_key(make_x25519_key(*this).get(), key.data(), &size) == 1);
  return key;
}

std::unique_ptr<Channel> Channel::create(const Secret& local_secret, const Digest& remote_key) {
  const auto local_pkey = make_x25519_key(local_secret);
  const auto remote_pkey = wrap_unique(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, remote_key.data(), 32), EVP_PKEY_free);
  const auto context = wrap_unique(EVP_PKEY_CTX_new(local_pkey.get(), nullptr), EVP_PKEY_CTX_free);
  Digest shared;
  size_t size = shared.size();
  if (EVP_PKEY_derive_init(context.get()) != 1 ||
      EVP_PKEY_derive_set_peer(context.get(), remote_pkey.get()) != 1 ||
      EVP_PKEY_derive(context.get(), shared.data(), &size) != 1) {
    return nullptr;
  }
  const auto derive_key = [&](const Digest& from, const Digest& to) {
    return compute_sha256(wire::encode(std::vector{shared, from, to}));
  };
  auto channel = std::make_unique<Channel>();
  channel->send_key_ = derive_key(local_secret.compute_public_key(), remote_key);
  channel->receive_key_ = derive_key(remote_key, local_secret.compute_public_key());
  // The counter starts at a random value, so that two channels between the same keys never share a
  // nonce.
  channel->send_counter_ = generate_secure_random();
  return channel;
}

std::string Channel::seal(std::string header, const std::function<void(std::string&)>& write) {
  const size_t header_size = header.size();
  std::string frame = std::move(header);
  wire::write(++send_counter_, frame);
  write(frame);
  frame.append(kGcmTagBytes, '\0');
  check_openssl_result(apply_aes_gcm(/*encrypt=*/true, send_key_, frame, header_size));
  return frame;
}

Blob Channel::open(std::string frame, size_t header_size) {
  const size_t overhead = header_size + kCounterBytes + kGcmTagBytes, size = frame.size();
  if (size < overhead || !apply_aes_gcm(/*encrypt=*/false, receive_key_, frame, header_size))
    return {};
  uint64_t counter = 0;
  std::memcpy(&counter, &frame[header_size], kCounterBytes);
  if (!accept_counter(counter)) return {};
  return Blob(std::move(frame)).slice(header_size + kCounterBytes, size - overhead);
}

bool Channel::accept_counter(uint64_t counter) {
  const std::scoped_lock lock(mutex_);
  if (counter > max_received_counter_) {
    seen_ <<= counter - max_received_counter_;
    max_received_counter_ = counter;
  }
  if (max_received_counter_ - counter >= kReplayWindowSize ||
      seen_[max_received_counter_ - counter])
    return false;
  seen_.set(max_received_counter_ - counter);
  return true;
}

}  // namespace tandem::swarm
