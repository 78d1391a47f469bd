#pragma once

#include <string>
#include <string_view>

namespace tandem::tokenizer {

constexpr char32_t kReplacementCharacter = 0xFFFD;

struct Character {
  char32_t code;
  int size;
  // The text ends in the middle of the character.
  bool is_truncated = false;
};

// The first character of non-empty `text`. For invalid UTF-8, returns U+FFFD for the longest run of
// bytes that could have begun a character, as Unicode recommends and Hugging Face does.
Character decode_first_character(std::string_view text);

// The start of the character that ends at `position`, which must be above 0.
size_t find_previous_character(std::string_view text, size_t position);

// `bytes`, with U+FFFD for each invalid UTF-8 sequence.
std::string sanitize_utf8(std::string_view bytes);

// `sanitize_utf8` for bytes that arrive in parts, which may end inside a character.
class Utf8Stream {
 public:
  // The characters that these bytes complete.
  std::string add(std::string_view bytes);
  // U+FFFD if the last character was left unfinished, else nothing.
  std::string finish();

 private:
  std::string pending_;
};

}  // namespace tandem::tokenizer
