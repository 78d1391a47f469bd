#include "tandem/data/objectives/story/story_preprocessing.h"

#include <algorithm>
#include <ranges>

#include "tandem/core/strings.h"

namespace tandem::data {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

bool is_dialogue(std::string_view text) {
  const std::initializer_list<std::string_view> quotes = {"\"", "'", "`", "“", "”", "‘", "’"};
  return std::ranges::any_of(quotes, [&](auto quote) { return text.starts_with(quote); });
}

// `" a "` becomes `"a"`.
std::string remove_space_inside_quotes(std::string_view text) {
  std::string result;
  while (true) {
    const size_t open = text.find('"');
    const size_t close = open == kNotFound ? kNotFound : text.find('"', open + 1);
    if (close == kNotFound) return result.append(text);
    const std::string_view quoted_text = text.substr(open + 1, close - open - 1);
    if (quoted_text.size() >= 2 && quoted_text.front() == ' ' && quoted_text.back() == ' ') {
      result.append(text.substr(0, open + 1))
          .append(quoted_text.substr(1, quoted_text.size() - 2)) += '"';
      text.remove_prefix(close + 1);
    } else {
      result.append(text.substr(0, close));
      text.remove_prefix(close);
    }
  }
}

std::string detokenize(std::string_view tokenized) {
  std::string text = replace_all(tokenized, "<newline>", "\n");
  text = replace_all(replace_all(text, "``", "\""), "''", "\"");
  text.erase(std::ranges::unique(text, [](char a, char b) { return a == ' ' && b == ' '; }).begin(),
             text.end());
  return replace_all(remove_space_inside_quotes(remove_space_before_punctuation(text)), " n't",
                     "n't");
}

}  // namespace

std::string clean_writing_prompt(std::string_view line) {
  std::string prompt(line);
  const size_t open = prompt.find("[ "), close = prompt.rfind(" ]");
  if (open != kNotFound && close != kNotFound && close >= open + 2) {
    prompt.erase(open, close + 2 - open);
  }
  return std::string(trim(prompt));
}

Strings split_writing_prompts_story(std::string_view line) {
  constexpr std::string_view kNewlineToken = " <newline>",
                             kParagraphTokens = " <newline> <newline>";
  Strings paragraphs;
  for (std::string_view rest = trim(line);;) {
    const size_t end = rest.find(kParagraphTokens);
    const std::string_view fragment = trim(rest.substr(0, end));
    if (!paragraphs.empty() &&
        (is_dialogue(fragment) || count_characters(fragment) < kMeanSentenceLength)) {
      paragraphs.back().append(" <newline> ").append(fragment);
    } else {
      paragraphs.emplace_back(fragment);
    }
    if (end == kNotFound) break;
    rest.remove_prefix(end);
    while (rest.starts_with(kNewlineToken)) rest.remove_prefix(kNewlineToken.size());
  }
  for (std::string& paragraph : paragraphs) paragraph = detokenize(paragraph);
  return paragraphs;
}

Strings split_paragraphs(std::string_view story, std::string_view separator) {
  Strings paragraphs;
  const std::string text = replace_all(story, "\r\n", "\n");
  for (const std::string_view part : split(text, separator)) {
    if (!trim(part).empty()) paragraphs.emplace_back(trim(part));
  }
  return paragraphs;
}

std::string group_sentences(const Strings& sentences) {
  int64_t remaining_length = 0, paragraph_length = 0;
  for (const std::string& sentence : sentences) remaining_length += count_characters(sentence);
  std::string story;
  for (const std::string& sentence : sentences) {
    const bool starts_paragraph =
        paragraph_length >= 4 * kMeanSentenceLength && remaining_length >= kMeanSentenceLength;
    if (!story.empty()) story += starts_paragraph ? kPlotParagraphSeparator : " ";
    story += sentence;
    const int64_t sentence_length = count_characters(sentence);
    paragraph_length = (starts_paragraph ? 0 : paragraph_length) + sentence_length;
    remaining_length -= sentence_length;
  }
  return story;
}

std::string remove_space_before_punctuation(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (result.ends_with(' ') && std::string_view("'.,:?!;").find(c) != kNotFound)
      result.pop_back();
    result += c;
  }
  return result;
}

int64_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
}

std::vector<std::string_view> split(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(text, separator)) {
    parts.emplace_back(part.begin(), part.end());
  }
  return parts;
}

std::string_view trim(std::string_view text, std::string_view characters) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(characters)));
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

}  // namespace tandem::data
