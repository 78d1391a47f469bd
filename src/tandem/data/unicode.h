// Unicode utilities for keyword extraction, segmentation and text metrics.
#pragma once

#include <utf8proc.h>

#include <string_view>

#include "tandem/tokenizer/utf8.h"

namespace tandem::data {

// Removes and returns the first code point of `text`, which must not be empty. Invalid UTF-8
// yields U+FFFD.
inline char32_t pop_code_point(std::string_view& text) {
  const tokenizer::Character character = tokenizer::decode_first_character(text);
  text.remove_prefix(character.size);
  return character.code;
}

inline utf8proc_category_t get_category(char32_t code_point) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code_point));
}

inline bool is_one_of(char32_t code_point, std::u32string_view code_points) {
  return code_points.contains(code_point);
}

// A closing quote or bracket.
inline bool is_closing_punctuation(char32_t code_point) {
  const utf8proc_category_t category = get_category(code_point);
  return category == UTF8PROC_CATEGORY_PE || category == UTF8PROC_CATEGORY_PF ||
         is_one_of(code_point, U"\"'");
}

inline bool is_space(char32_t code_point) {
  const utf8proc_category_t category = get_category(code_point);
  return (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// `strip_end` removes trailing Unicode whitespace; `strip` also removes leading whitespace.
inline std::string_view strip_end(std::string_view text) {
  size_t size = 0;
  for (std::string_view rest = text; !rest.empty();) {
    if (!is_space(pop_code_point(rest))) size = text.size() - rest.size();
  }
  return text.substr(0, size);
}
inline std::string_view strip(std::string_view text) {
  for (std::string_view rest = text; !rest.empty() && is_space(pop_code_point(rest));) text = rest;
  return strip_end(text);
}

// A letter, a mark, a number or an underscore.
inline bool is_word_character(char32_t code_point) {
  const utf8proc_category_t category = get_category(code_point);
  return code_point == '_' ||
         (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NO);
}

}  // namespace tandem::data
