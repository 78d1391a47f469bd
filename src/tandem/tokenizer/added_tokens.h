#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "tandem/tokenizer/models/trie.h"
#include "tandem/tokenizer/normalizer.h"
#include "tandem/tokenizer/tokenizer.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

// Finds a set of added tokens in text: the leftmost first, and the longest of those.
class AddedTokens {
 public:
  struct Match {
    size_t begin, end;
    int32_t id;
  };

  // Uses the tokens of `spec` whose `normalized` flag equals `normalized`, after applying
  // `normalizer` to them.
  AddedTokens(const TokenizerSpec& spec, bool normalized, const Normalizer& normalizer);

  // The match covers the whitespace that its token strips.
  std::optional<Match> find(std::string_view text, SpecialText special) const;

  // Whether a token could span `position`, in `text` or after more text is appended.
  bool may_span(std::string_view text, size_t position) const;

 private:
  struct Entry {
    int32_t id;
    AddedToken token;
  };

  const Entry* find_longest_at(std::string_view text, size_t position) const;

  std::vector<Entry> entries_;
  // Maps token contents to indices of `entries_`.
  Trie trie_{0};
  std::bitset<256> first_bytes_;
  size_t max_size_ = 0;
  bool all_special_ = true;
};

}  // namespace tandem::tokenizer
