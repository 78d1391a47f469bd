// The objectives that derive an encoder input and a decoder target from plain text.
#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/data/objectives/objectives.h"
#include "tandem/data/objectives/span_corruption.h"
#include "tandem/data/objectives/synthetic.h"

namespace tandem::data {
namespace {

// Splits the text into chunks of 2 to `max_size` tokens, and calls `add(start, size)` for each.
DatasetCounts split_into_chunks(const TokenRange& tokens, int64_t max_size, bool isolate_documents,
                                const std::function<void(int64_t, int64_t)>& add) {
  DatasetCounts counts{.document_count = tokens.get_stored_document_count()};
  int64_t start = 0;
  const auto split_range = [&](int64_t remaining_count) {
    const int64_t end = start + remaining_count;
    counts.no_target_count += remaining_count < 2 ? 1 : 0;
    while (remaining_count >= 2) {
      // A final chunk of one token would have no target, so the previous chunk is shortened by one.
      const int64_t size = remaining_count == max_size + 1 && max_size > 2
                               ? max_size - 1
                               : std::min(remaining_count, max_size);
      add(end - remaining_count, size);
      remaining_count -= size;
    }
    start = end;
  };
  if (isolate_documents) {
    for (int64_t i = 0; i < tokens.document_count(); ++i)
      split_range(tokens.get_document(i).size - 1);
  } else {
    split_range(tokens.get_text_size());
  }
  return counts;
}

std::vector<int32_t> read_text(const TokenRange& tokens, const Example& example) {
  std::vector<TokenSpan> spans;
  tokens.find_text_spans(example.start, example.start + example.size, spans);
  std::vector<int32_t> ids;
  for (const TokenSpan span : spans) tokens.append(span, ids);
  return ids;
}

// Returns `span_count` positive lengths that sum to `total`, sampled uniformly from all such
// partitions.
std::vector<int64_t> sample_span_lengths(int64_t total, int64_t span_count, RandomKey key) {
  std::vector<int64_t> lengths = {1};
  for (int64_t gap_count = total - 1; gap_count > 0; --gap_count) {
    if (std::cmp_less(key.uniform_int(gap_count, gap_count), span_count - std::ssize(lengths)))
      lengths.push_back(0);
    ++lengths.back();
  }
  return lengths;
}

}  // namespace

ExampleList make_span_corruption_examples(const TokenRange& tokens, const DataOptions& options,
                                          const TokenizerCallbacks& tokenizer) {
  std::vector<int32_t> sentinel_ids = get_required_token_ids(options, tokenizer);
  std::ranges::reverse(sentinel_ids);
  ExampleList examples;
  examples.counts += split_into_chunks(tokens, find_max_span_corruption(options).token_count,
                                       options.isolate_documents, [&](int64_t start, int64_t size) {
                                         const SpanCorruptionCounts corruption(size, options);
                                         examples.add(start, size, corruption.get_source_length(),
                                                      corruption.get_target_length(),
                                                      corruption.get_target_length());
                                       });
  examples.write = [tokens, options, sentinel_ids, eos_token_id = tokenizer.eos_token_id](
                       const Example& example, RandomKey noise_key, PackedSequence& sequence) {
    const std::vector<int32_t> text = read_text(tokens, example);
    const auto [size, masked_count, span_count] = SpanCorruptionCounts(example.size, options);
    const auto unmasked_lengths =
        sample_span_lengths(size - masked_count, span_count, noise_key / "kept");
    const auto masked_lengths = sample_span_lengths(masked_count, span_count, noise_key / "lost");
    std::vector<int32_t> source, target;
    auto next = text.begin();
    for (int64_t span_index = 0; span_index < span_count; ++span_index) {
      source.insert(source.end(), next, next + unmasked_lengths[span_index]);
      next += unmasked_lengths[span_index];
      source.push_back(sentinel_ids[span_index]);
      target.push_back(sentinel_ids[span_index]);
      target.insert(target.end(), next, next + masked_lengths[span_index]);
      next += masked_lengths[span_index];
    }
    source.push_back(eos_token_id);
    target.push_back(eos_token_id);
    add_source_and_target(source, target, options.decoder_start_token_id, sequence);
  };
  return examples;
}

ExampleList make_prefix_lm_examples(const TokenRange& tokens, const DataOptions& options,
                                    const TokenizerCallbacks& tokenizer) {
  const int64_t length = options.length.value(),
                max_target_length = get_max_decoder_length(options);
  if (length < 3) throw UserError("data.length is {}; prefix_lm needs at least 3", length);
  ExampleList examples;
  examples.counts.is_target_count_approximate = true;
  // The source and the target each have at least one token of the text, and the EOS token.
  examples.counts += split_into_chunks(
      tokens, length - 1, /*isolate_documents=*/true, [&](int64_t start, int64_t size) {
        const int64_t max_target_count = std::min(size, max_target_length);
        examples.add(start, size, size, max_target_count, (2 + max_target_count) / 2);
      });
  examples.write = [tokens, start = options.decoder_start_token_id,
                    eos_token_id = tokenizer.eos_token_id](
                       const Example& example, RandomKey noise_key, PackedSequence& sequence) {
    std::vector<int32_t> source = read_text(tokens, example);
    const auto target_size =
        static_cast<int64_t>(1 + noise_key.uniform_int(0, example.input_length - 1));
    std::vector<int32_t> target(source.end() - target_size, source.end());
    source.resize(source.size() - target_size);
    source.push_back(eos_token_id);
    target.push_back(eos_token_id);
    add_source_and_target(source, target, start, sequence);
  };
  return examples;
}

}  // namespace tandem::data
