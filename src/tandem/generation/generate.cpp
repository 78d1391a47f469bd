#include "tandem/generation/generate.h"

#include <algorithm>
#include <deque>

#include "tandem/core/error.h"
#include "tandem/generation/decode_loop.h"
#include "tandem/generation/logits_processor.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::generation {
namespace {

void validate_utf8_prompt(const std::string& prompt) {
  if (tokenizer::sanitize_utf8(prompt) != prompt)
    throw UserError("a prompt is not UTF-8; convert it");
}

bool truncate_at_stop_string(const Strings& stop_strings, std::string& text) {
  size_t first_match = std::string::npos;
  for (const std::string& stop_string : stop_strings)
    first_match = std::min(first_match, stop_string.empty() ? first_match : text.find(stop_string));
  if (first_match != std::string::npos) text.resize(first_match);
  return first_match != std::string::npos;
}

// What the completions of one `generate` call share.
struct GenerationContext {
  const tokenizer::Tokenizer& tokenizer;
  const GenerationOptions& options;
  const std::function<void(size_t, const std::string&)>& on_text;
  int64_t max_sequence_length;
  std::set<int32_t> stop_ids;
  LogitsProcessor logits_processor;
};

// Samples and decodes the completion of one prompt.
class TextSampler {
 public:
  // `decoder_ids` are the decoder's first inputs.
  TextSampler(const GenerationContext& context, const Prompt& prompt, size_t prompt_index,
              std::vector<int32_t> decoder_ids)
      : context_(context),
        prompt_index_(prompt_index),
        stop_token_id_(prompt.stop_token_id),
        hook_(prompt.make_hook ? prompt.make_hook() : nullptr),
        history_(std::move(decoder_ids)),
        is_at_text_start_(prompt.ids.back() == context.tokenizer.eos_token_id() ||
                          prompt.ids.back() == context.tokenizer.bos_token_id()) {}

  // See DecodeRequest::select_tokens.
  std::vector<int32_t> select_tokens(std::span<float> logits, int64_t length) {
    const GenerationOptions& options = context_.options;
    const int64_t generated_count = std::ssize(completion_.ids);
    // Rows past the tokenizer's size only pad the vocabulary.
    logits = logits.first(context_.tokenizer.size());
    context_.logits_processor.apply(history_, generated_count, logits);
    const int32_t id =
        sample_token(logits, options.sampling,
                     (RandomKey(options.seed) / prompt_index_).uniform(generated_count));
    std::vector<int32_t> added = hook_ ? hook_->get_forced_tokens(id) : std::vector<int32_t>();
    added.insert(added.begin(), id);
    added.resize(std::min({std::ssize(added), options.max_tokens - generated_count,
                           context_.max_sequence_length + 1 - length}));
    for (std::vector<int32_t>* ids : {&history_, &completion_.ids})
      ids->insert(ids->end(), added.begin(), added.end());

    const bool is_stop_token = id == stop_token_id_ || context_.stop_ids.contains(id);
    const bool is_complete = is_stop_token || std::ssize(completion_.ids) == options.max_tokens;
    completion_.reached_context_limit =
        !is_complete && length + std::ssize(added) > context_.max_sequence_length;
    const bool is_last = is_complete || completion_.reached_context_limit;
    std::string text = is_stop_token ? "" : decode_text(added);
    if (is_last) text += utf8_stream_.finish();
    completion_.text += text;
    if (context_.on_text) context_.on_text(prompt_index_, text);
    if (truncate_at_stop_string(options.stop_strings, completion_.text) || is_last) return {};
    return added;
  }

  const Completion& completion() const { return completion_; }

 private:
  std::string decode_text(std::span<const int32_t> ids) {
    std::string text;
    for (const int32_t id : ids) {
      const auto replacement = hook_ ? hook_->replace_text(id) : std::nullopt;
      std::string bytes = replacement ? *replacement : context_.tokenizer.decode({&id, 1});
      if (std::exchange(is_at_text_start_, replacement.has_value()) &&
          context_.tokenizer.adds_prefix_space() && bytes.starts_with(' ')) {
        bytes.erase(0, 1);
      }
      text += utf8_stream_.add(bytes);
    }
    return text;
  }

  const GenerationContext& context_;
  size_t prompt_index_;
  int32_t stop_token_id_;
  std::unique_ptr<GenerationHook> hook_;
  std::vector<int32_t> history_;  // all decoder inputs so far
  bool is_at_text_start_;         // if set, the tokenizer's prefix space is removed
  tokenizer::Utf8Stream utf8_stream_;
  Completion completion_;
};

}  // namespace

std::set<int32_t> get_stop_token_ids(const models::Model& model,
                                     const tokenizer::Tokenizer& tokenizer) {
  std::set<int32_t> stop_ids = {tokenizer.eos_token_id()};
  for (const nlohmann::json* file : {&model.config().values(), &model.generation_config}) {
    if (!file->contains("eos_token_id")) continue;
    for (const nlohmann::json& id : file->at("eos_token_id")) {
      if (id.is_number_integer()) stop_ids.insert(id.get<int32_t>());
    }
  }
  return stop_ids;
}

Prompt make_chat_prompt(const tokenizer::Conversation& messages,
                        const tokenizer::Tokenizer& tokenizer, tokenizer::SpecialText special) {
  for (const tokenizer::Message& message : messages) validate_utf8_prompt(message.content);
  const tokenizer::ChatTemplate chat(tokenizer);
  return {.ids = chat.encode(messages, special, /*add_generation_prompt=*/true).ids,
          .stop_token_id = chat.end_of_turn_id()};
}

void validate_prompt_length(const Prompt& prompt, const models::Model& model) {
  const int64_t max_sequence_length = model.dimensions().context;
  if (std::ssize(prompt.ids) <= max_sequence_length) return;
  throw UserError("a prompt has {} tokens, but the model's context length is {}; shorten it",
                  prompt.ids.size(), max_sequence_length);
}

Prompt encode_prompt(const std::string& prompt, const models::Model& model,
                     const tokenizer::Tokenizer& tokenizer, tokenizer::SpecialText special) {
  validate_utf8_prompt(prompt);
  Prompt encoded{.display_prefix = has_encoder(model) ? "" : prompt};
  tokenizer.encode(prompt, special, encoded.ids);
  if (const auto bos_token_id = tokenizer.bos_token_id();
      bos_token_id && !has_encoder(model) &&
      (encoded.ids.empty() || encoded.ids[0] != bos_token_id)) {
    encoded.ids.insert(encoded.ids.begin(), *bos_token_id);
  }
  if (encoded.ids.empty() ||
      (has_encoder(model) && encoded.ids.back() != tokenizer.eos_token_id())) {
    encoded.ids.push_back(tokenizer.eos_token_id());
  }
  return encoded;
}

std::vector<Completion> generate(const models::Model& model, const tokenizer::Tokenizer& tokenizer,
                                 const std::vector<Prompt>& prompts,
                                 const GenerationOptions& options,
                                 const std::function<void(size_t, const std::string&)>& on_text) {
  if (const auto kind = model.get_non_generative_kind()) {
    throw UserError(
        "this model is {} and does not support text generation; `tandem eval` scores it", *kind);
  }
  const std::set<int32_t> stop_ids = get_stop_token_ids(model, tokenizer);
  const GenerationContext context{
      .tokenizer = tokenizer,
      .options = options,
      .on_text = on_text,
      .max_sequence_length = model.dimensions().context,
      .stop_ids = stop_ids,
      .logits_processor = {model.generation_config, {stop_ids.begin(), stop_ids.end()}}};
  std::deque<TextSampler> samplers;
  std::vector<DecodeRequest> requests;
  for (const Prompt& prompt : prompts) {
    validate_prompt_length(prompt, model);
    TextSampler& sampler = samplers.emplace_back(
        context, prompt, requests.size(),
        has_encoder(model) ? std::vector{model.get_decoder_start_token_id()} : prompt.ids);
    requests.push_back({.prompt_ids = prompt.ids,
                        .max_new_tokens = options.max_tokens,
                        .select_tokens = std::bind_front(&TextSampler::select_tokens, &sampler)});
  }
  run_decode_loop(model, requests, {.batch_size = options.batch_size});
  std::vector<Completion> completions;
  completions.reserve(samplers.size());
  for (const TextSampler& sampler : samplers) completions.push_back(sampler.completion());
  return completions;
}

}  // namespace tandem::generation
