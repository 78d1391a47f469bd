#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::tokenizer {

// The steps of a tokenizer.json's normalizer, which change text before it is split into words.
class Normalizer {
 public:
  Normalizer() = default;
  // Each step is a JSON object. Throws a UserError that names any step that is not implemented.
  explicit Normalizer(const std::vector<std::string>& steps);

  bool empty() const { return steps_.empty(); }
  std::string operator()(std::string_view text) const;

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
};

// The step that applies the compiled rules of a SentencePiece model.
std::string make_precompiled_step(std::string_view charsmap);

}  // namespace tandem::tokenizer
