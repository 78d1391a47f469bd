// Pre-tokenization: splits text into the "words" within which tokens merge.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tandem::tokenizer {

enum class SplitPattern {
  // 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
  kGpt2,
  // Like kGpt2, after each digit has been split off, as in SmolLM.
  kIndividualDigits,
  kLlama3,
  kQwen2
};

// The regular expression of kLlama3 or kQwen2.
std::string get_pattern_regex(SplitPattern pattern);

// The length of the first word of non-empty `text`. The first overload uses GPT-2's pattern.
size_t get_first_word_size(std::string_view text);
size_t get_first_word_size(std::string_view text, SplitPattern pattern);

// Whether the text on each side of `position`, the start of a character other than the first,
// splits into the same words separately as together, whatever precedes or follows it.
bool is_word_boundary(std::string_view text, size_t position, SplitPattern pattern);

// Where the run of whitespace that ends or starts at `position` starts or ends.
size_t skip_spaces_left(std::string_view text, size_t position);
size_t skip_spaces_right(std::string_view text, size_t position);

// The position of the first whitespace at or after `position`, or else the size of `text`.
size_t find_space(std::string_view text, size_t position);

}  // namespace tandem::tokenizer
