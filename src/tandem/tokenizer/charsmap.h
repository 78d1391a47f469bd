// SentencePiece's compiled normalization rules, which tokenizer.json calls `Precompiled`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::tokenizer {

// Applies the rules as Hugging Face does, by grapheme. SentencePiece itself uses the longest match,
// which produces different text for some runs of combining marks.
class Charsmap {
 public:
  explicit Charsmap(std::string_view bytes);

  std::string operator()(std::string_view text) const;

 private:
  // The replacement for the shortest prefix of `text` that has one.
  std::optional<std::string_view> find(std::string_view text) const;
  void append_grapheme(std::string_view grapheme, std::string& result) const;

  // A double-array trie in the layout of Darts-clone, whose values are offsets in `replacements_`.
  std::vector<uint32_t> units_;
  // Each ends in a NUL.
  std::string replacements_;
  // True for each single-byte character that no rule changes.
  std::array<bool, 256> is_unchanged_byte_{};
};

}  // namespace tandem::tokenizer
