#include "tandem/objectives/special_text.h"

#include <algorithm>
#include <map>

#include "tandem/core/error.h"
#include "tandem/data/readers/documents.h"

namespace tandem::objectives {
namespace {

class SpecialTextValidator {
 public:
  explicit SpecialTextValidator(const tokenizer::Tokenizer& tokenizer) {
    for (int32_t id = 0; id < tokenizer.size(); ++id) {
      if (!tokenizer.is_special(id)) continue;
      const std::string token = tokenizer.decode({&id, 1});
      // The unknown token may decode to a replacement character.
      if (data::is_blank(token) || tokenizer.find_token_id(token) != id) continue;
      tokens_by_prefix_[token.substr(0, kPrefixSize)].push_back(token);
    }
  }

  void validate(std::string_view text) const {
    for (const auto& [prefix, tokens] : tokens_by_prefix_) {
      for (size_t position = 0; (position = text.find(prefix, position)) != std::string_view::npos;
           ++position) {
        const std::string_view rest = text.substr(position);
        const auto token = std::ranges::find_if(
            tokens, [&](const std::string& candidate) { return rest.starts_with(candidate); });
        if (token == tokens.end()) continue;
        throw UserError(
            "the data contains the special token {} at `{}`; set data.parse_special_tokens=true to "
            "encode it as that token, as preformatted text needs, or to false to keep it as plain "
            "text",
            *token, data::make_excerpt(rest));
      }
    }
  }

 private:
  // Special tokens share a few prefixes, such as `<|`, so this takes a few `memchr` passes.
  static constexpr size_t kPrefixSize = 2;

  std::map<std::string, Strings> tokens_by_prefix_;
};

}  // namespace

void reject_special_text(const tokenizer::Tokenizer& tokenizer,
                         data::TokenizerCallbacks& callbacks) {
  const auto validator = std::make_shared<const SpecialTextValidator>(tokenizer);
  callbacks.encode = [encode = callbacks.encode, validator](std::string_view text,
                                                            std::vector<int32_t>& ids) {
    validator->validate(text);
    encode(text, ids);
  };
  if (!callbacks.encode_chat) return;
  callbacks.encode_chat = [encode_chat = callbacks.encode_chat,
                           validator](const tokenizer::Conversation& messages) {
    for (const tokenizer::Message& message : messages) validator->validate(message.content);
    return encode_chat(messages);
  };
}

}  // namespace tandem::objectives
