#pragma once

#include <functional>

#include "tandem/data/readers/documents.h"

namespace tandem::data {

// Splits documents into chunks that can be encoded independently, so that no document has to fit in
// memory.
class DocumentChunker {
 public:
  // See TokenizerCallbacks::find_last_boundary.
  using BoundaryFinder = std::function<size_t(std::string_view)>;
  explicit DocumentChunker(BoundaryFinder find_last_boundary)
      : find_last_boundary_(std::move(find_last_boundary)) {}

  // Appends the reader's latest `part`, and returns a chunk if one is ready. The chunk is valid
  // until the next call. A part that ends a document always returns its last chunk, unless the
  // entire document is blank.
  std::optional<std::string_view> add(const DocumentReader::Part& part,
                                      const DocumentReader& reader);

 private:
  static constexpr size_t kChunkSize = 1 << 19;

  BoundaryFinder find_last_boundary_;
  std::string text_;
  size_t returned_size_ = 0, split_threshold_ = kChunkSize;
  bool is_blank_ = true;
};

}  // namespace tandem::data
