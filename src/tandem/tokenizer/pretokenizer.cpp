#include "tandem/tokenizer/pretokenizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "tandem/tokenizer/character_class.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

using enum CharacterClass;

const std::array<CharacterClass, 128> kAsciiClasses = [] {
  std::array<CharacterClass, 128> table{};
  for (char32_t code = 0; code < table.size(); ++code) table[code] = classify(code);
  return table;
}();

struct Classified {
  CharacterClass kind;
  int size;
};

inline Classified classify_at(std::string_view text, size_t position) {
  const auto byte = static_cast<unsigned char>(text[position]);
  if (byte < 0x80) [[likely]] {
    return {kAsciiClasses[byte], 1};
  }
  const Character character = decode_first_character(text.substr(position));
  return {classify(character.code), character.size};
}

// Counts the ASCII letters with which eight bytes start, with no branch to mispredict.
int count_leading_ascii_letters(const char* bytes) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint64_t kLowBits = 0x0101010101010101, kHighBits = 0x80 * kLowBits;
  uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  const uint64_t lower = (word | 0x20 * kLowBits) & ~kHighBits;
  const uint64_t from_a = lower + (0x80 - 'a') * kLowBits, past_z = lower + (0x7F - 'z') * kLowBits;
  return std::countr_zero((~from_a | past_z | word) & kHighBits) / 8;
}

size_t find_run_end(std::string_view text, size_t position, CharacterClass kind) {
  if (kind == kLetter && position + 8 <= text.size()) {
    position += count_leading_ascii_letters(&text[position]);
  }
  while (position < text.size()) {
    const Classified next = classify_at(text, position);
    if (next.kind != kind) break;
    position += next.size;
  }
  return position;
}

bool is_line_break(char c) { return c == '\r' || c == '\n'; }

// Case-insensitive, so the long s (U+017F) matches s.
size_t get_contraction_size(std::string_view text) {
  const auto equals_ignoring_case = [](char input, char lower) {
    return input == lower || input == lower - 32;
  };
  for (const std::string_view end : {"s", "t", "re", "ve", "m", "ll", "d"}) {
    if (std::ranges::equal(text.substr(1, end.size()), end, equals_ignoring_case))
      return 1 + end.size();
  }
  return text.substr(1, 2) == "\u017F" ? 3 : 0;
}

size_t get_llama_word_size(std::string_view text, int max_digits) {
  if (const size_t size = text[0] == '\'' ? get_contraction_size(text) : 0) return size;
  const Classified first = classify_at(text, 0);
  size_t end = first.size;
  const auto next_is = [&](CharacterClass kind) {
    return end < text.size() && classify_at(text, end).kind == kind;
  };
  if (first.kind == kNumber) {
    while (--max_digits > 0 && next_is(kNumber)) end += classify_at(text, end).size;
    return end;
  }
  if (first.kind == kLetter || (!is_line_break(text[0]) && next_is(kLetter)))
    return find_run_end(text, end, kLetter);
  if (first.kind == kOther || (text[0] == ' ' && next_is(kOther))) {
    return std::min(text.size(), text.find_first_not_of("\r\n", find_run_end(text, end, kOther)));
  }
  end = find_run_end(text, end, kSpace);
  if (const size_t line = text.substr(0, end).find_last_of("\r\n"); line != std::string_view::npos)
    return line + 1;
  return end == text.size() ? end
                            : std::max<size_t>(find_previous_character(text, end), first.size);
}

size_t get_word_size_individual_digits(std::string_view text) {
  const Classified first = classify_at(text, 0);
  if (first.kind == kNumber) return first.size;
  const size_t end = first.kind == kSpace ? find_run_end(text, 0, kSpace) : text.size();
  return end < text.size() && classify_at(text, end).kind == kNumber ? end
                                                                     : get_first_word_size(text);
}

}  // namespace

std::string get_pattern_regex(SplitPattern pattern) {
  return std::string(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})") +
         (pattern == SplitPattern::kLlama3 ? "{1,3}" : "") +
         R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

size_t get_first_word_size(std::string_view text, SplitPattern pattern) {
  if (pattern == SplitPattern::kGpt2) return get_first_word_size(text);
  if (pattern == SplitPattern::kIndividualDigits) return get_word_size_individual_digits(text);
  return get_llama_word_size(text, pattern == SplitPattern::kLlama3 ? 3 : 1);
}

size_t get_first_word_size(std::string_view text) {
  if (text[0] == '\'') {
    for (const std::string_view contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
      if (text.starts_with(contraction)) return contraction.size();
    }
  }
  const size_t start = text[0] == ' ' && text.size() > 1 ? 1 : 0;
  const Classified first = classify_at(text, start);
  const size_t end = find_run_end(text, start + first.size, first.kind);
  if (first.kind != kSpace || end == text.size()) return end;
  // A run of whitespace leaves its last character to the word that follows.
  const size_t last = find_previous_character(text, end);
  return last > 0 ? last : end;
}

bool is_word_boundary(std::string_view text, size_t position, SplitPattern pattern) {
  const CharacterClass before = classify_at(text, find_previous_character(text, position)).kind;
  if (before == kOther && (pattern == SplitPattern::kLlama3 || pattern == SplitPattern::kQwen2))
    return false;
  return before != kSpace && text[position - 1] != '\'' &&
         before != classify_at(text, position).kind;
}

size_t skip_spaces_left(std::string_view text, size_t position) {
  while (position > 0) {
    const size_t previous = find_previous_character(text, position);
    if (classify_at(text, previous).kind != kSpace) break;
    position = previous;
  }
  return position;
}

size_t skip_spaces_right(std::string_view text, size_t position) {
  return find_run_end(text, position, kSpace);
}

size_t find_space(std::string_view text, size_t position) {
  while (position < text.size()) {
    const Classified next = classify_at(text, position);
    if (next.kind == kSpace) break;
    position += next.size;
  }
  return position;
}

}  // namespace tandem::tokenizer
