#include "tandem/tokenizer/charsmap.h"

#include <utf8proc.h>

#include <cstring>

#include "tandem/core/error.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

// Longer graphemes are looked up a character at a time.
constexpr size_t kMaxGraphemeLookupSize = 5;

uint32_t get_unit_label(uint32_t unit) { return unit & 0x800000FF; }
uint32_t get_unit_offset(uint32_t unit) { return unit >> 10 << ((unit & 0x200) != 0 ? 8 : 0); }
bool has_leaf(uint32_t unit) { return (unit & 0x100) != 0; }
uint32_t get_leaf_value(uint32_t leaf) { return leaf & 0x7FFFFFFF; }

size_t get_first_grapheme_size(std::string_view text) {
  Character last = decode_first_character(text);
  size_t size = last.size;
  for (utf8proc_int32_t state = 0; size < text.size(); size += last.size) {
    const Character next = decode_first_character(text.substr(size));
    if (utf8proc_grapheme_break_stateful(last.code, next.code, &state)) break;
    last = next;
  }
  return size;
}

}  // namespace

// `bytes` contains the size of the trie in bytes, the trie, and the replacements.
Charsmap::Charsmap(std::string_view bytes) {
  uint32_t size = 0;
  if (bytes.size() >= sizeof size) std::memcpy(&size, bytes.data(), sizeof size);
  if (size == 0 || size % sizeof(uint32_t) != 0 || size > bytes.size() - sizeof size) {
    throw UserError("the Precompiled normalizer's rules are corrupt; copy the tokenizer again");
  }
  units_.resize(size / sizeof(uint32_t));
  std::memcpy(units_.data(), bytes.data() + sizeof size, size);
  replacements_ = bytes.substr(sizeof size + size);
  for (char c = ' '; c <= '~'; ++c)
    is_unchanged_byte_[static_cast<unsigned char>(c)] = !find({&c, 1});
}

std::optional<std::string_view> Charsmap::find(std::string_view text) const {
  size_t node = get_unit_offset(units_[0]);
  for (const unsigned char byte : text) {
    node ^= byte;
    if (byte == 0 || node >= units_.size() || get_unit_label(units_[node]) != byte) break;
    const uint32_t unit = units_[node];
    node ^= get_unit_offset(unit);
    if (!has_leaf(unit)) continue;
    if (node >= units_.size() || get_leaf_value(units_[node]) >= replacements_.size()) break;
    return &replacements_[get_leaf_value(units_[node])];
  }
  return std::nullopt;
}

void Charsmap::append_grapheme(std::string_view grapheme, std::string& result) const {
  if (const auto replacement =
          grapheme.size() <= kMaxGraphemeLookupSize ? find(grapheme) : std::nullopt) {
    result += *replacement;
    return;
  }
  while (!grapheme.empty()) {
    const std::string_view character = grapheme.substr(0, decode_first_character(grapheme).size);
    result += find(character).value_or(character);
    grapheme.remove_prefix(character.size());
  }
}

std::string Charsmap::operator()(std::string_view text) const {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    size_t unchanged_size = 0;
    while (unchanged_size < text.size() &&
           is_unchanged_byte_[static_cast<unsigned char>(text[unchanged_size])])
      ++unchanged_size;
    // The last of them may be the start of a longer grapheme.
    if (unchanged_size > 0) --unchanged_size;
    result += text.substr(0, unchanged_size);
    text.remove_prefix(unchanged_size);
    const size_t size = get_first_grapheme_size(text);
    append_grapheme(text.substr(0, size), result);
    text.remove_prefix(size);
  }
  return result;
}

}  // namespace tandem::tokenizer
