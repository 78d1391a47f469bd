#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tandem/tokenizer/formats/sentencepiece.h"
#include "tandem/tokenizer/normalizer.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

// Word frequencies. When the words exceed `max_bytes`, the rarer half is dropped.
class WordCounts {
 public:
  explicit WordCounts(size_t max_bytes) : max_bytes_(max_bytes) {}

  void add(const std::string& word);
  // The most frequent words that fit in `bytes`, by descending count.
  std::vector<WordCount> get_most_frequent(size_t bytes) const;

 private:
  std::unordered_map<std::string, int64_t> counts_;
  size_t max_bytes_, bytes_ = 0;
};

enum class TokenizerStyle { kDecoder, kT5, kAlbert };
inline const std::map<std::string, TokenizerStyle> kTokenizerStyleNames = {
    {"decoder", TokenizerStyle::kDecoder},
    {"t5", TokenizerStyle::kT5},
    {"albert", TokenizerStyle::kAlbert}};

// Trains a Unigram tokenizer on the words of a corpus, in bounded memory. The result is
// deterministic.
class TokenizerTrainer {
 public:
  // `size` counts the special tokens too.
  TokenizerTrainer(TokenizerStyle style, int32_t size);

  // Adds the next part of a document. `text` must end at a character boundary.
  void add(std::string_view text, bool ends_document);

  // The result has fewer than `size` tokens if the text is too small for that many.
  TokenizerSpec finish() const;

 private:
  void count_words(std::string_view text);

  TokenizerStyle style_;
  int32_t size_;
  // Contains only the leading special tokens.
  TokenizerSpec initial_spec_;
  Normalizer normalizer_;
  WordCounts counts_;
  // The end of the previous part, whose last word may continue in the next.
  std::string pending_;
};

}  // namespace tandem::tokenizer
