#include "tandem/data/objectives/images.h"

#include <simdjson.h>

#include <algorithm>
#include <charconv>

#include "tandem/core/error.h"
#include "tandem/data/readers/records.h"

namespace tandem::data {
namespace {

using enum Field::Kind;

// Applies dalle-hivemind's filters, skipping those whose fields the record lacks.
bool passes_filters(std::span<const std::string_view> record) {
  const std::string_view caption = record[0], nsfw_label = record[2];
  const auto is_utf8_lead_byte = [](char c) { return (c & 0xC0) != 0x80; };
  if (std::ranges::count_if(caption, is_utf8_lead_byte) < 3) return false;
  if (!is_absent(nsfw_label) && nsfw_label != "UNLIKELY") return false;
  if (is_absent(record[3]) || is_absent(record[4])) return true;
  double dimensions[2] = {};
  for (const int i : {0, 1})
    std::from_chars(record[3 + i].begin(), record[3 + i].end(), dimensions[i]);
  return dimensions[0] > 0 && dimensions[1] > 0 &&
         std::ranges::max(dimensions) <= 2 * std::ranges::min(dimensions);
}

class ImageTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    std::vector<std::pair<std::string, std::vector<int32_t>>> records;
    size_t bytes = 0;
    while (bytes < kTextBatchSize && (reader_ || !sources_.empty())) {
      if (!reader_) reader_ = open_record_reader(take_source(), get_fields());
      const auto record = reader_->next();
      if (!record) {
        reader_.reset();
      } else if ((*record)[1].empty() || (is_captioned() && !passes_filters(*record))) {
        ++skipped_count_;
      } else {
        records.emplace_back(is_captioned() ? (*record)[0] : "", parse_codes((*record)[1]));
        bytes += (*record)[0].size() + (*record)[1].size();
      }
    }
    if (records.empty()) return std::nullopt;
    return TextBatch{bytes, [this, records = std::move(records)](TokenizedBatch& encoded) {
                       for (const auto& [caption, codes] : records) {
                         tokenizer_.encode(caption, encoded.ids);
                         encoded.ids.push_back(tokenizer_.eos_token_id);
                         encoded.end_document();
                         encoded.ids.insert(encoded.ids.end(), codes.begin(), codes.end());
                         encoded.end_document();
                       }
                     }};
  }

 private:
  bool is_captioned() const { return options_.objective == Objective::kCaptioned; }

  std::vector<Field> get_fields() const {
    std::vector<Field> fields = get_record_fields(options_);
    fields.insert(
        fields.end(),
        {Field{.name = "NSFW", .option = "", .kind = kText, .is_optional = true},
         Field{.name = "original_width", .option = "", .kind = kNumber, .is_optional = true},
         Field{.name = "original_height", .option = "", .kind = kNumber, .is_optional = true}});
    return fields;
  }

  std::vector<int32_t> parse_codes(std::string_view list) {
    std::vector<int32_t> codes;
    simdjson::dom::array values;
    if (parser_.parse(list.data(), list.size()).get(values) == simdjson::SUCCESS) {
      for (const simdjson::dom::element value : values) {
        int64_t id = 0;
        const bool is_valid =
            value.get(id) == simdjson::SUCCESS && id >= 0 && id < options_.image.vocab_size;
        codes.push_back(is_valid ? id : -1);
      }
    }
    if (std::ssize(codes) == options_.image.token_count && std::ranges::min(codes) >= 0)
      return codes;
    throw UserError(
        "{}: the code is not {} integers below {}; was it made by this model's image tokenizer?",
        reader_->get_location(), options_.image.token_count, options_.image.vocab_size);
  }

  std::unique_ptr<RecordReader> reader_;
  simdjson::dom::parser parser_;
};

}  // namespace

std::unique_ptr<TokenizationSource> make_image_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer) {
  return std::make_unique<ImageTokenizationSource>(sources, options, tokenizer);
}

void add_captioned_image(std::span<const int32_t> text, std::span<const int32_t> codes,
                         PackedSequence& sequence) {
  sequence.inputs.assign(text.begin(), text.end());
  sequence.inputs.insert(sequence.inputs.end(), codes.begin(), codes.end() - 1);
  sequence.targets.assign(text.size() - 1, kIgnoreIndex);
  sequence.targets.insert(sequence.targets.end(), codes.begin(), codes.end());
  sequence.labels.assign(text.begin() + 1, text.end());
  sequence.labels.resize(sequence.inputs.size(), kIgnoreIndex);
  sequence.token_types.assign(text.size(), 0);
  sequence.token_types.resize(sequence.inputs.size(), 1);
  sequence.segment_lengths = {static_cast<int32_t>(sequence.inputs.size())};
}

ExampleList make_image_examples(const TokenRange& tokens, const DataOptions& options,
                                const TokenizerCallbacks& tokenizer) {
  const int64_t length = options.length.value(),
                max_caption_length = length - options.image.token_count;
  const bool is_captioned = options.objective == Objective::kCaptioned;
  ExampleList examples;
  for (int64_t index = 0; index < tokens.document_count() / 2; ++index) {
    const int64_t caption_length = tokens.get_document(2 * index).size;
    examples.counts.record_count += 1;
    examples.counts.truncated_count += is_captioned && caption_length > max_caption_length ? 1 : 0;
    examples.add(index, std::min(caption_length, max_caption_length), 0, length,
                 options.image.token_count);
  }
  examples.write = [tokens, is_captioned, eos_token_id = tokenizer.eos_token_id](
                       const Example& example, RandomKey, PackedSequence& sequence) {
    const std::vector<int32_t> codes = tokens.read(tokens.get_document(2 * example.start + 1));
    if (!is_captioned) {
      sequence.inputs = sequence.targets = codes;
      sequence.segment_lengths = {static_cast<int32_t>(codes.size())};
      return;
    }
    std::vector<int32_t> text = {eos_token_id};
    tokens.append({tokens.get_document(2 * example.start).offset, example.size - 1}, text);
    text.push_back(eos_token_id);
    add_captioned_image(text, codes, sequence);
  };
  return examples;
}

}  // namespace tandem::data
