#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace tandem::io {

// XXH3-128 of all the bytes added: for fingerprints and corruption detection, not for security.
class Hash {
 public:
  Hash();
  Hash& add(std::string_view bytes);
  // 32 hexadecimal digits.
  std::string to_hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// The masked CRC-32C that follows a length or a record in TFRecord files.
uint32_t compute_tfrecord_checksum(std::string_view bytes);

}  // namespace tandem::io
