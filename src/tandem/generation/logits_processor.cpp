#include "tandem/generation/logits_processor.h"

#include <algorithm>
#include <limits>
#include <set>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"

namespace tandem::generation {

LogitsProcessor::LogitsProcessor(const nlohmann::json& config, std::vector<int32_t> stop_ids)
    : stop_ids_(std::move(stop_ids)) {
  const auto read = [&](const char* key, auto& value) {
    if (!config.contains(key) || config[key].is_null()) return;
    try {
      config[key].get_to(value);
    } catch (const nlohmann::json::exception& error) {
      throw UserError("generation_config.json: {} is {}: {}", key, config[key].dump(),
                      error.what());
    }
  };
  read("repetition_penalty", repetition_penalty_);
  read("no_repeat_ngram_size", no_repeat_ngram_size_);
  read("min_new_tokens", min_new_tokens_);
  if (min_new_tokens_ == 0) read("min_length", min_length_);
  read("suppress_tokens", suppressed_ids_);
  read("begin_suppress_tokens", initially_suppressed_ids_);
  read("bad_words_ids", bad_words_);
  std::erase_if(bad_words_, [&](const std::vector<int32_t>& word) {
    return word.empty() || (word.size() == 1 && std::ranges::contains(stop_ids_, word[0]));
  });
  if (repetition_penalty_ <= 0) {
    throw UserError("generation_config.json: repetition_penalty is {}; it must be above 0",
                    repetition_penalty_);
  }
}

void LogitsProcessor::apply(std::span<const int32_t> history, int64_t new_count,
                            std::span<float> logits) const {
  const auto suppress = [&](int32_t id) {
    if (id >= 0 && id < std::ssize(logits)) logits[id] = std::numeric_limits<float>::lowest();
  };
  // Suppresses the last token of `sequence` if the history ends with all its others.
  const auto suppress_completion = [&](std::span<const int32_t> sequence) {
    const auto prefix = sequence.first(sequence.size() - 1);
    if (prefix.size() <= history.size() &&
        std::ranges::equal(prefix, history.last(prefix.size()))) {
      suppress(sequence.back());
    }
  };
  if (repetition_penalty_ != 1) {
    for (const int32_t id : std::set(history.begin(), history.end())) {
      if (id >= std::ssize(logits)) continue;
      float& logit = logits[id];
      logit = logit < 0 ? logit * repetition_penalty_ : logit / repetition_penalty_;
    }
  }
  const int64_t ngram_size = no_repeat_ngram_size_;
  for (int64_t start = 0; ngram_size > 0 && ngram_size <= std::ssize(history) - start; ++start) {
    suppress_completion(history.subspan(start, ngram_size));
  }
  std::ranges::for_each(bad_words_, suppress_completion);
  std::ranges::for_each(suppressed_ids_, suppress);
  if (new_count == 0) std::ranges::for_each(initially_suppressed_ids_, suppress);
  if (new_count < min_new_tokens_ || std::ssize(history) < min_length_) {
    std::ranges::for_each(stop_ids_, suppress);
  }
}

}  // namespace tandem::generation
