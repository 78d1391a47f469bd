#include "tandem/io/hash.h"

#include <xxhash.h>

#include <crc32c/crc32c.h>

#include <bit>
#include <format>

namespace tandem::io {

Hash::Hash() : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  XXH3_128bits_reset(state_.get());
}

Hash& Hash::add(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

std::string Hash::to_hex() const {
  const XXH128_hash_t digest = XXH3_128bits_digest(state_.get());
  return std::format("{:016x}{:016x}", digest.high64, digest.low64);
}

uint32_t compute_tfrecord_checksum(std::string_view bytes) {
  return std::rotr(crc32c::Crc32c(bytes), 15) + 0xA282EAD8;
}

}  // namespace tandem::io
