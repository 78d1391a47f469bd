#include "tandem/tokenizer/models/bpe_model.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "tandem/core/error.h"
#include "tandem/tokenizer/pretokenizer.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

constexpr int32_t kNoToken = -1;

uint64_t pack_pair(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

BpeModel::BpeModel(const TokenizerSpec& spec)
    : spec_(spec), rules_(std::bit_ceil(2 * spec.merges.size() + 1)) {
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] =
        spec.find(spec.byte_fallback ? format_byte_fallback_token(byte) : byte_to_unicode(byte))
            .value_or(kNoToken);
  }
  int32_t rank = 0;
  for (const auto [left, right, merged] : spec.merges) {
    rules_[find_slot(left, right)] = {pack_pair(left, right), rank++, merged};
    const auto& tokens = spec.vocabulary;
    spaces_start_words_ &= !spec.byte_fallback || tokens[left].ends_with(kSpaceMark) ||
                           !tokens[right].starts_with(kSpaceMark);
  }
}

size_t BpeModel::find_slot(int32_t left, int32_t right) const {
  const uint64_t pair = pack_pair(left, right);
  for (size_t index = pair * 0x9E3779B97F4A7C15 >> 32;; ++index) {
    index &= rules_.size() - 1;
    if (rules_[index].pair == pair || rules_[index].pair == kNoPair) return index;
  }
}

void BpeModel::split_word(std::string_view word, std::vector<int32_t>& ids) const {
  while (!word.empty()) {
    const std::string_view unit =
        word.substr(0, spec_.byte_fallback ? decode_first_character(word).size : word.size());
    word.remove_prefix(unit.size());
    if (const auto id =
            spec_.byte_fallback ? spec_.find(unit == " " ? kSpaceMark : unit) : std::nullopt) {
      ids.push_back(*id);
      continue;
    }
    for (const unsigned char byte : unit) {
      if (ids.emplace_back(byte_ids_[byte]) != kNoToken) continue;
      throw UserError(
          "the text contains the byte 0x{:02X}, for which the tokenizer has no token; remove it, "
          "or "
          "use a "
          "tokenizer that was trained with the full byte alphabet",
          byte);
    }
  }
}

void BpeModel::merge_word(std::string_view word, std::vector<int32_t>& ids) const {
  if (spec_.ignore_merges) {
    std::string token_string;
    for (const char byte : word) token_string += byte_to_unicode(byte);
    const int32_t id = spec_.find(token_string).value_or(kNoToken);
    if (id != kNoToken && !spec_.added_tokens.contains(id)) return ids.push_back(id);
  }
  // A linked list of tokens, each at the position of its first part. `rule` merges one with the
  // next.
  struct Symbol {
    int32_t id, previous, next;
    const MergeRule* rule;
  };
  thread_local std::vector<Symbol> symbol_storage;
  thread_local std::vector<uint64_t> heap_storage;
  auto& symbols = symbol_storage;
  auto& heap = heap_storage;  // Of (rank, position); stale entries stay in it.

  const size_t start_index = ids.size();
  split_word(word, ids);
  const auto size = static_cast<int32_t>(ids.size() - start_index);
  symbols.resize(size);
  for (int32_t i = 0; i < size; ++i) symbols[i] = {ids[start_index + i], i - 1, i + 1, nullptr};
  ids.resize(start_index);
  const auto find_rule = [&](int32_t position) {
    Symbol& symbol = symbols[position];
    symbol.rule = nullptr;
    if (symbol.next == size) return;
    const MergeRule& rule = rules_[find_slot(symbol.id, symbols[symbol.next].id)];
    if (rule.pair == kNoPair) return;
    symbol.rule = &rule;
    heap.push_back(pack_pair(rule.rank, position));
    std::ranges::push_heap(heap, std::greater());
  };

  for (int32_t i = 0; i < size; ++i) find_rule(i);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const auto rank = static_cast<int32_t>(heap.back() >> 32);
    const auto position = static_cast<int32_t>(heap.back());
    heap.pop_back();
    Symbol& left = symbols[position];
    if (left.rule == nullptr || left.rule->rank != rank) continue;

    Symbol& right = symbols[left.next];
    right.rule = nullptr;
    left.id = left.rule->merged;
    left.next = right.next;
    if (left.next < size) symbols[left.next].previous = position;
    find_rule(position);
    if (left.previous >= 0) find_rule(left.previous);
  }
  for (int32_t i = 0; i < size; i = symbols[i].next) ids.push_back(symbols[i].id);
}

void BpeModel::encode(std::string_view text, std::vector<int32_t>& ids) const {
  const auto get_word_size = [&, is_unsplit = spec_.pre_tokenizer == PreTokenizerType::kNone,
                              pattern = spec_.pattern](std::string_view rest) {
    if (!is_unsplit) return get_first_word_size(rest, pattern);
    // Splits only so that words can be cached.
    size_t end = spaces_start_words_ ? 0 : std::string_view::npos;
    do {
      end = rest.find(' ', rest.find_first_not_of(' ', end));
    } while (end < rest.size() && rest.substr(0, end).ends_with(kSpaceMark));
    return std::min(end, rest.size());
  };
  cache_.encode(text, ids, get_word_size, [&](std::string_view word) { merge_word(word, ids); });
}

}  // namespace tandem::tokenizer
