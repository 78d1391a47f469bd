#pragma once

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <memory>
#include <stdexcept>
#include <string_view>

namespace tandem::swarm {

template <typename T>
auto wrap_unique(T* pointer, void (*release)(T*)) {
  return std::unique_ptr<T, void (*)(T*)>(pointer, release);
}

// For calls that fail only if the library is broken or memory has run out.
inline void check_openssl_result(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL has failed");
}

inline const uint8_t* as_uint8_pointer(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}
inline uint8_t* as_uint8_pointer(std::string& bytes) {
  return reinterpret_cast<uint8_t*>(bytes.data());
}

// 62 bits.
inline uint64_t generate_secure_random() {
  uint64_t value = 0;
  check_openssl_result(RAND_bytes(reinterpret_cast<uint8_t*>(&value), sizeof(value)) == 1);
  return value >> 2;
}

}  // namespace tandem::swarm
