#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/io/repository.h"

namespace tandem::tokenizer {

// How to encode text that matches a special token, such as `<|endoftext|>`.
enum class SpecialText { kPlain, kToken };

// Const methods are thread-safe.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  // Appends the ids of UTF-8 `text`, without a BOS or EOS token.
  virtual void encode(std::string_view text, SpecialText special,
                      std::vector<int32_t>& ids) const = 0;

  // Like `encode`, for text that follows a special token, where some tokenizers add no prefix
  // space.
  virtual void encode_continuation(std::string_view text, SpecialText special,
                                   std::vector<int32_t>& ids) const = 0;

  // The length of a long prefix of `text` that can be encoded separately from the rest, and from
  // any text appended later, without changing an id; 0 if none is found.
  virtual size_t find_last_boundary(std::string_view text) const = 0;

  // The decoded bytes of `ids`, which may end inside a character (see text/utf8.h). An id without a
  // token, as in a padded vocabulary, decodes to nothing. Decoding in parts returns the same bytes
  // as a single call, so a word's first id keeps its leading space.
  virtual std::string decode(std::span<const int32_t> ids) const = 0;
  // Whether encoding prepends a space, which should be dropped when decoded text is displayed.
  virtual bool adds_prefix_space() const = 0;

  // The id of exactly this token string, from the vocabulary or the added tokens.
  virtual std::optional<int32_t> find_token_id(std::string_view token) const = 0;
  // Whether the id is that of a control, unknown, padding or added special token.
  virtual bool is_special(int32_t id) const = 0;

  // One more than the largest id.
  virtual int32_t size() const = 0;
  virtual int32_t eos_token_id() const = 0;
  // The token that is prepended to each text, as in Llama.
  virtual std::optional<int32_t> bos_token_id() const = 0;

  // Jinja; empty if there is none.
  virtual std::string get_chat_template() const = 0;
  virtual void set_chat_template(const std::string& text) = 0;

  // Assigns the next free id to each of `tokens` that the vocabulary lacks.
  virtual void add_special_tokens(const std::vector<std::string>& tokens) = 0;

  // Makes the ids match those that AutoTokenizer returns with a config of this `model_type`. Throws
  // UserError if that would split words differently than the merges were trained for.
  virtual void adapt_to_model_type(const std::string& model_type) = 0;

  // Equal for tokenizers that return the same ids, regardless of file location and format.
  virtual std::string compute_fingerprint() const = 0;

  // Writes the files that transformers' AutoTokenizer and `load_tokenizer` open.
  virtual void save(const io::Path& directory) const = 0;
};

// `name` is `bytes`, a directory, a tokenizer file or a hub id.
std::unique_ptr<Tokenizer> load_tokenizer(const std::string& name);
// Loads a model's tokenizer, from the same commit as its other files.
std::unique_ptr<Tokenizer> load_tokenizer(const io::Repository& repository);
bool has_tokenizer(const io::Repository& repository);

}  // namespace tandem::tokenizer
