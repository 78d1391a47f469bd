#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::swarm {

// An immutable, reference-counted byte string.
class Blob {
 public:
  Blob() = default;
  explicit Blob(std::string bytes)
      : owner_(std::make_shared<const std::string>(std::move(bytes))), bytes_(*owner_) {}

  explicit operator bool() const { return owner_ != nullptr; }
  std::string_view bytes() const { return bytes_; }
  int64_t size() const { return std::ssize(bytes_); }

  Blob slice(size_t offset, size_t size) const {
    Blob result = *this;
    result.bytes_ = bytes_.substr(offset, size);
    return result;
  }

 private:
  std::shared_ptr<const std::string> owner_;
  std::string_view bytes_;
};

// A large buffer, split into chunks. Chunks that are not available yet are null.
using ChunkedBuffer = std::vector<Blob>;

using Digest = std::array<uint8_t, 32>;
Digest compute_sha256(std::string_view bytes);
// Returns the first eight bytes of `digest`.
uint64_t truncate_digest(const Digest& digest);

}  // namespace tandem::swarm
