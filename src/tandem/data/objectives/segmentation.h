// Word and sentence segmentation of token sequences. It operates on the decoded text, so it works
// with any tokenizer. The rules are a subset of Unicode's (UAX #29).
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace tandem::data {

// The kind of boundary before a token. A sentence boundary is also a word boundary.
enum class Boundary : uint8_t { kNone, kWord, kSentence };

// Returns one Boundary per id. `token_strings` maps each id of the vocabulary to its bytes. If
// `ids` is a slice of a longer text, boundaries within a few characters of either end may differ
// from those of the full text.
std::vector<Boundary> find_boundaries(std::span<const int32_t> ids,
                                      std::span<const std::string> token_strings);

}  // namespace tandem::data
