// A parsed tokenizer, independent of its file format and of the code that runs it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "tandem/tokenizer/pretokenizer.h"

namespace tandem::tokenizer {

constexpr std::string_view kEndOfText = "<|endoftext|>";
// The character that represents a space in SentencePiece and Metaspace vocabularies.
constexpr std::string_view kSpaceMark = "\u2581";

struct Merge {
  int32_t left, right, merged;
};

// A token that is extracted from the text before pre-tokenization.
struct AddedToken {
  std::string content;
  bool special = true;
  // Normalized tokens are matched only in the text that remains after the others are extracted.
  bool normalized = false;
  // The token consumes the whitespace on its left or right.
  bool lstrip = false, rstrip = false;
};

// The model that converts the text between added tokens to ids.
enum class Algorithm { kBpe, kUnigram, kSentencePiece };

// How text is split into words. No token spans a word boundary.
enum class PreTokenizerType {
  // By a SplitPattern. Token strings use the byte-to-unicode alphabet.
  kByteLevel,
  // Before each space. Token strings represent it as `kSpaceMark`.
  kMetaspace,
  // Like kMetaspace, but a run of whitespace counts as one space, and trailing whitespace is
  // dropped.
  kWhitespace,
  // No splitting, as in Llama 2. Token strings represent a space as `kSpaceMark`.
  kNone
};

struct TokenizerSpec {
  Algorithm algorithm = Algorithm::kBpe;
  PreTokenizerType pre_tokenizer = PreTokenizerType::kByteLevel;
  SplitPattern pattern = SplitPattern::kGpt2;
  bool add_prefix_space = false;
  bool prefix_only_first = false;  // and not after an added token

  // Indexed by id; "" for an unused id.
  std::vector<std::string> vocabulary;
  std::map<int32_t, AddedToken> added_tokens;
  // The id of each vocabulary token and added token.
  std::unordered_map<std::string, int32_t> token_ids;
  // Maps `eos_token`, `pad_token` and similar keys to token strings.
  std::map<std::string, std::string> special_tokens_map;

  // BPE. Earlier ones apply first.
  std::vector<Merge> merges;
  bool ignore_merges = false;           // a word that is in the vocabulary bypasses the merges
  std::optional<int32_t> bos_token_id;  // prepended to each text

  // The steps of tokenizer.json's normalizer, as JSON.
  std::vector<std::string> normalizers;

  // Unigram: each token's log probability.
  std::vector<double> scores;
  std::optional<int32_t> unk_token_id;
  // Unknown characters are encoded with the tokens `<0x00>` to `<0xFF>`.
  bool byte_fallback = false;

  // SentencePiece: the bytes of the model file.
  std::string sentencepiece;

  // Settings that only transformers reads, as JSON: members of tokenizer_config.json, and the
  // post-processor of tokenizer.json, which adds BOS and EOS tokens.
  std::map<std::string, std::string> passthrough_config;
  std::string post_processor;

  // One more than the largest id.
  int32_t size() const;
  std::optional<int32_t> find(std::string_view token) const;
  bool is_special(int32_t id) const;
  // The decoded bytes of `id`.
  std::string id_to_bytes(int32_t id) const;

  void add_vocab_token(std::string_view token, int32_t id);
  // Appends a Unigram or SentencePiece token with the next vocabulary id.
  void append_scored_token(std::string_view token, double score);
  // Reuses the id of `token.content` if it has one, else assigns the next free id. Returns the id.
  int32_t add_token(AddedToken token);
  // If the token was added before, sets only its `special` flag.
  void add_special_token(const std::string& content);
};

// Ids 0 to 255 are the bytes, and 256 is the EOS token.
TokenizerSpec make_bytes_spec();

// Byte-level vocabularies represent each byte as one printable character.
std::string byte_to_unicode(unsigned char byte);
// The inverse of `byte_to_unicode`. A token with a character outside that alphabet is returned
// unchanged.
std::string unicode_to_bytes(std::string_view token);

// `<0x0A>`
std::string format_byte_fallback_token(unsigned char byte);

}  // namespace tandem::tokenizer
