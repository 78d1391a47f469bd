// Whole-word masking and sentence-order prediction (Lan et al., 2020).
#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/data/objectives/objectives.h"
#include "tandem/data/objectives/segmentation.h"
#include "tandem/data/objectives/span_corruption.h"
#include "tandem/data/sampling/permutation.h"

namespace tandem::data {
namespace {

constexpr double kMaskTokenFraction = 0.8, kRandomTokenFraction = 0.1;
// The number of tokens on each side that determine a boundary.
constexpr int64_t kBoundaryContextSize = 12;

class Masker {
 public:
  Masker(TokenRange tokens, DataOptions options, const TokenizerCallbacks& tokenizer)
      : tokens_(std::move(tokens)), options_(std::move(options)) {
    const std::vector<int32_t> special_ids = get_required_token_ids(options_, tokenizer);
    std::tie(cls_token_id_, sep_token_id_, mask_token_id_) =
        std::tie(special_ids[0], special_ids[1], special_ids[2]);
    for (int32_t id = 0; id < tokenizer.vocab_size; ++id) {
      token_strings_.push_back(tokenizer.id_to_bytes(id));
      if (!tokenizer.is_special(id) && !token_strings_.back().empty())
        replacement_ids_.push_back(id);
    }
  }

  // Returns the size of the example at the start of `text`: as many complete sentences as fit in
  // `max_length`, or if none fits, as many complete words.
  int64_t find_first_example_size(TokenSpan text, int64_t max_length) const {
    if (text.size <= max_length) return text.size;
    int64_t word_boundary = 0;
    // Most sentences are short, so only the last tokens need to be read.
    for (int64_t high = max_length, step = 32; high > 0; high -= step, step *= 2) {
      const int64_t low = std::max<int64_t>(0, high - step);
      const int64_t context_begin = std::max<int64_t>(0, low - kBoundaryContextSize);
      const auto boundaries = find_boundaries(
          tokens_.read({text.offset + context_begin,
                        std::min(text.size, high + kBoundaryContextSize) - context_begin}),
          token_strings_);
      for (int64_t size = high; size > low; --size) {
        if (boundaries[size - context_begin] == Boundary::kSentence) return size;
        if (boundaries[size - context_begin] == Boundary::kWord)
          word_boundary = std::max(word_boundary, size);
      }
    }
    return word_boundary > 0 ? word_boundary : max_length;
  }

  void write(const Example& example, RandomKey noise_key, PackedSequence& sequence) const {
    std::vector<int32_t> text = tokens_.read({example.start, example.size});
    const std::vector<Boundary> boundaries = find_boundaries(text, token_strings_);
    std::vector<int32_t> targets(text.size(), kIgnoreIndex);
    for (const TokenSpan word : select_masked_words(boundaries, noise_key / "words")) {
      for (int64_t i = word.offset; i < word.offset + word.size; ++i) {
        targets[i] = std::exchange(text[i], corrupt_token(text[i], noise_key / i));
      }
    }

    const auto append_token = [&](int32_t input, int32_t target, int32_t type) {
      sequence.inputs.push_back(input);
      sequence.targets.push_back(target);
      sequence.token_types.push_back(type);
    };
    const size_t segment_start = sequence.inputs.size();
    append_token(cls_token_id_, kIgnoreIndex, 0);
    const auto [spans, label] = sample_sentence_order(boundaries, noise_key / "order");
    for (int32_t type = 0; type < std::ssize(spans); ++type) {
      const auto [first, size] = spans[type];
      for (int64_t i = first; i < first + size; ++i) append_token(text[i], targets[i], type);
      append_token(sep_token_id_, kIgnoreIndex, type);
    }
    sequence.segment_lengths.push_back(
        static_cast<int32_t>(sequence.inputs.size() - segment_start));
    sequence.labels.push_back(label);
  }

 private:
  // Visits the words in random order, and selects each that fits in the remaining masking budget.
  std::vector<TokenSpan> select_masked_words(std::span<const Boundary> boundaries,
                                             RandomKey key) const {
    std::vector<TokenSpan> words, selected_words;
    for (int64_t i = 0; i < std::ssize(boundaries); ++i) {
      if (i == 0 || boundaries[i] != Boundary::kNone) words.push_back({i, 0});
      ++words.back().size;
    }
    shuffle(words, key);
    int64_t budget = compute_masked_count(std::ssize(boundaries), options_);
    for (const TokenSpan word : words) {
      if (word.size > budget) continue;
      selected_words.push_back(word);
      budget -= word.size;
    }
    // Every example has a target.
    if (selected_words.empty())
      selected_words.push_back(std::ranges::min(words, {}, &TokenSpan::size));
    return selected_words;
  }

  int32_t corrupt_token(int32_t id, RandomKey key) const {
    const double uniform = key.uniform(0);
    if (uniform < kMaskTokenFraction) return mask_token_id_;
    return uniform < kMaskTokenFraction + kRandomTokenFraction
               ? replacement_ids_[key.uniform_int(1, replacement_ids_.size())]
               : id;
  }

  // Returns the spans of the text in input order, and the sentence-order label.
  std::pair<std::vector<TokenSpan>, int32_t> sample_sentence_order(
      std::span<const Boundary> boundaries, RandomKey key) const {
    const int64_t size = std::ssize(boundaries);
    std::vector<int64_t> split_offsets;
    for (int64_t i = 1; i < size && options_.sentence_order; ++i) {
      if (boundaries[i] == Boundary::kSentence) split_offsets.push_back(i);
    }
    if (split_offsets.empty()) return {{{0, size}}, kIgnoreIndex};
    const int64_t split_offset = split_offsets[key.uniform_int(0, split_offsets.size())];
    const TokenSpan first{0, split_offset}, second{split_offset, size - split_offset};
    if (key.uniform_int(1, 2) == 0) return {{first, second}, 0};
    return {{second, first}, 1};
  }

  TokenRange tokens_;
  DataOptions options_;
  int32_t cls_token_id_ = 0, sep_token_id_ = 0, mask_token_id_ = 0;
  std::vector<std::string> token_strings_;
  // The candidates for random token replacement.
  std::vector<int32_t> replacement_ids_;
};

}  // namespace

ExampleList make_masked_lm_examples(const TokenRange& tokens, const DataOptions& options,
                                    const TokenizerCallbacks& tokenizer) {
  const int64_t special_token_count = options.sentence_order ? 3 : 2,
                length = options.length.value();
  if (length <= special_token_count) {
    throw UserError("data.length is {}; masking needs at least {}", length,
                    special_token_count + 1);
  }
  const auto masker = std::make_shared<const Masker>(tokens, options, tokenizer);
  ExampleList examples{.counts = {.document_count = tokens.get_stored_document_count(),
                                  .is_target_count_approximate = true}};
  for (int64_t index = 0; index < tokens.document_count(); ++index) {
    TokenSpan text = tokens.get_document(index);
    if (--text.size == 0) ++examples.counts.no_target_count;
    while (text.size > 0) {
      const int64_t size = masker->find_first_example_size(text, length - special_token_count);
      examples.add(text.offset, size, 0, size + special_token_count,
                   compute_masked_count(size, options));
      text = {text.offset + size, text.size - size};
    }
  }
  examples.write = std::bind_front(&Masker::write, masker);
  return examples;
}

}  // namespace tandem::data
