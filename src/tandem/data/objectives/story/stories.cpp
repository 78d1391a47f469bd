#include "tandem/data/objectives/story/stories.h"

#include "tandem/core/strings.h"
#include "tandem/data/objectives/story/keywords.h"

namespace tandem::data {

StoryPrompt make_story_prompt(std::string_view prompt, const Outline& outline, StoryKind kind,
                              const TokenizerCallbacks& tokenizer) {
  const std::vector<int32_t> special_ids =
      get_required_token_ids({.objective = Objective::kStory}, tokenizer);
  const int32_t start_token_id = special_ids[0], trigger_token_id = special_ids[1],
                separator_token_id = special_ids[2], trigger_end_token_id = special_ids[3];
  const auto append_keywords = [&](const Strings& keywords, std::vector<int32_t>& ids) {
    for (const std::string& keyword : keywords) {
      if (&keyword != keywords.data()) ids.push_back(separator_token_id);
      tokenizer.encode(keyword, ids);
    }
    ids.push_back(trigger_end_token_id);
  };

  StoryPrompt result{.ids = {start_token_id}, .trigger_token_id = trigger_token_id};
  tokenizer.encode(prompt, result.ids);
  if (kind != StoryKind::kPlain) {
    Strings prompt_keywords;
    for (const Strings& keywords : outline) {
      if (kind == StoryKind::kOutlineFirst || &keywords == outline.data()) {
        prompt_keywords.insert(prompt_keywords.end(), keywords.begin(), keywords.end());
      } else {
        append_keywords(keywords, result.forced_tokens.emplace_back());
      }
    }
    result.ids.push_back(trigger_token_id);
    append_keywords(prompt_keywords, result.ids);
  }
  result.ids.push_back(tokenizer.eos_token_id);
  return result;
}

EncodedStory encode_story(std::string_view prompt, const Strings& paragraphs, StoryKind kind,
                          const TokenizerCallbacks& tokenizer) {
  Outline outline;
  if (kind != StoryKind::kPlain) {
    for (const std::string& paragraph : paragraphs) outline.push_back(extract_keywords(paragraph));
  }
  auto [ids, trigger_token_id, forced_tokens] = make_story_prompt(prompt, outline, kind, tokenizer);
  std::vector<int32_t> story;
  tokenizer.encode(forced_tokens.empty() ? join(paragraphs, "\n\n") : paragraphs[0], story);
  for (size_t i = 0; i < forced_tokens.size(); ++i) {
    story.push_back(trigger_token_id);
    story.insert(story.end(), forced_tokens[i].begin(), forced_tokens[i].end());
    tokenizer.encode(paragraphs[i + 1], story);
  }
  story.push_back(tokenizer.eos_token_id);
  return {std::move(ids), std::move(story)};
}

}  // namespace tandem::data
