#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace tandem::data {

class TokenStore;

// `size` tokens starting at `offset`.
struct TokenSpan {
  int64_t offset, size;
};

// The concatenation of one or more spans of a token store. Positions start at the first span's
// offset in the store, and the end of a span ends a document. The "text" is all but the last token
// of each document, which is the EOS token unless the span ends before it.
class TokenRange {
 public:
  // Covers the stored tokens [begin, end).
  TokenRange(std::shared_ptr<const TokenStore> store, int64_t begin, int64_t end)
      : TokenRange(std::move(store), {{begin, end - begin}}) {}

  std::string compute_fingerprint() const;

  // The tokens inside, or outside, `token_spans`, which must be sorted and disjoint.
  TokenRange select(std::span<const TokenSpan> token_spans) const;
  TokenRange exclude(std::span<const TokenSpan> token_spans) const;

  TokenSpan get_full_span() const { return {begin_, end_ - begin_}; }
  int64_t document_count() const { return document_count_; }
  // Counts a stored document once, even if it is in several spans.
  int64_t get_stored_document_count() const { return stored_document_count_; }
  // Includes the document's last token.
  TokenSpan get_document(int64_t index) const;
  // The index of the document that contains `position`.
  int64_t find_document(int64_t position) const;

  int64_t get_text_size() const {
    return document_count() == 0 ? 0 : get_text_end(document_count() - 1);
  }
  // Appends the spans that make up [begin, end) of the text, merging adjacent ones.
  void find_text_spans(int64_t begin, int64_t end, std::vector<TokenSpan>& token_spans) const;

  void append(TokenSpan token_span, std::vector<int32_t>& ids) const;
  std::vector<int32_t> read(TokenSpan token_span) const;

 private:
  struct MappedSpan {
    TokenSpan stored;
    int64_t position;
    // The index of its first document, in this range and in the store.
    int64_t first_document, first_stored_document;
  };

  TokenRange(std::shared_ptr<const TokenStore> store, const std::vector<TokenSpan>& stored_spans);

  // Calls `visit` with each contiguous range of stored tokens that makes up `token_span`.
  void visit_stored(TokenSpan token_span, const auto& visit) const;
  int64_t get_document_end(int64_t index) const;
  int64_t get_text_end(int64_t document_index) const;

  std::shared_ptr<const TokenStore> store_;
  std::shared_ptr<const std::vector<MappedSpan>> spans_;
  int64_t begin_, end_;
  int64_t document_count_ = 0, stored_document_count_ = 0;
};

// Appends `token_span`, or extends the last span if the two are adjacent.
void append_span(TokenSpan token_span, std::vector<TokenSpan>& token_spans);

}  // namespace tandem::data
