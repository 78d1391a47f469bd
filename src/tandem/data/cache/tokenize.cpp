#include "tandem/data/cache/tokenize.h"

#include <utility>

#include "tandem/data/cache/document_chunker.h"
#include "tandem/data/objectives/chat.h"
#include "tandem/data/objectives/images.h"
#include "tandem/data/readers/detection.h"
#include "tandem/data/readers/records.h"
#include "tandem/data/readers/token_files.h"

namespace tandem::data {
namespace {

// The concatenated text of several documents. The first and the last may be chunks of longer
// documents.
struct DocumentBatch {
  std::string text;
  std::vector<size_t> document_ends;
  bool continues_document;  // whether `text` starts inside a document
};

void encode_documents(const DocumentBatch& batch, const TokenizerCallbacks& tokenizer,
                      TokenizedBatch& encoded) {
  const std::string_view text = batch.text;
  size_t start = 0;
  bool continues_document = batch.continues_document;
  const auto encode_part = [&](std::string_view part) {
    std::exchange(continues_document, false) ? tokenizer.encode(part, encoded.ids)
                                             : tokenizer.encode_with_bos(part, encoded.ids);
  };
  for (const size_t end : batch.document_ends) {
    const size_t text_start = encoded.ids.size();
    encode_part(text.substr(start, end - start));
    tokenizer.append_eos(text_start, encoded.ids);
    encoded.end_document();
    start = end;
  }
  if (start < text.size()) encode_part(text.substr(start));
}

class DocumentTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    DocumentBatch batch{.continues_document = in_document_};
    while (batch.text.size() < kTextBatchSize) {
      const auto part = read_next_part();
      if (!part) break;
      const auto chunk = chunker_.add(*part, *reader_);
      if (!chunk) {
        skipped_count_ += part->ends_document ? 1 : 0;
        continue;
      }
      batch.text += *chunk;
      in_document_ = !part->ends_document;
      if (in_document_) break;
      batch.document_ends.push_back(batch.text.size());
    }
    if (batch.text.empty() && batch.document_ends.empty()) return std::nullopt;
    const size_t bytes = batch.text.size();
    return TextBatch{bytes, [this, batch = std::move(batch)](TokenizedBatch& encoded) {
                       encode_documents(batch, tokenizer_, encoded);
                     }};
  }

 private:
  std::optional<DocumentReader::Part> read_next_part() {
    auto part = reader_ ? reader_->next() : std::nullopt;
    while (!part && !sources_.empty()) {
      reader_ = open_document_reader(take_source(), options_);
      part = reader_->next();
    }
    return part;
  }

  std::unique_ptr<DocumentReader> reader_;
  bool in_document_ = false;
  DocumentChunker chunker_{tokenizer_.find_last_boundary};
};

}  // namespace

TokenInput detect_token_input(std::span<const Source> sources, const DataOptions& options) {
  if (sources.front().format == Format::kTfRecord) return TokenInput::kTfRecord;
  if (sources.front().format == Format::kBin) return TokenInput::kStream;
  if (options.objective != Objective::kAuto && options.objective != Objective::kCausal)
    return TokenInput::kNone;
  const auto detected = detect_schema(sources, options);
  return detected && detected->schema == Schema::kTokens ? TokenInput::kRecords : TokenInput::kNone;
}

int64_t tokenize(std::span<const Source> sources, const DataOptions& options,
                 const TokenizerCallbacks& tokenizer, const distributed::ProcessGroup& group,
                 TokenStoreWriter* writer) {
  const TokenInput token_input = detect_token_input(sources, options);
  std::unique_ptr<TokenizationSource> tokenization_source;
  if (reads_images(options.objective)) {
    tokenization_source = make_image_tokenization_source(sources, options, tokenizer);
  } else if (options.objective == Objective::kChat) {
    tokenization_source = make_chat_tokenization_source(sources, options, tokenizer);
  } else if (reads_records(options.objective)) {
    tokenization_source = make_record_tokenization_source(sources, options, tokenizer);
  } else if (token_input == TokenInput::kTfRecord) {
    tokenization_source = make_tfrecord_tokenization_source(sources, options, tokenizer);
  } else if (token_input == TokenInput::kRecords) {
    tokenization_source = make_token_record_tokenization_source(sources, options, tokenizer);
  } else if (token_input == TokenInput::kStream) {
    tokenization_source = make_token_stream_tokenization_source(sources, options, tokenizer);
  } else {
    tokenization_source = std::make_unique<DocumentTokenizationSource>(sources, options, tokenizer);
  }
  encode_all(*tokenization_source, group, writer);
  return tokenization_source->skipped_count();
}

}  // namespace tandem::data
