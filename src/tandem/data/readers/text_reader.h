#pragma once

#include <cstdint>
#include <string>

#include "tandem/io/decompressing_reader.h"

namespace tandem::data {

// Whether the start of the file has a NUL byte and no byte order mark, which rules out text in any
// encoding.
bool is_binary_file(const io::Path& path);

// Reads a UTF-8 file in blocks that end at code point boundaries. Removes the byte order mark, and
// converts `\r\n` and `\r` to `\n`. Other encodings throw UserError with the line and the cause.
class TextReader {
 public:
  static constexpr size_t kBlockSize = 1 << 16;

  explicit TextReader(const io::Path& path);

  // Appends the next block. Returns false once there is none.
  bool append_to(std::string& text);

 private:
  void validate_encoding();
  [[noreturn]] void throw_invalid_utf8(std::string_view text) const;

  io::Path path_;
  io::DecompressingReader input_;
  // Bytes that have been read but not returned, because their decoding depends on the bytes that
  // follow.
  std::string block_;
  bool has_started_ = false;
  int64_t line_number_ = 1;
};

}  // namespace tandem::data
