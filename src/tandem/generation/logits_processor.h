// The entries of generation_config.json that change logits, as in transformers.
#pragma once

#include <span>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace tandem::generation {

class LogitsProcessor {
 public:
  // `config` may be null. Throws UserError for an entry of the wrong type.
  LogitsProcessor(const nlohmann::json& config, std::vector<int32_t> stop_ids);

  // `history` is all decoder inputs so far, of which the last `new_count` were generated.
  void apply(std::span<const int32_t> history, int64_t new_count, std::span<float> logits) const;

 private:
  std::vector<int32_t> stop_ids_, suppressed_ids_, initially_suppressed_ids_;
  std::vector<std::vector<int32_t>> bad_words_;
  float repetition_penalty_ = 1;
  int64_t no_repeat_ngram_size_ = 0, min_new_tokens_ = 0, min_length_ = 0;
};

}  // namespace tandem::generation
