#include "tandem/data/objectives/story/keywords.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <ranges>
#include <set>

#include "tandem/core/strings.h"
#include "tandem/data/objectives/story/story_preprocessing.h"
#include "tandem/data/unicode.h"

namespace tandem::data {
namespace {

constexpr size_t kMaxPhraseWords = 4;

// The English list of the NLTK stopwords corpus, less the words with an apostrophe, which no token
// can equal.
constexpr std::string_view kStopwords =
    "i me my myself we our ours ourselves you your yours yourself yourselves he him his himself "
    "she her hers herself it its itself they them their theirs themselves what which who whom this "
    "that these those am is are was were be been being have has had having do does did doing a an "
    "the and but if or because as until while of at by for with about against between into through "
    "during before after above below to from up down in out on off over under again further then "
    "once here there when where why how all any both each few more most other some such no nor not "
    "only own same so than too very s t can will just don should now d ll m o re ve y ain aren "
    "couldn didn doesn hadn hasn haven isn ma mightn mustn needn shan shouldn wasn weren won "
    "wouldn";

bool is_phrase_delimiter(std::string_view token) {
  static const auto stopwords = [] {
    const std::vector<std::string_view> words = split(kStopwords, " ");
    return std::set(words.begin(), words.end());
  }();
  return stopwords.contains(token) ||
         (token.size() == 1 && std::ispunct(static_cast<unsigned char>(token[0])) != 0);
}

bool ends_sentence(std::string_view token) {
  bool is_sentence_end = false;
  while (!token.empty()) {
    const char32_t code_point = pop_code_point(token);
    is_sentence_end =
        is_one_of(code_point, U".!?") || (is_sentence_end && is_closing_punctuation(code_point));
  }
  return is_sentence_end;
}

void append_lower(char32_t code_point, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(
      utf8proc_tolower(static_cast<utf8proc_int32_t>(code_point)), bytes.data());
  text.append(bytes.begin(), bytes.begin() + size);
}

// Tokens are runs of word characters or of others. A phrase is a run of tokens in one sentence,
// between stopwords and single punctuation marks.
std::set<Strings> find_phrases(std::string_view text) {
  std::set<Strings> phrases;
  Strings phrase;
  std::string token;
  const auto finish_token = [&](bool before_space) {
    if (token.empty()) return;
    const bool is_delimiter = is_phrase_delimiter(token);
    if (!is_delimiter) phrase.push_back(token);
    if (is_delimiter || (before_space && ends_sentence(token)))
      phrases.insert(std::exchange(phrase, {}));
    token.clear();
  };
  for (bool in_word = false; !text.empty();) {
    const char32_t code_point = pop_code_point(text);
    const bool is_whitespace = is_space(code_point), is_word = is_word_character(code_point);
    if (is_whitespace || is_word != in_word) finish_token(is_whitespace);
    if (!is_whitespace) append_lower(code_point, token);
    in_word = is_word;
  }
  finish_token(/*before_space=*/true);
  phrases.insert(phrase);
  std::erase_if(phrases, [](const Strings& candidate) {
    return candidate.empty() || candidate.size() > kMaxPhraseWords;
  });
  return phrases;
}

// A word's score is the mean length of the phrases that contain it. A phrase's score is the sum of
// its words' scores.
std::vector<std::pair<double, std::string>> rank_phrases(const std::set<Strings>& phrases) {
  struct WordStats {
    double total_phrase_length = 0, count = 0;
  };
  std::map<std::string_view, WordStats> word_stats;
  for (const Strings& phrase : phrases) {
    for (const std::string& word : phrase) {
      word_stats[word].total_phrase_length += static_cast<double>(phrase.size());
      word_stats[word].count += 1;
    }
  }
  std::vector<std::pair<double, std::string>> ranked;
  for (const Strings& phrase : phrases) {
    double score = 0;
    for (const std::string& word : phrase)
      score += word_stats[word].total_phrase_length / word_stats[word].count;
    ranked.emplace_back(score, join(phrase, " "));
  }
  std::ranges::sort(ranked, std::greater());
  return ranked;
}

}  // namespace

Strings extract_keywords(std::string_view paragraph) {
  // One more keyword for every two sentences of average length.
  const int64_t keyword_count = std::clamp<int64_t>(
      (count_characters(paragraph) + 3 * kMeanSentenceLength) / (2 * kMeanSentenceLength), 2, 5);
  const auto ranked = rank_phrases(find_phrases(paragraph));
  Strings keywords;
  for (const auto& [score, phrase] : ranked | std::views::take(keyword_count)) {
    std::string keyword = remove_space_before_punctuation(trim(phrase, "'.,:?!;\" "));
    if (!keyword.empty()) keywords.push_back(std::move(keyword));
  }
  return keywords;
}

}  // namespace tandem::data
