#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tandem/data/cache/token_store.h"
#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/sources/sources.h"
#include "tandem/distributed/collective_errors.h"

namespace tandem::data {

// The approximate size of a TextBatch, in bytes of text.
constexpr size_t kTextBatchSize = 1 << 19;

struct TokenizedBatch {
  void end_document() { document_ends.push_back(std::ssize(ids)); }
  void add_document(std::span<const int32_t> document) {
    ids.insert(ids.end(), document.begin(), document.end());
    end_document();
  }

  std::vector<int32_t> ids;
  // The indexes in `ids` at which documents end.
  std::vector<int64_t> document_ends;
};

// Reads a list of files in batches of text, which any thread can then tokenize.
class TokenizationSource {
 public:
  struct TextBatch {
    size_t byte_count;
    std::function<void(TokenizedBatch&)> encode;
  };

  TokenizationSource(std::span<const Source> sources, const DataOptions& options,
                     const TokenizerCallbacks& tokenizer)
      : sources_(sources), options_(options), tokenizer_(tokenizer) {}
  virtual ~TokenizationSource() = default;

  virtual std::optional<TextBatch> next() = 0;
  size_t get_remaining_file_count() const { return sources_.size(); }
  // The number of documents or records skipped so far.
  int64_t skipped_count() const { return skipped_count_; }

 protected:
  // For ids that need no encoding.
  static TextBatch make_encoded_batch(TokenizedBatch batch) {
    const size_t bytes = batch.ids.size() * sizeof(int32_t);
    return {bytes, [batch = std::move(batch)](TokenizedBatch& encoded) { encoded = batch; }};
  }

  const Source& take_source() { return std::exchange(sources_, sources_.subspan(1)).front(); }

  std::span<const Source> sources_;
  const DataOptions& options_;
  const TokenizerCallbacks& tokenizer_;
  int64_t skipped_count_ = 0;
};

// Every rank reads all batches and encodes its shard of them, on `omp_get_max_threads()` threads.
// Each rank with a non-null `writer` writes all batches in order.
void encode_all(TokenizationSource& source, const distributed::ProcessGroup& group,
                TokenStoreWriter* writer);

}  // namespace tandem::data
