#include "tandem/tokenizer/utf8.h"

#include <utility>

namespace tandem::tokenizer {

Character decode_first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {kReplacementCharacter, 1};

  const int size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  char32_t code = lead & (0x7F >> size);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (int i = 1; i < size; ++i, low = 0x80, high = 0xBF) {
    if (std::cmp_equal(i, text.size())) return {kReplacementCharacter, i, /*is_truncated=*/true};
    const auto byte = static_cast<unsigned char>(text[i]);
    if (std::cmp_less(byte, low) || std::cmp_greater(byte, high)) return {kReplacementCharacter, i};
    code = code << 6 | (byte & 0x3F);
  }
  return {code, size};
}

size_t find_previous_character(std::string_view text, size_t position) {
  do {
    --position;
  } while (position > 0 && (text[position] & 0xC0) == 0x80);
  return position;
}

std::string Utf8Stream::add(std::string_view bytes) {
  pending_ += bytes;
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const Character character = decode_first_character(rest);
    if (character.is_truncated) break;
    text += character.code == kReplacementCharacter ? "\uFFFD" : rest.substr(0, character.size);
    rest.remove_prefix(character.size);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() { return std::exchange(pending_, "").empty() ? "" : "\uFFFD"; }

std::string sanitize_utf8(std::string_view bytes) {
  Utf8Stream stream;
  const std::string text = stream.add(bytes);
  return text + stream.finish();
}

}  // namespace tandem::tokenizer
