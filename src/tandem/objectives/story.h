// Stories that follow an outline of keywords, as in Outline2Story.
#pragma once

#include "tandem/data/objectives/story/stories.h"
#include "tandem/objectives/objective.h"

namespace tandem::objectives {

std::unique_ptr<const Objective> make_story_objective(const data::DataOptions& options);

// The config.json key that marks a story model and specifies where its keywords are inserted.
constexpr auto kStoryKey = "story_kind";

// Encodes `text` in the format that the model was trained on. A story model gets `outline`, or if
// that is empty, the keywords of `text`. A prompt with special tokens is encoded unchanged.
generation::Prompt make_prompt(const std::string& text, const data::Outline& outline,
                               const models::Model& model, const tokenizer::Tokenizer& tokenizer,
                               tokenizer::SpecialText special_text_mode);

}  // namespace tandem::objectives
