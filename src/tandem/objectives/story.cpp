#include "tandem/objectives/story.h"

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/data/objectives/story/keywords.h"

namespace tandem::objectives {
namespace {

// Each time the model opens a list of keywords, supplies those of the next paragraph. The text has
// a blank line in place of the list.
class OutlineHook final : public generation::GenerationHook {
 public:
  OutlineHook(int32_t opening_id, int32_t closing_id, std::vector<std::vector<int32_t>> keyword_ids)
      : opening_id_(opening_id), closing_id_(closing_id), keyword_ids_(std::move(keyword_ids)) {}

  std::vector<int32_t> get_forced_tokens(int32_t sampled_id) override {
    if (sampled_id != opening_id_ || paragraph_index_ == keyword_ids_.size()) return {};
    return keyword_ids_[paragraph_index_++];
  }

  std::optional<std::string> replace_text(int32_t id) override {
    if (is_in_list_) {
      is_in_list_ = id != closing_id_;
      return "";
    }
    is_in_list_ = id == opening_id_;
    return is_in_list_ ? std::optional<std::string>("\n\n") : std::nullopt;
  }

 private:
  int32_t opening_id_, closing_id_;
  std::vector<std::vector<int32_t>> keyword_ids_;
  size_t paragraph_index_ = 0;
  bool is_in_list_ = false;
};

class StoryObjective final : public Objective {
 public:
  using Objective::Objective;
  bool has_raw_prompts() const override { return true; }

  void update_config(models::Config& config, const tokenizer::Tokenizer& tokenizer) const override {
    Objective::update_config(config, tokenizer);
    for (const auto& [name, kind] : data::kStoryKindNames) {
      if (kind == options_.story) config.set(kStoryKey, name);
    }
  }

  generation::Prompt make_sample_prompt(const std::string& text, const models::Model& model,
                                        const tokenizer::Tokenizer& tokenizer) const override {
    return make_prompt(text, {}, model, tokenizer, get_special_text_mode(options_));
  }
};

}  // namespace

std::unique_ptr<const Objective> make_story_objective(const data::DataOptions& options) {
  return std::make_unique<StoryObjective>(options);
}

generation::Prompt make_prompt(const std::string& text, const data::Outline& outline,
                               const models::Model& model, const tokenizer::Tokenizer& tokenizer,
                               tokenizer::SpecialText special_text_mode) {
  generation::Prompt plain = generation::encode_prompt(text, model, tokenizer, special_text_mode);
  const bool is_marked_up = !text.empty() && std::ranges::any_of(plain.ids, [&](int32_t id) {
    return tokenizer.is_special(id);
  }) && special_text_mode == tokenizer::SpecialText::kToken;
  const bool is_story = model.config().has(kStoryKey) && !is_marked_up;
  const data::StoryKind kind = model.config().get_choice(kStoryKey, "b0", data::kStoryKindNames);
  if (!outline.empty() && (!is_story || kind == data::StoryKind::kPlain)) {
    throw UserError(
        "an outline needs a model that was trained with data.objective=story and data.story=m or "
        "b1, and a prompt without special tokens");
  }
  if (!is_story) return plain;

  auto [ids, trigger_token_id, forced_tokens] = data::make_story_prompt(
      text, outline.empty() ? data::Outline{data::extract_keywords(text)} : outline, kind,
      StoryObjective({.parse_special_tokens = false}).make_tokenizer_callbacks(tokenizer));
  const std::string closing_token =
      data::get_required_tokens({.objective = data::Objective::kStory}).back();
  const OutlineHook hook(trigger_token_id, tokenizer.find_token_id(closing_token).value(),
                         std::move(forced_tokens));
  return {.ids = std::move(ids), .display_prefix = text + "\n\n", .make_hook = [hook] {
            return std::make_unique<OutlineHook>(hook);
          }};
}

}  // namespace tandem::objectives
