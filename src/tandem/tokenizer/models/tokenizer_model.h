#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace tandem::tokenizer {

// The model stage of a tokenizer: encodes normalized text that contains no added token.
class TokenizerModel {
 public:
  virtual ~TokenizerModel() = default;
  virtual void encode(std::string_view text, std::vector<int32_t>& ids) const = 0;
};

}  // namespace tandem::tokenizer
