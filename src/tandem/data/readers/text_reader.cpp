#include "tandem/data/readers/text_reader.h"

#include <simdjson.h>

#include <algorithm>
#include <utility>

#include "tandem/core/error.h"

namespace tandem::data {
namespace {

constexpr size_t kProbeSize = 8192;

bool has_utf16_or_utf32_bom(std::string_view prefix) {
  using namespace std::string_view_literals;
  return prefix.starts_with("\xFF\xFE") || prefix.starts_with("\xFE\xFF") ||
         prefix.starts_with("\0\0\xFE\xFF"sv);
}

bool has_nul(std::string_view prefix) { return prefix.substr(0, kProbeSize).contains('\0'); }

bool is_continuation_byte(char byte) { return (byte & 0xC0) == 0x80; }

// Returns the offset of the last code point of `text`, which must not be empty.
size_t find_last_code_point(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && text.size() - start < 4 && is_continuation_byte(text[start])) --start;
  return start;
}

void append_with_unix_line_ends(std::string_view block, std::string& text) {
  for (size_t end = 0; (end = block.find('\r')) != std::string_view::npos;) {
    text.append(block.substr(0, end)) += '\n';
    block.remove_prefix(end + 1);
    if (block.starts_with('\n')) block.remove_prefix(1);
  }
  text += block;
}

}  // namespace

bool is_binary_file(const io::Path& path) {
  std::string prefix;
  io::DecompressingReader(path).append_to(prefix, kProbeSize);
  return has_nul(prefix) && !has_utf16_or_utf32_bom(prefix);
}

TextReader::TextReader(const io::Path& path) : path_(path), input_(path) {}

void TextReader::validate_encoding() {
  if (has_utf16_or_utf32_bom(block_)) {
    throw UserError("{} is UTF-16 or UTF-32 text; save it as UTF-8", path_.string());
  }
  if (has_nul(block_)) {
    throw UserError(
        "{} contains NUL bytes, so it is binary or UTF-16; use UTF-8 text or JSONL, which may be "
        "compressed with gzip or zstd",
        path_.string());
  }
  if (block_.starts_with("\uFEFF")) block_.erase(0, 3);
}

bool TextReader::append_to(std::string& text) {
  const bool at_end = input_.append_to(block_, kBlockSize) < kBlockSize;
  if (!std::exchange(has_started_, true)) validate_encoding();
  if (block_.empty()) return false;

  size_t size = at_end ? block_.size() : find_last_code_point(block_);
  if (!at_end && block_[size - 1] == '\r' && block_[size] == '\n') --size;
  const size_t start = text.size();
  append_with_unix_line_ends(std::string_view(block_).substr(0, size), text);
  block_.erase(0, size);

  const std::string_view added = std::string_view(text).substr(start);
  if (!simdjson::validate_utf8(added)) throw_invalid_utf8(added);
  line_number_ += std::ranges::count(added, '\n');
  return true;
}

void TextReader::throw_invalid_utf8(std::string_view text) const {
  size_t invalid_offset = 0;
  for (size_t size = 1; size <= 4 && invalid_offset + size <= text.size(); ++size) {
    if (simdjson::validate_utf8(text.substr(invalid_offset, size)))
      invalid_offset += std::exchange(size, 0);
  }
  throw UserError(
      "{}:{}: the byte 0x{:02X} is not UTF-8; convert the file, for example with "
      "`iconv -f windows-1252 -t utf-8`",
      path_.string(), line_number_ + std::ranges::count(text.substr(0, invalid_offset), '\n'),
      static_cast<unsigned char>(text[invalid_offset]));
}

}  // namespace tandem::data
