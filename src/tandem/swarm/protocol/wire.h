// Binary serialization. A struct lists its members in `fields()`; numbers are little-endian, and a
// string, a blob or a vector is prefixed with its 32-bit length.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <variant>

#include "tandem/core/error.h"
#include "tandem/swarm/protocol/bytes.h"

namespace tandem::swarm::wire {

static_assert(std::endian::native == std::endian::little);

template <typename T, template <typename...> typename Template>
constexpr bool kIsSpecializationOf = false;
template <template <typename...> typename Template, typename... Arguments>
constexpr bool kIsSpecializationOf<Template<Arguments...>, Template> = true;

template <typename T>
concept FixedSize = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, Digest>;

template <typename T>
void write(const T& value, std::string& out) {
  if constexpr (FixedSize<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof(value));
  } else if constexpr (std::is_same_v<T, Blob>) {
    write(value.bytes(), out);
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    write(static_cast<uint32_t>(value.size()), out);
    out += value;
  } else if constexpr (kIsSpecializationOf<T, std::vector>) {
    write(static_cast<uint32_t>(value.size()), out);
    for (const auto& item : value) write(item, out);
  } else if constexpr (kIsSpecializationOf<T, std::optional>) {
    write(value.has_value(), out);
    if (value) write(*value, out);
  } else if constexpr (kIsSpecializationOf<T, std::variant>) {
    write(static_cast<uint8_t>(value.index()), out);
    std::visit([&](const auto& alternative) { write(alternative, out); }, value);
  } else {
    std::apply([&](const auto&... field) { (write(field, out), ...); },
               const_cast<T&>(value).fields());
  }
}

// Throws ParseError for truncated input, non-finite numbers, and a struct whose `is_valid()` is
// false. Memory grows only as bytes are consumed, regardless of the declared lengths.
class Reader {
 public:
  explicit Reader(Blob input) : input_(std::move(input)) {}

  template <typename T>
  void read(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = get<uint8_t>() != 0;
    } else if constexpr (FixedSize<T>) {
      std::memcpy(&value, input_.bytes().data() + skip(sizeof(value)), sizeof(value));
      if constexpr (std::is_floating_point_v<T>) require(std::isfinite(value), "not finite");
    } else if constexpr (std::is_same_v<T, Blob>) {
      const auto size = get<uint32_t>();
      value = input_.slice(skip(size), size);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = get<Blob>().bytes();
    } else if constexpr (kIsSpecializationOf<T, std::vector>) {
      for (auto remaining = get<uint32_t>(); remaining > 0; --remaining) read(value.emplace_back());
    } else if constexpr (kIsSpecializationOf<T, std::optional>) {
      if (get<bool>()) read(value.emplace());
    } else if constexpr (kIsSpecializationOf<T, std::variant>) {
      read_variant(value, get<uint8_t>());
    } else {
      std::apply([&](auto&... field) { (read(field), ...); }, value.fields());
      if constexpr (requires { value.is_valid(); }) require(value.is_valid(), "out of range");
    }
  }

  void require_end() const { require(offset_ == input_.bytes().size(), "too long"); }

 private:
  static void require(bool condition, const char* message) {
    if (!condition) throw ParseError(message);
  }

  size_t skip(size_t size) {
    require(size <= input_.bytes().size() - offset_, "truncated");
    return (offset_ += size) - size;
  }

  template <typename T>
  T get() {
    T value{};
    read(value);
    return value;
  }

  template <size_t kIndex = 0, typename Variant>
  void read_variant(Variant& value, size_t index) {
    if constexpr (kIndex == std::variant_size_v<Variant>) {
      throw ParseError("of an unknown type");
    } else {
      index == kIndex ? read(value.template emplace<kIndex>())
                      : read_variant<kIndex + 1>(value, index);
    }
  }

  Blob input_;
  size_t offset_ = 0;
};

template <typename T>
std::string encode(const T& value) {
  std::string out;
  write(value, out);
  return out;
}

// Blobs in the result share the input.
template <typename T>
T decode(Blob input) {
  Reader reader(std::move(input));
  T value;
  reader.read(value);
  reader.require_end();
  return value;
}

}  // namespace tandem::swarm::wire
