#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "tandem/tokenizer/models/tokenizer_model.h"
#include "tandem/tokenizer/models/word_cache.h"
#include "tandem/tokenizer/tokenizer_spec.h"

namespace tandem::tokenizer {

// Splits text into words and applies a vocabulary's merges to each.
class BpeModel final : public TokenizerModel {
 public:
  // `spec` must outlive this object.
  explicit BpeModel(const TokenizerSpec& spec);

  void encode(std::string_view text, std::vector<int32_t>& ids) const override;

 private:
  struct MergeRule {
    uint64_t pair = kNoPair;
    int32_t rank = 0, merged = 0;
  };
  static constexpr uint64_t kNoPair = ~uint64_t{0};

  // The index of the slot with the pair's rule, or else of the empty slot where it would be
  // inserted.
  size_t find_slot(int32_t left, int32_t right) const;
  // The tokens of a word before any merge.
  void split_word(std::string_view word, std::vector<int32_t>& ids) const;
  // Takes O(n log n) time for a word of n bytes.
  void merge_word(std::string_view word, std::vector<int32_t>& ids) const;

  const TokenizerSpec& spec_;
  // For PreTokenizerType::kNone: whether no token has a space after a non-space character.
  bool spaces_start_words_ = true;
  std::array<int32_t, 256> byte_ids_{};
  // An open-addressed table whose size is a power of two.
  std::vector<MergeRule> rules_;
  WordCache cache_;
};

}  // namespace tandem::tokenizer
