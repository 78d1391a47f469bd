#include "tandem/swarm/protocol/bytes.h"

#include <openssl/sha.h>

#include <numeric>

namespace tandem::swarm {

Digest compute_sha256(std::string_view bytes) {
  Digest digest;
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest.data());
  return digest;
}

uint64_t truncate_digest(const Digest& digest) {
  return std::accumulate(digest.begin(), digest.begin() + 8, uint64_t{0},
                         [](uint64_t value, uint8_t byte) { return value << 8 | byte; });
}

}  // namespace tandem::swarm
