#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tandem/core/options.h"
#include "tandem/generation/sampling.h"
#include "tandem/models/model.h"
#include "tandem/tokenizer/chat_template.h"

namespace tandem::generation {

struct GenerationOptions {
  SamplingOptions sampling;
  int64_t max_tokens = 100;
  uint64_t seed = 0;
  int64_t batch_size = 16;
  Strings stop_strings;  // these end a completion, and are excluded from its `text`
};

// Steers one completion, for a model whose training data had markup.
class GenerationHook {
 public:
  virtual ~GenerationHook() = default;
  // Returns the tokens that follow `sampled_id` without being sampled.
  virtual std::vector<int32_t> get_forced_tokens(int32_t sampled_id) = 0;
  // Called for each new token in order. Returns the text to show in its place, or nullopt for its
  // own.
  virtual std::optional<std::string> replace_text(int32_t id) = 0;
};

struct Prompt {
  std::vector<int32_t> ids;    // for an encoder-decoder, the encoder's
  std::string display_prefix;  // printed before a completion's text
  int32_t stop_token_id = -1;  // an additional stop token
  std::function<std::unique_ptr<GenerationHook>()> make_hook;  // optional
};

struct Completion {
  std::vector<int32_t> ids;  // the new tokens, including any stop token
  std::string text;          // excludes the stop token
  bool reached_context_limit = false;
};

// Continues each prompt until a stop token, `max_tokens` or the model's context length. A prompt's
// random numbers depend only on the seed and its index. `on_text` receives that index and each new
// string of complete UTF-8 characters.
std::vector<Completion> generate(
    const models::Model& model, const tokenizer::Tokenizer& tokenizer,
    const std::vector<Prompt>& prompts, const GenerationOptions& options,
    const std::function<void(size_t, const std::string&)>& on_text = {});

// The tokenizer's EOS token, and every `eos_token_id` in config.json and generation_config.json.
std::set<int32_t> get_stop_token_ids(const models::Model& model,
                                     const tokenizer::Tokenizer& tokenizer);

// Applies the chat template, and adds the generation prompt for the assistant's turn.
Prompt make_chat_prompt(const tokenizer::Conversation& messages,
                        const tokenizer::Tokenizer& tokenizer, tokenizer::SpecialText special);

// Throws UserError if `prompt` exceeds the model's context length, as `generate` would.
void validate_prompt_length(const Prompt& prompt, const models::Model& model);

// Throws UserError if `prompt` is not UTF-8. A decoder-only model's ids start with the BOS token,
// if there is one, and an encoder's end with the EOS token. If there are no ids, the EOS token is
// used.
Prompt encode_prompt(const std::string& prompt, const models::Model& model,
                     const tokenizer::Tokenizer& tokenizer, tokenizer::SpecialText special);

}  // namespace tandem::generation
