// SentencePiece's model files, and all calls of its library.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/tokenizer/models/tokenizer_model.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

// A parsed model file. Its views point into `bytes`.
struct SentencePieceModel {
  enum class Type { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };
  struct Piece {
    std::string_view text;
    float score;
    Type type;
  };

  explicit SentencePieceModel(std::string_view bytes);

  std::vector<Piece> pieces;
  bool is_unigram, add_dummy_prefix;
  std::string_view charsmap;
  // The BOS, EOS and padding token strings, which need not be in `pieces`.
  std::string_view bos, eos, pad;
};

// A tokenizer that delegates encoding to the SentencePiece library.
TokenizerSpec make_sentencepiece_spec(std::string bytes);
std::unique_ptr<TokenizerModel> make_sentencepiece_encoder(std::string_view bytes);

// The compiled form of the library's default rules: NFKC, with control characters dropped.
std::string get_default_charsmap();

struct WordCount {
  std::string word;
  int64_t count;
};

// Returns a serialized Unigram model of up to `size` pieces, of which the first is the unknown
// token. `words` must be in token-string form. With `is_character_level`, a piece stays within one
// script, and the rarest characters are omitted if there are many.
std::string train_unigram(const std::vector<WordCount>& words, int32_t size,
                          bool is_character_level);

}  // namespace tandem::tokenizer
