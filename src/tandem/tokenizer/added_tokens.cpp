#include "tandem/tokenizer/added_tokens.h"

#include <algorithm>

#include "tandem/tokenizer/pretokenizer.h"

namespace tandem::tokenizer {

AddedTokens::AddedTokens(const TokenizerSpec& spec, bool normalized, const Normalizer& normalizer) {
  size_t total_size = 0;
  for (auto [id, token] : spec.added_tokens) {
    if (token.normalized != normalized) continue;
    token.content = normalizer(token.content);
    if (token.content.empty()) continue;
    first_bytes_.set(static_cast<unsigned char>(token.content[0]));
    total_size += token.content.size();
    max_size_ = std::max(max_size_, token.content.size());
    all_special_ &= token.special;
    entries_.push_back({id, token});
  }
  trie_ = Trie(total_size);
  for (int32_t i = 0; i < std::ssize(entries_); ++i) trie_.set(entries_[i].token.content, i);
}

const AddedTokens::Entry* AddedTokens::find_longest_at(std::string_view text,
                                                       size_t position) const {
  const Entry* longest = nullptr;
  trie_.for_each_prefix(text.substr(position),
                        [&](size_t, int32_t index) { longest = &entries_[index]; });
  return longest;
}

std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text,
                                                    SpecialText special) const {
  const bool is_plain = special == SpecialText::kPlain;
  if (entries_.empty() || (is_plain && all_special_)) return std::nullopt;
  for (size_t begin = 0; begin < text.size(); ++begin) {
    if (!first_bytes_[static_cast<unsigned char>(text[begin])]) continue;
    const Entry* entry = find_longest_at(text, begin);
    if (entry == nullptr) continue;
    const AddedToken& token = entry->token;
    const size_t end = begin + token.content.size();
    if (is_plain && token.special) {
      // As in Hugging Face, a special token that is treated as plain text hides the tokens inside
      // it.
      begin = end - 1;
      continue;
    }
    return Match{token.lstrip ? skip_spaces_left(text, begin) : begin,
                 token.rstrip ? skip_spaces_right(text, end) : end, entry->id};
  }
  return std::nullopt;
}

bool AddedTokens::may_span(std::string_view text, size_t position) const {
  if (position + max_size_ > text.size()) return true;
  for (size_t begin = position - std::min(position, max_size_); begin < position; ++begin) {
    const Entry* entry = find_longest_at(text, begin);
    if (entry == nullptr) continue;
    const size_t end = begin + entry->token.content.size();
    if (end > position || (end == position && entry->token.rstrip)) return true;
  }
  return false;
}

}  // namespace tandem::tokenizer
