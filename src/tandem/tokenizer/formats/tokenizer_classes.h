// The transformers tokenizer classes of GPT-2, T5, ALBERT, Llama 2 and Qwen. They read only the
// vocabulary from a directory's files, and override the other settings.
#pragma once

#include <string>
#include <vector>

#include "tandem/io/file.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

struct TokenizerClass {
  // Without `Fast`; empty if nothing names one.
  std::string name;
  // T5Tokenizer's.
  int extra_ids = 100;
  // AlbertTokenizer's.
  bool do_lower_case = true, keep_accents = false;
  // The default depends on the class.
  std::optional<bool> add_prefix_space;
  // LlamaTokenizer's.
  bool legacy = false;
};

// The class that AutoTokenizer uses with a config of `model_type`, if the files name
// `declared_class`. Both may be empty.
std::string resolve_class_name(const std::string& model_type, const std::string& declared_class);

// Whether `class_name` rebuilds this BPE tokenizer from only its vocabulary and merges.
bool rebuilds_bpe(const std::string& class_name, const TokenizerSpec& spec);

// The class's default special-tokens map, which its files can override.
std::map<std::string, std::string> get_default_special_tokens(const std::string& class_name);

// See Tokenizer::adapt_to_model_type. `name` identifies the tokenizer in messages.
void apply_forced_class(const std::string& model_type, const std::string& name,
                        TokenizerSpec& spec);

// Applies the class's overrides to `spec`, which was read from `path`.
void apply_class(const TokenizerClass& settings, const io::Path& path, TokenizerSpec& spec);

// Fills the missing entries of `spec.special_tokens_map` with the tokens that T5 and ALBERT use, if
// `spec` has them as special tokens.
void add_default_special_tokens(TokenizerSpec& spec);

// Appends `<extra_id_N>` to the vocabulary, from N = count - 1 down to 0.
void append_sentinels(int count, TokenizerSpec& spec);

// Sets the post-processor so that transformers adds `prefix_token` before an input and
// `suffix_token` after each text. An empty token is omitted.
void set_post_processor_template(const std::string& prefix_token, const std::string& suffix_token,
                                 TokenizerSpec& spec);

}  // namespace tandem::tokenizer
