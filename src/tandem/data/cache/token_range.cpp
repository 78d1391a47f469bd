#include "tandem/data/cache/token_range.h"

#include <algorithm>
#include <format>
#include <ranges>

#include "tandem/data/cache/token_store.h"

namespace tandem::data {

TokenRange::TokenRange(std::shared_ptr<const TokenStore> store,
                       const std::vector<TokenSpan>& stored_spans)
    : store_(std::move(store)),
      begin_(stored_spans.empty() ? 0 : stored_spans[0].offset),
      end_(begin_) {
  const auto document_ends = store_->document_ends();
  std::vector<MappedSpan> spans;
  int64_t previous_document = -1;
  for (const TokenSpan token_span : stored_spans) {
    if (token_span.size == 0) continue;
    const int64_t first =
        std::ranges::upper_bound(document_ends, token_span.offset) - document_ends.begin();
    const int64_t last =
        std::ranges::lower_bound(document_ends, token_span.offset + token_span.size) -
        document_ends.begin();
    spans.push_back({token_span, end_, document_count_, first});
    end_ += token_span.size;
    document_count_ += last - first + 1;
    stored_document_count_ += last - std::max(first - 1, previous_document);
    previous_document = last;
  }
  spans_ = std::make_shared<const std::vector<MappedSpan>>(std::move(spans));
}

std::string TokenRange::compute_fingerprint() const {
  io::Hash hash;
  hash.add(store_->fingerprint());
  if (spans_->empty()) hash.add(std::format(" {} {}", begin_, end_));
  for (const MappedSpan& span : *spans_) {
    hash.add(std::format(" {} {}", span.stored.offset, span.stored.offset + span.stored.size));
  }
  return hash.to_hex();
}

void TokenRange::visit_stored(TokenSpan token_span, const auto& visit) const {
  if (token_span.size == 0) return;
  auto span =
      std::prev(std::ranges::upper_bound(*spans_, token_span.offset, {}, &MappedSpan::position));
  for (; token_span.size > 0; ++span) {
    const int64_t offset = token_span.offset - span->position;
    const int64_t size = std::min(token_span.size, span->stored.size - offset);
    visit(TokenSpan{span->stored.offset + offset, size});
    token_span = {token_span.offset + size, token_span.size - size};
  }
}

TokenRange TokenRange::select(std::span<const TokenSpan> token_spans) const {
  std::vector<TokenSpan> stored_spans;
  for (const TokenSpan token_span : token_spans) {
    visit_stored(token_span, [&](TokenSpan stored) { append_span(stored, stored_spans); });
  }
  return {store_, stored_spans};
}

TokenRange TokenRange::exclude(std::span<const TokenSpan> token_spans) const {
  if (token_spans.empty()) return *this;
  std::vector<TokenSpan> gaps;
  int64_t begin = begin_;
  for (const TokenSpan token_span : token_spans) {
    append_span({begin, token_span.offset - begin}, gaps);
    begin = token_span.offset + token_span.size;
  }
  append_span({begin, end_ - begin}, gaps);
  return select(gaps);
}

int64_t TokenRange::get_document_end(int64_t index) const {
  const MappedSpan& span =
      *std::prev(std::ranges::upper_bound(*spans_, index, {}, &MappedSpan::first_document));
  const int64_t stored_end =
      store_->document_ends()[span.first_stored_document + index - span.first_document];
  return span.position + std::min(stored_end - span.stored.offset, span.stored.size);
}

TokenSpan TokenRange::get_document(int64_t index) const {
  const int64_t begin = index == 0 ? begin_ : get_document_end(index - 1);
  return {begin, get_document_end(index) - begin};
}

int64_t TokenRange::find_document(int64_t position) const {
  return *std::ranges::partition_point(
      std::views::iota(int64_t{0}, document_count()),
      [&](int64_t index) { return get_document_end(index) <= position; });
}

int64_t TokenRange::get_text_end(int64_t document_index) const {
  return get_document_end(document_index) - begin_ - (document_index + 1);
}

void TokenRange::find_text_spans(int64_t begin, int64_t end,
                                 std::vector<TokenSpan>& token_spans) const {
  const auto document_indices = std::views::iota(int64_t{0}, document_count());
  int64_t document_index = *std::ranges::partition_point(
      document_indices, [&](int64_t index) { return get_text_end(index) <= begin; });
  for (; begin < end; ++document_index) {
    const int64_t span_end = std::min(get_text_end(document_index), end);
    append_span({begin_ + begin + document_index, span_end - begin}, token_spans);
    begin = span_end;
  }
}

void TokenRange::append(TokenSpan token_span, std::vector<int32_t>& ids) const {
  visit_stored(token_span,
               [&](TokenSpan stored) { store_->append_tokens(stored.offset, stored.size, ids); });
}

std::vector<int32_t> TokenRange::read(TokenSpan token_span) const {
  std::vector<int32_t> ids;
  append(token_span, ids);
  return ids;
}

void append_span(TokenSpan token_span, std::vector<TokenSpan>& token_spans) {
  if (!token_spans.empty() &&
      token_spans.back().offset + token_spans.back().size == token_span.offset) {
    token_spans.back().size += token_span.size;
  } else if (token_span.size > 0) {
    token_spans.push_back(token_span);
  }
}

}  // namespace tandem::data
