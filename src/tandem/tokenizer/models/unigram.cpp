#include "tandem/tokenizer/models/unigram.h"

#include <algorithm>
#include <ranges>

#include "tandem/core/error.h"
#include "tandem/tokenizer/pretokenizer.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

constexpr int32_t kUnknown = -1;
// An unknown character's score is this much below the rarest token's, as in SentencePiece.
constexpr double kUnknownPenalty = 10;

size_t compute_total_size(const std::vector<std::string>& tokens) {
  size_t size = 0;
  for (const std::string& token : tokens) size += token.size();
  return size;
}

}  // namespace

UnigramModel::UnigramModel(const TokenizerSpec& spec)
    : pre_tokenizer_(spec.pre_tokenizer),
      add_prefix_space_(spec.add_prefix_space),
      scores_(spec.scores),
      unknown_score_(std::ranges::min(scores_) - kUnknownPenalty),
      unk_token_id_(spec.unk_token_id),
      trie_(compute_total_size(spec.vocabulary)) {
  for (int32_t id = 0; id < std::ssize(spec.vocabulary); ++id) {
    const std::string& token = spec.vocabulary[id];
    if (!token.empty() && !spec.is_special(id)) trie_.set(token, id);
  }
  for (int byte = 0; byte < 256 && spec.byte_fallback; ++byte) {
    byte_ids_[byte] = spec.find(format_byte_fallback_token(byte));
  }
}

size_t get_first_word_size(std::string_view text, PreTokenizerType pre_tokenizer) {
  if (pre_tokenizer == PreTokenizerType::kByteLevel) return get_first_word_size(text);
  if (pre_tokenizer == PreTokenizerType::kMetaspace)
    return std::min(text.find(' ', 1), text.size());
  return find_space(text, skip_spaces_right(text, 0));
}

std::string to_token_string(std::string_view word, PreTokenizerType pre_tokenizer,
                            bool add_prefix_space) {
  std::string token_string;
  if (pre_tokenizer == PreTokenizerType::kByteLevel) {
    for (const char byte : word) token_string += byte_to_unicode(byte);
    return token_string;
  }
  if (pre_tokenizer == PreTokenizerType::kWhitespace)
    word.remove_prefix(skip_spaces_right(word, 0));
  if (word.starts_with(' ')) return token_string.append(kSpaceMark).append(word.substr(1));
  if (add_prefix_space && !word.empty() && !word.starts_with(kSpaceMark)) token_string = kSpaceMark;
  return token_string += word;
}

void UnigramModel::encode(std::string_view text, std::vector<int32_t>& ids) const {
  const auto get_word_size = [this](std::string_view rest) {
    return get_first_word_size(rest, pre_tokenizer_);
  };
  cache_.encode(text, ids, get_word_size, [&](std::string_view word) { encode_word(word, ids); });
}

void UnigramModel::encode_word(std::string_view word, std::vector<int32_t>& ids) const {
  const std::string token_string = to_token_string(word, pre_tokenizer_, add_prefix_space_);
  // A space mark in the text itself starts a word too.
  for (std::string_view rest = token_string; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find(kSpaceMark, 1));
    segment(part, ids);
    rest.remove_prefix(part.size());
  }
}

void UnigramModel::segment(std::string_view token_string, std::vector<int32_t>& ids) const {
  // Viterbi: the last token of the best path to each position. On a tie, the first path found is
  // kept.
  struct LatticeNode {
    double score = 0;
    int32_t id = kUnknown;
    uint32_t size = 0;
  };
  thread_local std::vector<LatticeNode> lattice_storage, path_storage;
  auto& best = lattice_storage;
  best.assign(token_string.size() + 1, {});
  for (size_t start = 0; start < token_string.size();) {
    const auto add_candidate = [&](size_t size, int32_t id, double score) {
      score += best[start].score;
      LatticeNode& end = best[start + size];
      if (end.size == 0 || score > end.score) end = {score, id, static_cast<uint32_t>(size)};
    };
    const size_t character_size = decode_first_character(token_string.substr(start)).size;
    bool is_known = false;
    trie_.for_each_prefix(token_string.substr(start), [&](size_t size, int32_t id) {
      add_candidate(size, id, scores_[id]);
      is_known |= size == character_size;
    });
    if (!is_known) add_candidate(character_size, kUnknown, unknown_score_);
    start += character_size;
  }

  // Backtracks from the end, merging each run of unknown characters into one node.
  auto& path = path_storage;
  path.clear();
  for (size_t end = token_string.size(); end > 0; end -= best[end].size) {
    if (best[end].id == kUnknown && !path.empty() && path.back().id == kUnknown) {
      path.back().size += best[end].size;
    } else {
      path.push_back(best[end]);
    }
  }
  for (const LatticeNode& node : std::views::reverse(path)) {
    node.id == kUnknown ? append_unknown(token_string.substr(0, node.size), ids)
                        : ids.push_back(node.id);
    token_string.remove_prefix(node.size);
  }
}

void UnigramModel::append_unknown(std::string_view token_string, std::vector<int32_t>& ids) const {
  const size_t start = ids.size();
  for (const unsigned char byte : token_string) {
    if (const auto id = byte_ids_[byte]) ids.push_back(*id);
  }
  if (ids.size() - start == token_string.size()) return;
  if (!unk_token_id_) {
    throw UserError(
        "the tokenizer has no token for '{:.20}', and no unk_token; use another tokenizer",
        token_string);
  }
  ids.resize(start);
  ids.push_back(*unk_token_id_);
}

}  // namespace tandem::tokenizer
