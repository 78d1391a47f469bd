#include <algorithm>

#include "tandem/data/objectives/objectives.h"
#include "tandem/data/objectives/synthetic.h"

namespace tandem::data {
namespace {

// `input` and `target` both include their EOS token.
struct EncodedRecord {
  EncodedRecord(const TokenRange& tokens, int64_t index)
      : input(tokens.get_document(2 * index)), target(tokens.get_document(2 * index + 1)) {}

  // Excludes the input's EOS token, unless the prompt would otherwise be empty.
  TokenSpan get_prompt_span() const { return {input.offset, std::max<int64_t>(1, input.size - 1)}; }

  TokenSpan input, target;
};

// Applies the overflow policy and updates `counts`. Returns whether the record is kept.
// `record_length` is the sequence length that the record needs, or 0 if it may be split.
bool apply_overflow_policy(bool fits, int64_t record_length, int64_t target_count,
                           const DataOptions& options, DatasetCounts& counts) {
  counts.unsplit_count += record_length > 0 ? 1 : 0;
  counts.too_long_count += fits ? 0 : 1;
  counts.max_record_length = std::max(counts.max_record_length, record_length);
  counts.total_record_length += record_length;
  const bool is_dropped = !fits && options.overflow_policy == OverflowPolicy::kDrop;
  if (is_dropped || target_count <= 0) {
    ++(is_dropped ? counts.dropped_too_long_count : counts.no_target_count);
    return false;
  }
  counts.record_count += 1;
  counts.truncated_count += fits ? 0 : 1;
  return true;
}

// Appends a segment of `ids`, in which a target is in the loss only if its entry in `loss_mask`
// is 1.
void add_masked_segment(const TokenRange& tokens, TokenSpan ids, int64_t loss_mask_offset,
                        PackedSequence& sequence) {
  auto target_index = std::ssize(sequence.targets);
  add_causal_segment(tokens.read(ids), sequence);
  for (const int32_t is_trained : tokens.read({loss_mask_offset + 1, ids.size - 1})) {
    if (is_trained == 0) sequence.targets[target_index] = kIgnoreIndex;
    ++target_index;
  }
}

// Adds an example that ends with the last target that fits. Its `start` is `example_start`.
void add_masked_example(int64_t example_start, std::vector<int32_t> loss_mask,
                        const DataOptions& options, ExampleList& examples) {
  const auto remove_trailing_zeros = [&] {
    while (!loss_mask.empty() && loss_mask.back() == 0) loss_mask.pop_back();
  };
  // Nothing predicts the first token.
  loss_mask[0] = 0;
  remove_trailing_zeros();
  const int64_t record_length = std::max<int64_t>(0, std::ssize(loss_mask) - 1);
  const bool fits = record_length <= options.length.value();
  if (!fits) loss_mask.resize(options.length.value() + 1);
  remove_trailing_zeros();
  const int64_t target_count = std::ranges::count(loss_mask, 1);
  if (apply_overflow_policy(fits, record_length, target_count, options, examples.counts)) {
    examples.add(example_start, std::ssize(loss_mask), 0, std::ssize(loss_mask) - 1, target_count);
  }
}

// Adds as many examples as it takes to predict each of the record's ids but the first.
void add_split_examples(TokenSpan record, const DataOptions& options, ExampleList& examples) {
  const int64_t length = options.length.value(), target_count = record.size - 1;
  if (!apply_overflow_policy(/*fits=*/true, /*record_length=*/0, target_count, options,
                             examples.counts))
    return;
  for (int64_t offset = 0; offset < target_count; offset += length) {
    const int64_t input_count = std::min(length, target_count - offset);
    examples.add(record.offset + offset, input_count + 1, 0, input_count, input_count);
  }
}

}  // namespace

ExampleList make_completion_examples(const TokenRange& tokens, const DataOptions& options) {
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count() / 2; ++index) {
    const EncodedRecord record(tokens, index);
    const int64_t prompt_length = record.get_prompt_span().size;
    const int64_t target_count =
        std::min(record.target.size, options.length.value() + 1 - prompt_length);
    if (apply_overflow_policy(target_count == record.target.size,
                              prompt_length + record.target.size - 1, target_count, options,
                              examples.counts)) {
      examples.add(index, target_count, 0, prompt_length + target_count - 1, target_count);
    }
  }
  examples.write = [tokens](const Example& example, RandomKey, PackedSequence& sequence) {
    const EncodedRecord record(tokens, example.start);
    std::vector<int32_t> ids = tokens.read(record.get_prompt_span());
    tokens.append({record.target.offset, example.size}, ids);
    add_causal_segment(ids, sequence);
    std::fill(sequence.targets.end() - example.input_length, sequence.targets.end() - example.size,
              kIgnoreIndex);
  };
  return examples;
}

// The second document is the loss mask of the first.
ExampleList make_chat_examples(const TokenRange& tokens, const DataOptions& options) {
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count() / 2; ++index) {
    add_masked_example(index, tokens.read(EncodedRecord(tokens, index).target), options, examples);
  }
  examples.write = [tokens](const Example& example, RandomKey, PackedSequence& sequence) {
    const EncodedRecord record(tokens, example.start);
    add_masked_segment(tokens, {record.input.offset, example.size}, record.target.offset, sequence);
  };
  return examples;
}

// A record with masked targets is one example, like a conversation. Any other is split as needed.
ExampleList make_token_record_examples(const TokenRange& tokens, const DataOptions& options) {
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count() / 2; ++index) {
    const EncodedRecord record(tokens, index);
    std::vector<int32_t> loss_mask = tokens.read(record.target);
    if (std::find(loss_mask.begin() + 1, loss_mask.end(), 0) != loss_mask.end()) {
      add_masked_example(record.input.offset, std::move(loss_mask), options, examples);
    } else {
      add_split_examples(record.input, options, examples);
    }
  }
  examples.write = [tokens](const Example& example, RandomKey, PackedSequence& sequence) {
    // The loss mask follows the ids, and is as long.
    const int64_t record_length = tokens.get_document(tokens.find_document(example.start)).size;
    add_masked_segment(tokens, {example.start, example.size}, example.start + record_length,
                       sequence);
  };
  return examples;
}

ExampleList make_story_examples(const TokenRange& tokens, const DataOptions& options) {
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count() / 2; ++index) {
    const EncodedRecord record(tokens, index);
    const int64_t input_count = record.input.size + record.target.size - 1;
    const int64_t kept_count = std::min(input_count, options.length.value());
    if (apply_overflow_policy(kept_count == input_count, input_count, kept_count, options,
                              examples.counts)) {
      examples.add(record.input.offset, kept_count + 1, 0, kept_count, kept_count);
    }
  }
  examples.write = [tokens](const Example& example, RandomKey, PackedSequence& sequence) {
    add_causal_segment(tokens.read({example.start, example.size}), sequence);
  };
  return examples;
}

ExampleList make_pair_examples(const TokenRange& tokens, const DataOptions& options) {
  const int64_t target_length = get_max_decoder_length(options);
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count() / 2; ++index) {
    const EncodedRecord record(tokens, index);
    const int64_t source = std::min(record.input.size, options.length.value());
    const int64_t target = std::min(record.target.size, target_length);
    if (apply_overflow_policy(
            source == record.input.size && target == record.target.size,
            std::max(record.input.size, options.target_length ? 0 : record.target.size), target,
            options, examples.counts)) {
      examples.add(index, target, source, target, target);
    }
  }
  examples.write = [tokens, decoder_start_token_id = options.decoder_start_token_id](
                       const Example& example, RandomKey, PackedSequence& sequence) {
    const EncodedRecord record(tokens, example.start);
    // A truncated input keeps its EOS token. A truncated target does not, since the text does not
    // end there.
    std::vector<int32_t> source = tokens.read({record.input.offset, example.source_length - 1});
    tokens.append({record.target.offset - 1, 1}, source);
    add_source_and_target(source, tokens.read({record.target.offset, example.size}),
                          decoder_start_token_id, sequence);
  };
  return examples;
}

ExampleList make_tfrecord_examples(const TokenRange& tokens, const DataOptions& options,
                                   const TokenizerCallbacks& tokenizer) {
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count(); ++index) {
    add_split_examples(tokens.get_document(index), options, examples);
  }
  examples.write = [tokens, isolate_documents = options.isolate_documents,
                    eos_token_id = tokenizer.eos_token_id](const Example& example, RandomKey,
                                                           PackedSequence& sequence) {
    const std::vector<int32_t> ids = tokens.read({example.start, example.size});
    for (auto first = ids.begin(), last = first; last + 1 != ids.end(); ++last) {
      const bool ends_segment =
          last + 2 == ids.end() || (isolate_documents && *last == eos_token_id);
      if (!ends_segment) continue;
      add_causal_segment({first, last + 2}, sequence);
      first = last + 1;
    }
  };
  return examples;
}

}  // namespace tandem::data
