#include "tandem/tokenizer/training.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>

#include "tandem/core/error.h"
#include "tandem/tokenizer/formats/tokenizer_classes.h"
#include "tandem/tokenizer/models/unigram.h"
#include "tandem/tokenizer/pretokenizer.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

// Limits on the total size of distinct words: while counting, and for training.
constexpr size_t kMaxCountedBytes = 32 << 20, kMaxTrainingBytes = 8 << 20;
// Longer ones, as in scripts that have no spaces, are counted in parts.
constexpr size_t kMaxWordSize = 256;
constexpr int32_t kSentinelCount = 100, kByteTokenCount = 256, kMaxVocabSize = 1 << 20;

int32_t count_trailing_tokens(TokenizerStyle style) {
  return style == TokenizerStyle::kT5 ? kSentinelCount : 0;
}

TokenizerSpec make_initial_spec(TokenizerStyle style) {
  TokenizerSpec spec{.algorithm = Algorithm::kUnigram};
  const auto add_initial_tokens = [&](std::initializer_list<std::string_view> tokens) {
    for (const std::string_view token : tokens) {
      spec.append_scored_token(token, 0);
      spec.add_special_token(std::string(token));
    }
  };
  if (style == TokenizerStyle::kDecoder) {
    add_initial_tokens({kEndOfText});
    spec.special_tokens_map["bos_token"] = spec.special_tokens_map["eos_token"] = kEndOfText;
    return spec;
  }
  spec.pre_tokenizer = PreTokenizerType::kWhitespace;
  spec.add_prefix_space = true;
  spec.normalizers = {make_precompiled_step(get_default_charsmap())};
  if (style == TokenizerStyle::kT5) {
    add_initial_tokens({"<pad>", "</s>", "<unk>"});
    set_post_processor_template("", "</s>", spec);
  } else {
    add_initial_tokens({"<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"});
    set_post_processor_template("[CLS]", "[SEP]", spec);
    // Marks stay, unlike in the English ALBERT: many scripts write their vowels with them.
    spec.normalizers.emplace_back(R"({"type":"Lowercase"})");
  }
  spec.unk_token_id = spec.find("<unk>");
  add_default_special_tokens(spec);
  return spec;
}

// The trainer drops the pieces that the text does not need, so for a small text it returns fewer
// than requested. Requesting more often compensates for that.
std::string train_at_least(const std::vector<WordCount>& words, int32_t size,
                           bool is_character_level) {
  const auto count_pieces = [](const std::string& model) {
    return std::ssize(SentencePieceModel(model).pieces);
  };
  std::string model = train_unigram(words, size, is_character_level);
  for (int32_t requested_size = size; count_pieces(model) < size;) {
    std::string larger =
        train_unigram(words, requested_size += requested_size / 4, is_character_level);
    if (count_pieces(larger) <= count_pieces(model)) break;
    model = std::move(larger);
  }
  return model;
}

// Rounds to few enough digits that every JSON parser reads the same number, and so breaks ties
// identically.
double round_score(double score) { return std::round(score * 1024) / 1024; }

}  // namespace

void WordCounts::add(const std::string& word) {
  if (++counts_[word] == 1) bytes_ += word.size();
  if (bytes_ <= max_bytes_) return;
  std::vector<WordCount> kept = get_most_frequent(max_bytes_ / 2);
  counts_.clear();
  bytes_ = 0;
  for (auto& [text, count] : kept) {
    bytes_ += text.size();
    counts_.emplace(std::move(text), count);
  }
}

std::vector<WordCount> WordCounts::get_most_frequent(size_t bytes) const {
  // Ordering by hash makes an unbiased sample of equally frequent words.
  std::vector<std::tuple<int64_t, size_t, std::string_view>> ranking;
  ranking.reserve(counts_.size());
  for (const auto& [word, count] : counts_) {
    ranking.emplace_back(-count, counts_.hash_function()(word), word);
  }
  std::ranges::sort(ranking);
  std::vector<WordCount> words;
  for (const auto& [negated_count, hash, word] : ranking) {
    if (word.size() > bytes) break;
    bytes -= word.size();
    words.push_back({std::string(word), -negated_count});
  }
  return words;
}

TokenizerTrainer::TokenizerTrainer(TokenizerStyle style, int32_t size)
    : style_(style),
      size_(size),
      initial_spec_(make_initial_spec(style)),
      normalizer_(initial_spec_.normalizers),
      counts_(kMaxCountedBytes) {
  const int32_t min_size = initial_spec_.size() + count_trailing_tokens(style) + kByteTokenCount;
  if (size < min_size || size > kMaxVocabSize) {
    throw UserError("the size is {}; a tokenizer of this style has from {} to {} tokens", size,
                    min_size, kMaxVocabSize);
  }
}

void TokenizerTrainer::add(std::string_view text, bool ends_document) {
  pending_ += text;
  size_t end = pending_.size();
  if (const size_t space = pending_.find_last_of(" \n");
      !ends_document && space != std::string::npos && end - space < kMaxWordSize) {
    const size_t run = skip_spaces_left(pending_, space);
    if (end - run < 2 * kMaxWordSize) end = run;
  }
  count_words(normalizer_(std::string_view(pending_).substr(0, end)));
  pending_.erase(0, end);
}

void TokenizerTrainer::count_words(std::string_view text) {
  while (!text.empty()) {
    const size_t limit =
        text.size() > kMaxWordSize ? find_previous_character(text, kMaxWordSize) : text.size();
    const size_t size = get_first_word_size(text.substr(0, limit), initial_spec_.pre_tokenizer);
    const std::string word = to_token_string(text.substr(0, size), initial_spec_.pre_tokenizer,
                                             initial_spec_.add_prefix_space);
    if (!word.empty()) counts_.add(word);
    text.remove_prefix(size);
  }
}

TokenizerSpec TokenizerTrainer::finish() const {
  const std::vector<WordCount> words = counts_.get_most_frequent(kMaxTrainingBytes);
  if (words.empty()) throw UserError("the files contain no text to train on; specify other files");
  const bool is_byte_level = style_ == TokenizerStyle::kDecoder;
  const int32_t end = size_ - count_trailing_tokens(style_);
  const std::string bytes = train_at_least(words, end - initial_spec_.size() + 1, !is_byte_level);
  const SentencePieceModel model(bytes);
  // By descending probability.
  const auto pieces = std::span(model.pieces).subspan(1);

  TokenizerSpec spec = initial_spec_;
  const auto append = [&](std::string_view token, double score) {
    if (const auto id = spec.find(token)) {
      spec.scores[*id] = round_score(score);
    } else if (spec.size() < end) {
      spec.append_scored_token(token, round_score(score));
    }
  };
  // The alphabet is added first, so that only longer pieces are dropped. Bytes need not occur in
  // the text.
  for (int byte = 0; byte < kByteTokenCount && is_byte_level; ++byte)
    append(byte_to_unicode(byte), pieces.back().score);
  for (const auto& piece : pieces) {
    if (decode_first_character(piece.text).size == std::ssize(piece.text))
      append(piece.text, piece.score);
  }
  for (const auto& piece : pieces) append(piece.text, piece.score);
  append_sentinels(count_trailing_tokens(style_), spec);
  return spec;
}

}  // namespace tandem::tokenizer
