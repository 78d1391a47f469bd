#include "tandem/data/cache/document_chunker.h"

#include <utility>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::data {

std::optional<std::string_view> DocumentChunker::add(const DocumentReader::Part& part,
                                                     const DocumentReader& reader) {
  constexpr size_t kMaxWordSize = 16 << 20;
  text_.erase(0, std::exchange(returned_size_, 0)) += part.text;
  is_blank_ = is_blank_ && is_blank(part.text);
  if (part.ends_document) {
    returned_size_ = text_.size();
    split_threshold_ = kChunkSize;
    return std::exchange(is_blank_, true) ? std::nullopt : std::optional<std::string_view>(text_);
  }
  if (text_.size() < split_threshold_) return std::nullopt;
  returned_size_ = is_blank_ ? 0 : find_last_boundary_(text_);
  if (returned_size_ == 0 && text_.size() >= kMaxWordSize) {
    throw UserError("{}: a single word or run of whitespace is over {}; break it up",
                    reader.get_location(), format_bytes(kMaxWordSize));
  }
  split_threshold_ = returned_size_ > 0 ? kChunkSize : 2 * split_threshold_;
  return returned_size_ > 0 ? std::optional(std::string_view(text_).substr(0, returned_size_))
                            : std::nullopt;
}

}  // namespace tandem::data
