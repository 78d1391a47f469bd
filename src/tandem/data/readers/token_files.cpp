#include "tandem/data/readers/token_files.h"

#include <algorithm>
#include <cstring>

#include "tandem/core/error.h"
#include "tandem/data/readers/schema_reader.h"
#include "tandem/io/decompressing_reader.h"

namespace tandem::data {
namespace {

class TokenRecordTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    TokenizedBatch batch;
    while (batch.ids.size() < kTextBatchSize && (reader_ || !sources_.empty())) {
      if (!reader_) reader_.emplace(take_source(), options_);
      if (!reader_->next()) {
        reader_.reset();
        continue;
      }
      TokenRecord record = reader_->get_tokens();
      if (record.ids.empty()) {
        ++skipped_count_;
        continue;
      }
      validate_token_id(std::ranges::max(record.ids), tokenizer_, reader_->get_location());
      record.loss_mask.resize(record.ids.size(), 1);
      batch.add_document(record.ids);
      batch.add_document(record.loss_mask);
    }
    if (batch.document_ends.empty()) return std::nullopt;
    return make_encoded_batch(std::move(batch));
  }

 private:
  std::optional<SchemaReader> reader_;
};

// The ids of one `.bin` file, which are little-endian, as this machine's integers are.
class TokenStreamReader {
 public:
  TokenStreamReader(const Source& source, const TokenizerCallbacks& tokenizer)
      : name_(source.name()), input_(source.path, io::Compression::kNone), tokenizer_(tokenizer) {
    if (exists(io::Path(source.path).replace_extension(".idx"))) {
      throw UserError("{} has an .idx file, so it is in Megatron's format, which is not supported",
                      name_);
    }
    input_.append_to(bytes_, kHeaderSize);
    if (!read_header()) validate_id_size();
  }

  // Returns an empty vector at the end.
  std::vector<int32_t> read_block() {
    input_.append_to(bytes_, kTextBatchSize);
    if (bytes_.size() % id_size_ != 0) {
      throw UserError(
          "{}: the size is not a multiple of {} bytes, the size of an id; is it truncated?", name_,
          id_size_);
    }
    std::vector<int32_t> ids(bytes_.size() / id_size_);
    uint32_t max_id = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      const uint32_t id = id_size_ == 2 ? load<uint16_t>(i) : load<uint32_t>(i);
      max_id = std::max(max_id, id);
      ids[i] = static_cast<int32_t>(id);
    }
    validate_token_id(max_id, tokenizer_, std::format("{}, read as uint{}", name_, 8 * id_size_));
    bytes_.clear();
    return ids;
  }

 private:
  static constexpr size_t kHeaderSize = 1024;

  template <typename T>
  T load(size_t index) const {
    T value = 0;
    std::memcpy(&value, bytes_.data() + index * sizeof(T), sizeof(T));
    return value;
  }

  // llm.c's header is 256 int32 values, of which the first identifies the type of the ids.
  bool read_header() {
    constexpr uint32_t kUint16Magic = 20240520, kUint32Magic = 20240801;
    const uint32_t magic = bytes_.size() == kHeaderSize ? load<uint32_t>(0) : 0;
    if (magic != kUint16Magic && magic != kUint32Magic) return false;
    id_size_ = magic == kUint16Magic ? 2 : 4;
    bytes_.clear();
    return true;
  }

  // Wider integers would pass as valid ids with zeros between them.
  void validate_id_size() const {
    constexpr size_t kMinIdCount = 8;
    const size_t id_count = bytes_.size() / id_size_;
    for (size_t i = 1; i < id_count; i += 2) {
      if ((id_size_ == 2 ? load<uint16_t>(i) : load<uint32_t>(i)) != 0) return;
    }
    if (id_count < kMinIdCount) return;
    throw UserError(
        "{0}: every second uint{1} is 0, so the ids are wider integers; for this tokenizer, save "
        "them as uint{1}",
        name_, 8 * id_size_);
  }

  std::string name_;
  io::DecompressingReader input_;
  const TokenizerCallbacks& tokenizer_;
  size_t id_size_ = tokenizer_.vocab_size <= 1 << 16 ? 2 : 4;
  std::string bytes_;
};

class TokenStreamTokenizationSource final : public TokenizationSource {
 public:
  using TokenizationSource::TokenizationSource;

  std::optional<TextBatch> next() override {
    while (reader_ || !sources_.empty()) {
      if (!reader_) reader_.emplace(take_source(), tokenizer_);
      TokenizedBatch batch{reader_->read_block()};
      if (batch.ids.empty()) {
        reader_.reset();
        if (!std::exchange(in_document_, false)) continue;
        batch.end_document();
      }
      for (int64_t i = 0; i < std::ssize(batch.ids); ++i) {
        // llm.c also starts a file with the EOS token, where it ends no document.
        in_document_ = batch.ids[i] != tokenizer_.eos_token_id || !in_document_;
        if (!in_document_) batch.document_ends.push_back(i + 1);
      }
      return make_encoded_batch(std::move(batch));
    }
    return std::nullopt;
  }

 private:
  std::optional<TokenStreamReader> reader_;
  bool in_document_ = false;
};

}  // namespace

std::unique_ptr<TokenizationSource> make_token_record_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer) {
  return std::make_unique<TokenRecordTokenizationSource>(sources, options, tokenizer);
}

std::unique_ptr<TokenizationSource> make_token_stream_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer) {
  return std::make_unique<TokenStreamTokenizationSource>(sources, options, tokenizer);
}

void validate_token_id(int64_t id, const TokenizerCallbacks& tokenizer,
                       const std::string& location) {
  if (id < tokenizer.vocab_size) return;
  throw UserError(
      "{}: the id {} is outside the tokenizer's {} ids; use the tokenizer that made the file",
      location, id, tokenizer.vocab_size);
}

}  // namespace tandem::data
