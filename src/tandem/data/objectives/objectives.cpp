#include "tandem/data/objectives/objectives.h"

#include "tandem/data/objectives/images.h"
#include "tandem/data/sampling/concatenated_dataset.h"

namespace tandem::data {

std::shared_ptr<const SequenceDataset> build_dataset(const TokenRange& tokens,
                                                     TokenInput token_input,
                                                     const DataOptions& options,
                                                     const TokenizerCallbacks& tokenizer) {
  const auto pack = [&](ExampleList examples) {
    return pack_examples(std::move(examples), tokens.compute_fingerprint(), options);
  };
  switch (options.objective) {
    case Objective::kCompletion:
      return pack(make_completion_examples(tokens, options));
    case Objective::kChat:
      return pack(make_chat_examples(tokens, options));
    case Objective::kStory:
      return pack(make_story_examples(tokens, options));
    case Objective::kSpanCorruption:
      return pack(make_span_corruption_examples(tokens, options, tokenizer));
    case Objective::kPrefix:
      return pack(make_prefix_lm_examples(tokens, options, tokenizer));
    case Objective::kPairs:
      return pack(make_pair_examples(tokens, options));
    case Objective::kMasked:
      return pack(make_masked_lm_examples(tokens, options, tokenizer));
    case Objective::kCaptioned:
    case Objective::kPixels:
      return pack(make_image_examples(tokens, options, tokenizer));
    case Objective::kAuto:
    case Objective::kCausal:
      break;
  }
  if (token_input == TokenInput::kTfRecord)
    return pack(make_tfrecord_examples(tokens, options, tokenizer));
  if (token_input == TokenInput::kRecords) return pack(make_token_record_examples(tokens, options));
  return make_concatenated_dataset(tokens, options.length.value(), options.isolate_documents);
}

}  // namespace tandem::data
