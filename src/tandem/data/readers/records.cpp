#include "tandem/data/readers/records.h"

#include <algorithm>

#include "tandem/data/objectives/story/stories.h"
#include "tandem/data/objectives/story/story_files.h"
#include "tandem/data/objectives/story/story_preprocessing.h"
#include "tandem/data/readers/schema_reader.h"
#include "tandem/data/readers/token_files.h"

namespace tandem::data {
namespace {

struct TextRecord {
  std::string input, target;
  Format format;
};

void add_story(const TextRecord& record, StoryKind kind, const TokenizerCallbacks& tokenizer,
               TokenizedBatch& encoded) {
  const auto [prompt, story] =
      record.format == Format::kWritingPrompts
          ? encode_story(clean_writing_prompt(record.input),
                         split_writing_prompts_story(record.target), kind, tokenizer)
          : encode_story(trim(record.input),
                         split_paragraphs(record.target, record.format == Format::kWikiPlots
                                                             ? kPlotParagraphSeparator
                                                             : "\n\n"),
                         kind, tokenizer);
  encoded.add_document(prompt);
  encoded.add_document(story);
}

// The prompt is tokenized on its own, as in generation. The completion's ids are the remainder of
// the tokenized concatenation, so that a tokenizer with a prefix space adds none between them. If
// concatenation changes the prompt's ids, the completion is tokenized on its own too.
void add_input_and_target(const TextRecord& record, bool is_completion,
                          const TokenizerCallbacks& tokenizer, TokenizedBatch& encoded) {
  std::vector<int32_t> input, target;
  tokenizer.encode_with_bos(record.input, input);
  if (is_completion) tokenizer.encode_with_bos(record.input + record.target, target);
  if (target.size() > input.size() && std::equal(input.begin(), input.end(), target.begin())) {
    target.erase(target.begin(), target.begin() + std::ssize(input));
  } else {
    target.clear();
    tokenizer.encode(record.target, target);
  }
  // The EOS token after a prompt only delimits it in the store; one in the prompt's text is kept.
  is_completion ? input.push_back(tokenizer.eos_token_id) : tokenizer.append_eos(0, input);
  tokenizer.append_eos(0, target);
  encoded.add_document(input);
  encoded.add_document(target);
}

class RecordTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    std::vector<TextRecord> records;
    size_t bytes = 0;
    while (bytes < kTextBatchSize && (reader_ || story_reader_ || open_next_source())) {
      std::optional<TextPair> pair = read_pair();
      if (!pair) {
        reader_.reset();
        story_reader_.reset();
      } else if (is_blank(pair->target) ||
                 (format_ == Format::kWikiPlots && is_blank(pair->input))) {
        ++skipped_count_;
      } else {
        bytes += pair->input.size() + pair->target.size();
        records.push_back({std::move(pair->input), std::move(pair->target), format_});
      }
    }
    if (records.empty()) return std::nullopt;
    return TextBatch{bytes, [this, records = std::move(records)](TokenizedBatch& encoded) {
                       for (const TextRecord& record : records) encode_record(record, encoded);
                     }};
  }

 private:
  bool open_next_source() {
    if (sources_.empty()) return false;
    const Source& source = take_source();
    format_ = source.format;
    if (is_story_layout(format_)) {
      story_reader_ = open_story_reader(source, take_source());
    } else {
      reader_.emplace(source, options_);
    }
    return true;
  }

  std::optional<TextPair> read_pair() {
    if (reader_) return reader_->next() ? std::optional(reader_->get_pair()) : std::nullopt;
    const auto fields = story_reader_->next();
    if (!fields) return std::nullopt;
    return TextPair{std::string(fields->front()), std::string(fields->back())};
  }

  void encode_record(const TextRecord& record, TokenizedBatch& encoded) const {
    if (options_.objective == Objective::kStory) {
      add_story(record, options_.story, tokenizer_, encoded);
    } else {
      add_input_and_target(record, options_.objective == Objective::kCompletion, tokenizer_,
                           encoded);
    }
  }

  // At most one of the two is open.
  std::optional<SchemaReader> reader_;
  std::unique_ptr<RecordReader> story_reader_;
  Format format_ = Format::kAuto;
};

class TfRecordTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    TokenizedBatch batch;
    while (batch.ids.size() < kTextBatchSize && (reader_ || !sources_.empty())) {
      if (!reader_) reader_ = open_tfrecord_reader(take_source(), options_);
      const auto ids = reader_->next();
      if (!ids) {
        reader_.reset();
      } else if (ids->empty()) {
        ++skipped_count_;
      } else {
        validate_token_id(std::ranges::max(*ids), tokenizer_, reader_->get_location());
        batch.add_document(*ids);
      }
    }
    if (batch.document_ends.empty()) return std::nullopt;
    return make_encoded_batch(std::move(batch));
  }

 private:
  std::unique_ptr<TokenIdReader> reader_;
};

}  // namespace

std::vector<Field> get_record_fields(const DataOptions& options) {
  using enum Field::Kind;
  if (reads_images(options.objective)) {
    return {{options.input_field.value_or("caption"), "data.input_field", kText,
             options.objective == Objective::kPixels},
            {options.target_field.value_or("code"), "data.target_field", kIntegers}};
  }
  if (options.objective == Objective::kChat)
    return {{options.input_field.value_or("messages"), "data.input_field", kIntegers}};
  const bool is_pairs = options.objective == Objective::kPairs;
  // The other two objectives are named after their target.
  const std::string target = is_pairs ? "target" : get_objective_name(options.objective);
  return {{options.input_field.value_or(is_pairs ? "input" : "prompt"), "data.input_field"},
          {options.target_field.value_or(target), "data.target_field"}};
}

std::unique_ptr<TokenizationSource> make_record_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer) {
  return std::make_unique<RecordTokenizationSource>(sources, options, tokenizer);
}

std::unique_ptr<TokenizationSource> make_tfrecord_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer) {
  return std::make_unique<TfRecordTokenizationSource>(sources, options, tokenizer);
}

}  // namespace tandem::data
