#include "tandem/objectives/text_objectives.h"

#include "tandem/io/hash.h"

namespace tandem::objectives {
namespace {

class CausalObjective final : public Objective {
 public:
  using Objective::Objective;
  bool has_raw_prompts() const override { return data::reads_records(options_.objective); }

 private:
  void extend_tokenizer_callbacks(const tokenizer::Tokenizer& tokenizer,
                                  data::TokenizerCallbacks& callbacks) const override {
    callbacks.bos_token_id = tokenizer.bos_token_id();
    if (callbacks.bos_token_id) callbacks.fingerprint += " started";
  }
};

class ChatObjective final : public Objective {
 public:
  using Objective::Objective;

  std::optional<int32_t> find_stop_token_id(const tokenizer::Tokenizer& tokenizer) const override {
    return tokenizer::ChatTemplate(tokenizer).end_of_turn_id();
  }

  generation::Prompt make_sample_prompt(const std::string& text, const models::Model& /*model*/,
                                        const tokenizer::Tokenizer& tokenizer) const override {
    return generation::make_chat_prompt({{"user", text}}, tokenizer,
                                        get_special_text_mode(options_));
  }

 private:
  void extend_tokenizer_callbacks(const tokenizer::Tokenizer& tokenizer,
                                  data::TokenizerCallbacks& callbacks) const override {
    callbacks.encode_chat = [chat = tokenizer::ChatTemplate(tokenizer),
                             special_text_mode = get_special_text_mode(options_)](
                                const tokenizer::Conversation& messages) {
      return chat.encode(messages, special_text_mode, /*add_generation_prompt=*/false);
    };
    callbacks.fingerprint += io::Hash().add(tokenizer.get_chat_template()).to_hex();
  }
};

class Seq2SeqObjective final : public Objective {
 public:
  using Objective::Objective;

  std::string format_segment(const SegmentFormatter& formatter,
                             const Segment& segment) const override {
    return std::format("{} → ⟦{}⟧", formatter.format_tokens(segment.source),
                       formatter.format_tokens(segment.targets));
  }

  void update_config(models::Config& config,
                     const tokenizer::Tokenizer& /*tokenizer*/) const override {
    config.set("decoder_start_token_id", options_.decoder_start_token_id);
  }
};

}  // namespace

std::unique_ptr<const Objective> make_causal_objective(const data::DataOptions& options) {
  return std::make_unique<CausalObjective>(options);
}

std::unique_ptr<const Objective> make_chat_objective(const data::DataOptions& options) {
  return std::make_unique<ChatObjective>(options);
}

std::unique_ptr<const Objective> make_seq2seq_objective(const data::DataOptions& options) {
  return std::make_unique<Seq2SeqObjective>(options);
}

}  // namespace tandem::objectives
