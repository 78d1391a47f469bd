#include "tandem/eval/tasks/text_metrics.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <vector>

#include "tandem/data/unicode.h"

namespace tandem::eval {
namespace {

using Words = std::vector<std::string>;

// Splits `text` into words. `normalize` maps each character to its text, or to "" for a delimiter.
template <typename Normalizer>
Words split_words(std::string_view text, Normalizer normalize) {
  Words words(1);
  while (!text.empty()) {
    const std::string_view rest = text;
    const char32_t code_point = data::pop_code_point(text);
    const std::string normalized = normalize(code_point, rest.substr(0, rest.size() - text.size()));
    words.back() += normalized;
    if (normalized.empty() && !words.back().empty()) words.emplace_back();
  }
  if (words.back().empty()) words.pop_back();
  return words;
}

// The tokens of NIST's mteval-v13a.
Words tokenize_13a(const std::string& text) {
  static const std::pair<RE2, const char*> rules[] = {{"<skipped>", ""},
                                                      {"-\n", ""},
                                                      {"&quot;", "\""},
                                                      {"&amp;", "&"},
                                                      {"&lt;", "<"},
                                                      {"&gt;", ">"},
                                                      {"[^[:^punct:]'.,-]", " \\0 "},
                                                      {"(\\D)([.,])", "\\1 \\2 "},
                                                      {"([.,])(\\D)", " \\1 \\2"},
                                                      {"(\\d)-", "\\1 - "}};
  std::string spaced = ' ' + std::string(data::strip(text)) + ' ';
  for (const auto& [pattern, replacement] : rules)
    RE2::GlobalReplace(&spaced, pattern, replacement);
  return split_words(spaced, [](char32_t code_point, std::string_view bytes) {
    return std::string(data::is_space(code_point) ? "" : bytes);
  });
}

Words tokenize_for_rouge(const std::string& text) {
  return split_words(text, [](char32_t code_point, std::string_view /*bytes*/) {
    const int lower = utf8proc_tolower(static_cast<int32_t>(code_point));
    return std::string(lower < 128 && std::isalnum(lower) != 0 ? 1 : 0, static_cast<char>(lower));
  });
}

int64_t count_ngrams(const Words& words, int order) {
  return std::max<int64_t>(0, std::ssize(words) - order + 1);
}

// Returns the clipped count of the n-grams of size `order` that occur in both `first` and `second`.
int64_t count_common_ngrams(const Words& first, const Words& second, int order) {
  std::map<Words, int64_t> unmatched;
  const auto get_ngram = [&](const Words& words, int64_t index) {
    return Words(&words[index], &words[index] + order);
  };
  for (int64_t index = 0; index < count_ngrams(first, order); ++index)
    ++unmatched[get_ngram(first, index)];
  int64_t match_count = 0;
  for (int64_t index = 0; index < count_ngrams(second, order); ++index)
    match_count += unmatched[get_ngram(second, index)]-- > 0 ? 1 : 0;
  return match_count;
}

int64_t compute_lcs_length(const Words& first, const Words& second) {
  std::vector<int64_t> row(second.size() + 1);
  for (const std::string& word : first) {
    int64_t diagonal = 0;
    for (size_t i = 0; i < second.size(); ++i) {
      diagonal = std::exchange(row[i + 1],
                               word == second[i] ? diagonal + 1 : std::max(row[i], row[i + 1]));
    }
  }
  return row.back();
}

}  // namespace

void Bleu::add(const std::string& text, const std::string& reference) {
  const Words hypothesis_words = tokenize_13a(text), reference_words = tokenize_13a(reference);
  reference_length_ += std::ssize(reference_words);
  for (int i = 0; i < kMaxNgramOrder; ++i) {
    matches_[i] += count_common_ngrams(hypothesis_words, reference_words, i + 1);
    totals_[i] += count_ngrams(hypothesis_words, i + 1);
  }
}

double Bleu::compute_score() const {
  if (matches_[0] == 0 || totals_.back() == 0) return 0;
  double log_score = std::min(0.0, 1 - 1.0 * reference_length_ / totals_[0]), smoothed = 1;
  for (int i = 0; i < kMaxNgramOrder; ++i) {
    if (matches_[i] == 0) smoothed /= 2;
    log_score += std::log((matches_[i] > 0 ? matches_[i] : smoothed) / totals_[i]) / kMaxNgramOrder;
  }
  return 100 * std::exp(log_score);
}

std::array<double, 3> compute_rouge(const std::string& text, const std::string& reference) {
  const Words hypothesis_words = tokenize_for_rouge(text),
              reference_words = tokenize_for_rouge(reference);
  const auto compute_f_measure = [&](int64_t match_count, int order) {
    return match_count == 0
               ? 0
               : 2.0 * match_count /
                     (count_ngrams(hypothesis_words, order) + count_ngrams(reference_words, order));
  };
  return {compute_f_measure(count_common_ngrams(hypothesis_words, reference_words, 1), 1),
          compute_f_measure(count_common_ngrams(hypothesis_words, reference_words, 2), 2),
          compute_f_measure(compute_lcs_length(hypothesis_words, reference_words), 1)};
}

}  // namespace tandem::eval
