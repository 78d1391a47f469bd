#pragma once

#include <cstdint>

namespace tandem::tokenizer {

// `\p{L}`, `\p{N}` and `\s`, as the regular expressions of Hugging Face's tokenizers read them.
enum class CharacterClass : uint8_t { kOther, kLetter, kNumber, kSpace };

CharacterClass classify(char32_t code);

}  // namespace tandem::tokenizer
