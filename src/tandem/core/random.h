// Counter-based random numbers: a value depends on a key and an index, never on earlier calls.
// Stored runs rely on these exact functions.
#pragma once

#include <cstdint>
#include <string_view>

#ifdef __CUDACC__
#define TANDEM_HOST_DEVICE __host__ __device__
#else
#define TANDEM_HOST_DEVICE
#endif

namespace tandem {

// SplitMix64's finalizer.
constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Chris Wellons's lowbias32, which vectorizes where 64-bit multiplications do not.
constexpr uint32_t kMix32First = 0x7FEB352D, kMix32Second = 0x846CA68B;
TANDEM_HOST_DEVICE constexpr uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * kMix32First;
  x = (x ^ (x >> 15)) * kMix32Second;
  return x ^ (x >> 16);
}

// Value `index` of a 32-bit stream. The result can also seed another stream.
constexpr uint32_t kStreamIncrement = 0x9E3779B9;
TANDEM_HOST_DEVICE constexpr uint32_t compute_stream_bits(uint32_t stream, uint32_t index) {
  return mix32(stream + index * kStreamIncrement);
}

class RandomKey {
 public:
  constexpr explicit RandomKey(uint64_t seed = 0) : state_(mix64(seed + kIncrement)) {}

  // An independent key for each index or name.
  constexpr RandomKey operator/(uint64_t index) const { return RandomKey(bits(index)); }
  constexpr RandomKey operator/(std::string_view name) const {
    RandomKey key = *this;
    for (const char c : name) key = key / static_cast<uint64_t>(static_cast<unsigned char>(c));
    return key;
  }

  constexpr uint64_t bits(uint64_t index) const { return mix64(state_ + (index + 1) * kIncrement); }

  // Uniform in [0, 1).
  constexpr double uniform(uint64_t index) const {
    return static_cast<double>(bits(index) >> 11) * 0x1p-53;
  }

  // Uniform in [0, bound); the bias is under bound / 2^64.
  constexpr uint64_t uniform_int(uint64_t index, uint64_t bound) const {
    return bits(index) % bound;
  }

 private:
  static constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15;
  uint64_t state_;
};

}  // namespace tandem
