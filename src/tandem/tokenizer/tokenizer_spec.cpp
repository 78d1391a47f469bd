#include "tandem/tokenizer/tokenizer_spec.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

// Printable Latin-1 characters map to themselves; the other bytes map to U+0100 onward, in order.
struct ByteAlphabet {
  std::array<int, 256> byte_to_code{};
  std::array<int, 256 + 68> code_to_byte{};

  constexpr ByteAlphabet() {
    code_to_byte.fill(-1);
    for (int byte = 0, next_unused_code = 256; byte < 256; ++byte) {
      const bool is_printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      byte_to_code[byte] = is_printable ? byte : next_unused_code++;
      code_to_byte[byte_to_code[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kByteAlphabet;

}  // namespace

int32_t TokenizerSpec::size() const {
  return std::max<int32_t>(vocabulary.size(),
                           added_tokens.empty() ? 0 : added_tokens.rbegin()->first + 1);
}

std::optional<int32_t> TokenizerSpec::find(std::string_view token) const {
  const auto found = token_ids.find(std::string(token));
  return found == token_ids.end() ? std::nullopt : std::optional(found->second);
}

bool TokenizerSpec::is_special(int32_t id) const {
  const auto found = added_tokens.find(id);
  return id == unk_token_id || (found != added_tokens.end() && found->second.special);
}

std::string TokenizerSpec::id_to_bytes(int32_t id) const {
  if (const auto found = added_tokens.find(id); found != added_tokens.end()) {
    const std::string& content = found->second.content;
    return pre_tokenizer == PreTokenizerType::kByteLevel ? content
                                                         : replace_all(content, kSpaceMark, " ");
  }
  if (id < 0 || id >= std::ssize(vocabulary)) return "";
  const std::string& token = vocabulary[id];
  if (byte_fallback && token.size() == format_byte_fallback_token(0).size()) {
    unsigned char byte = 0;
    std::from_chars(&token[3], &token[5], byte, 16);
    if (token == format_byte_fallback_token(byte)) return {static_cast<char>(byte)};
  }
  return pre_tokenizer == PreTokenizerType::kByteLevel ? unicode_to_bytes(token)
                                                       : replace_all(token, kSpaceMark, " ");
}

void TokenizerSpec::append_scored_token(std::string_view token, double score) {
  // As in Hugging Face, the last of duplicate tokens is the one that encoding uses.
  token_ids[std::string(token)] = static_cast<int32_t>(vocabulary.size());
  vocabulary.emplace_back(token);
  scores.push_back(score);
}

void TokenizerSpec::add_vocab_token(std::string_view token, int32_t id) {
  if (id >= std::ssize(vocabulary)) vocabulary.resize(id + 1);
  if (!vocabulary[id].empty()) {
    throw UserError("the tokens '{}' and '{}' both have id {}", vocabulary[id], token, id);
  }
  vocabulary[id] = token;
  token_ids.emplace(token, id);
}

int32_t TokenizerSpec::add_token(AddedToken token) {
  if (token.content.empty() || sanitize_utf8(token.content) != token.content) {
    throw UserError("an added token is '{}'; it must be UTF-8 text, and not empty", token.content);
  }
  const int32_t id = token_ids.emplace(token.content, size()).first->second;
  added_tokens[id] = std::move(token);
  return id;
}

void TokenizerSpec::add_special_token(const std::string& content) {
  const auto found = added_tokens.find(find(content).value_or(-1));
  if (found == added_tokens.end()) {
    add_token({.content = content});
  } else {
    found->second.special = true;
  }
}

TokenizerSpec make_bytes_spec() {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte) spec.add_vocab_token(byte_to_unicode(byte), byte);
  spec.add_vocab_token(kEndOfText, 256);
  spec.add_special_token(std::string(kEndOfText));
  spec.special_tokens_map["bos_token"] = spec.special_tokens_map["eos_token"] = kEndOfText;
  return spec;
}

std::string byte_to_unicode(unsigned char byte) {
  const int code = kByteAlphabet.byte_to_code[byte];
  if (code < 0x80) return {static_cast<char>(code)};
  return {static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 0x3F))};
}

std::string unicode_to_bytes(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const Character character = decode_first_character(rest);
    const auto& table = kByteAlphabet.code_to_byte;
    if (character.code >= table.size() || table[character.code] < 0) return std::string(token);
    bytes += static_cast<char>(table[character.code]);
    rest.remove_prefix(character.size);
  }
  return bytes;
}

std::string format_byte_fallback_token(unsigned char byte) {
  return std::format("<0x{:02X}>", byte);
}

}  // namespace tandem::tokenizer
