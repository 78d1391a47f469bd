// Metrics of the overlap between a generated text and its reference.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace tandem::eval {

// Corpus BLEU from 0 to 100, with sacrebleu's defaults: 13a tokens, case kept, exponential
// smoothing.
class Bleu {
 public:
  void add(const std::string& text, const std::string& reference);
  double compute_score() const;

 private:
  static constexpr int kMaxNgramOrder = 4;
  std::array<int64_t, kMaxNgramOrder> matches_{}, totals_{};
  int64_t reference_length_ = 0;
};

// The F-measures of ROUGE-1, ROUGE-2 and ROUGE-L, with rouge-score's defaults: words are runs of
// ASCII letters and digits in lower case, and are not stemmed.
std::array<double, 3> compute_rouge(const std::string& text, const std::string& reference);

}  // namespace tandem::eval
