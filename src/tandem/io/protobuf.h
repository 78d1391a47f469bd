// The protocol buffers wire format, for the few fields of third-party messages that Tandem reads or
// writes.
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "tandem/core/error.h"

namespace tandem::io {

class ProtobufReader {
 public:
  explicit ProtobufReader(std::string_view data) : remaining_(data) {}

  bool empty() const { return remaining_.empty(); }

  uint64_t read_varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(read_bytes(1)[0]);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    throw ParseError();
  }

  // The bytes of the next field with `field_number`.
  std::optional<std::string_view> read_next_field(uint64_t field_number) {
    while (!empty()) {
      const uint64_t tag = read_varint();
      const std::string_view value = read_value(tag & 7);
      if (tag >> 3 == field_number) return value;
    }
    return std::nullopt;
  }

  // Like `read_next_field` but without advancing, for a field that occurs at most once.
  std::string_view get_bytes(uint64_t field_number) const {
    return ProtobufReader(*this).read_next_field(field_number).value_or("");
  }
  uint64_t get_integer(uint64_t field_number, uint64_t default_value) const {
    const auto value = ProtobufReader(*this).read_next_field(field_number);
    return value ? ProtobufReader(*value).read_varint() : default_value;
  }

 private:
  std::string_view read_bytes(uint64_t size) {
    if (size > remaining_.size()) throw ParseError();
    return std::exchange(remaining_, remaining_.substr(size)).substr(0, size);
  }

  std::string_view read_value(uint64_t wire_type) {
    if (wire_type == 1) return read_bytes(8);
    if (wire_type == 2) return read_bytes(read_varint());
    if (wire_type == 5) return read_bytes(4);
    if (wire_type != 0) throw ParseError();
    const std::string_view start = remaining_;
    read_varint();
    return start.substr(0, start.size() - remaining_.size());
  }

  std::string_view remaining_;
};

class ProtobufWriter {
 public:
  ProtobufWriter& write_integer(uint64_t field_number, uint64_t value) {
    return write_varint(field_number << 3).write_varint(value);
  }
  // A float or a double.
  template <std::floating_point T>
  ProtobufWriter& write_floating_point(uint64_t field_number, T value) {
    write_varint(field_number << 3 | (sizeof value == 8 ? 1 : 5))
        .buffer.append(reinterpret_cast<char*>(&value), sizeof value);
    return *this;
  }
  ProtobufWriter& write_bytes(uint64_t field_number, std::string_view value) {
    write_varint(field_number << 3 | 2).write_varint(value.size()).buffer += value;
    return *this;
  }
  ProtobufWriter& write_message(uint64_t field_number, const ProtobufWriter& nested) {
    return write_bytes(field_number, nested.buffer);
  }

  std::string buffer;

 private:
  ProtobufWriter& write_varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) buffer += static_cast<char>(value | 0x80);
    buffer += static_cast<char>(value);
    return *this;
  }
};

}  // namespace tandem::io
