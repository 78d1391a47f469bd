#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/data/options.h"

namespace tandem::data {

// The tokenizer operations that the token store and the objectives use. The callbacks must be
// thread-safe.
struct TokenizerCallbacks {
  // Appends the ids of UTF-8 text.
  std::function<void(std::string_view text, std::vector<int32_t>& ids)> encode;
  // Returns the size of a long prefix of `text` that can be encoded separately from the remainder,
  // and from any text that follows, without changing an id; 0 if there is none.
  std::function<size_t(std::string_view text)> find_last_boundary;
  // Returns the id of the token whose string is exactly `token`.
  std::function<std::optional<int32_t>(std::string_view token)> token_to_id;
  // Returns the bytes that `id` decodes to, including the leading space of a word's first token.
  std::function<std::string(int32_t id)> id_to_bytes;
  std::function<bool(int32_t id)> is_special;
  // For the chat objective: returns a conversation's ids and loss mask.
  std::function<tokenizer::ChatIds(const tokenizer::Conversation&)> encode_chat;
  std::optional<int32_t> bos_token_id;  // starts each document or prompt of a decoder-only model
  int32_t eos_token_id = 0;
  int32_t vocab_size = 0;
  // Differs between tokenizers that produce different ids. The cache key combines it with the data
  // options.
  std::string fingerprint;
  // Whether a BOS or EOS token in the text replaces the one that would be added.
  bool deduplicate_delimiters = false;

  // Appends the BOS token, if there is one, and the ids of `text`.
  void encode_with_bos(std::string_view text, std::vector<int32_t>& ids) const;
  // Appends the EOS token to the text whose ids start at index `text_start`.
  void append_eos(size_t text_start, std::vector<int32_t>& ids) const;
};

// Returns the ids of `get_required_tokens(options)`. Throws UserError if `tokenizer` lacks one.
std::vector<int32_t> get_required_token_ids(const DataOptions& options,
                                            const TokenizerCallbacks& tokenizer);

}  // namespace tandem::data
