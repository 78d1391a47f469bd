#pragma once

#include <array>
#include <optional>
#include <string>

#include "tandem/tokenizer/models/tokenizer_model.h"
#include "tandem/tokenizer/models/trie.h"
#include "tandem/tokenizer/models/word_cache.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

// The length of the first word of non-empty text, with the whitespace before it.
size_t get_first_word_size(std::string_view text, PreTokenizerType pre_tokenizer);
// Converts such a word to the form that the vocabulary's token strings use.
std::string to_token_string(std::string_view word, PreTokenizerType pre_tokenizer,
                            bool add_prefix_space);

// Splits text into words, and each word into its most probable tokens. Special tokens never match.
class UnigramModel final : public TokenizerModel {
 public:
  explicit UnigramModel(const TokenizerSpec& spec);

  void encode(std::string_view text, std::vector<int32_t>& ids) const override;

 private:
  void encode_word(std::string_view word, std::vector<int32_t>& ids) const;
  // `token_string` is text in the form that `to_token_string` returns.
  void segment(std::string_view token_string, std::vector<int32_t>& ids) const;
  void append_unknown(std::string_view token_string, std::vector<int32_t>& ids) const;

  PreTokenizerType pre_tokenizer_;
  bool add_prefix_space_;
  std::vector<double> scores_;
  double unknown_score_;
  std::optional<int32_t> unk_token_id_;
  std::array<std::optional<int32_t>, 256> byte_ids_;
  Trie trie_;
  WordCache cache_;
};

}  // namespace tandem::tokenizer
