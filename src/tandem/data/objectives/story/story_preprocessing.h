// Cleans up stored stories and splits them into paragraphs, as in Outline2Story (Fang et al.,
// 2021).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/core/options.h"

namespace tandem::data {

// The average sentence length, in characters.
constexpr int64_t kMeanSentenceLength = 114;
// The paragraph separator of a WikiPlots story.
constexpr std::string_view kPlotParagraphSeparator = "<newline><newline>";

// Removes the prompt's tag, such as `[ WP ]`.
std::string clean_writing_prompt(std::string_view line);
// Detokenizes the story, and appends dialogue and short paragraphs to the previous paragraph.
Strings split_writing_prompts_story(std::string_view line);
// Splits `story` at `separator`, and returns the parts that are not blank.
Strings split_paragraphs(std::string_view story, std::string_view separator);
// Joins `sentences` into one line, with kPlotParagraphSeparator between paragraphs of about four
// sentences.
std::string group_sentences(const Strings& sentences);

// Drops a space before any of ' . , : ? ! ;
std::string remove_space_before_punctuation(std::string_view text);
int64_t count_characters(std::string_view text);
std::vector<std::string_view> split(std::string_view text, std::string_view separator);
std::string_view trim(std::string_view text, std::string_view characters = " \t\n\v\f\r");

}  // namespace tandem::data
