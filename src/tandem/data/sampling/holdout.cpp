#include "tandem/data/sampling/holdout.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "tandem/data/sampling/permutation.h"
#include "tandem/io/hash.h"

namespace tandem::data {
namespace {

// These determine the holdout, so changing them breaks resumption of stored runs.
constexpr double kDefaultHoldoutFraction = 0.05;
constexpr int64_t kMaxDefaultHoldoutTokens = 1 << 18;
constexpr int64_t kHoldoutChunkCount = 16, kMinHoldoutChunkSize = 1024;
// Not `train.seed`: runs that differ only in their seed have comparable validation losses.
constexpr RandomKey kHoldoutKey = RandomKey() / "holdout";

int64_t get_span_end(TokenSpan span) { return span.offset + span.size; }

// The records of a range, or its documents if it has no records.
class HoldoutUnits {
 public:
  HoldoutUnits(const TokenRange& tokens, int64_t documents_per_record)
      : tokens_(tokens), documents_per_unit_(std::max<int64_t>(1, documents_per_record)) {}

  int64_t size() const { return tokens_.document_count() / documents_per_unit_; }

  TokenSpan operator[](int64_t index) const {
    const TokenSpan first = tokens_.get_document(index * documents_per_unit_);
    if (documents_per_unit_ == 1) return first;
    return {
        first.offset,
        get_span_end(tokens_.get_document((index + 1) * documents_per_unit_ - 1)) - first.offset};
  }

  // The index of the unit that contains `position`.
  int64_t find(int64_t position) const {
    return tokens_.find_document(position) / documents_per_unit_;
  }

  // Hashes only the unit's first and last tokens, so that the cost does not grow with its size.
  std::string compute_hash(TokenSpan unit) const {
    const int64_t size = std::min<int64_t>(unit.size, 4096);
    std::vector<int32_t> ids = tokens_.read({unit.offset, size});
    if (size < unit.size) tokens_.append({get_span_end(unit) - size, size}, ids);
    return io::Hash()
        .add({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)})
        .to_hex();
  }

 private:
  const TokenRange& tokens_;
  int64_t documents_per_unit_;
};

// Sorts the spans, and merges those that are adjacent or overlap.
std::vector<TokenSpan> merge_spans(std::vector<TokenSpan> spans) {
  std::ranges::sort(spans, {}, &TokenSpan::offset);
  std::vector<TokenSpan> merged;
  for (const TokenSpan span : spans) {
    const int64_t begin =
        merged.empty() ? span.offset : std::max(span.offset, get_span_end(merged.back()));
    if (begin < get_span_end(span)) append_span({begin, get_span_end(span) - begin}, merged);
  }
  return merged;
}

// The rule of `data.version: 1`: the last `size` tokens, moved to a nearby boundary.
std::vector<TokenSpan> select_tail(const TokenRange& tokens, int64_t documents_per_record,
                                   int64_t size) {
  const HoldoutUnits units(tokens, documents_per_record);
  const int64_t begin = tokens.get_full_span().offset, end = get_span_end(tokens.get_full_span()),
                split_offset = end - size;
  const TokenSpan unit = units[units.find(split_offset - 1)];
  const int64_t unit_begin = unit.offset, unit_end = get_span_end(unit);
  const bool is_earlier = split_offset - unit_begin < unit_end - split_offset ||
                          (documents_per_record > 0 && unit_end == end);
  const int64_t nearest_boundary = unit_begin > begin && is_earlier ? unit_begin : unit_end;
  // Do not split a document if moving to its boundary changes the size by at most half.
  const int64_t start =
      documents_per_record > 0 || 2 * std::abs(nearest_boundary - split_offset) <= size
          ? nearest_boundary
          : split_offset;
  return merge_spans({{start, end - start}});
}

std::vector<TokenSpan> select_sample(const TokenRange& tokens, int64_t documents_per_record,
                                     int64_t size) {
  const HoldoutUnits units(tokens, documents_per_record);
  const auto is_chunked = [&](TokenSpan unit) {
    return documents_per_record == 0 && 2 * unit.size > 3 * size;
  };
  const int64_t chunk_size =
      std::max(size / kHoldoutChunkCount, std::min(size, kMinHoldoutChunkSize));
  std::vector<TokenSpan> chunks;
  for (int64_t index = 0; documents_per_record == 0 && index < units.size(); ++index) {
    const TokenSpan unit = units[index];
    if (!is_chunked(unit)) continue;
    const int64_t count = unit.size / chunk_size, base_size = unit.size / count,
                  remainder = unit.size % count;
    for (int64_t i = 0; i < count; ++i) {
      chunks.push_back({unit.offset + i * base_size + std::min(i, remainder),
                        base_size + (i < remainder ? 1 : 0)});
    }
  }

  // Candidates are the units and then the chunks. Each is selected if it brings `sample_size`
  // closer to `size`.
  const int64_t candidate_count = units.size() + std::ssize(chunks);
  std::vector<TokenSpan> sample;
  std::optional<TokenSpan> smallest_rejected;
  int64_t sample_size = 0;
  for (int64_t i = 0; i < candidate_count; ++i) {
    const int64_t index = permute(i, candidate_count, kHoldoutKey);
    const TokenSpan span = index < units.size() ? units[index] : chunks[index - units.size()];
    if (index < units.size() && is_chunked(span)) continue;
    if (2 * (size - sample_size) >= span.size) {
      sample.push_back(span);
      sample_size += span.size;
    } else if (4 * sample_size >= 3 * size) {
      break;
    } else if (!smallest_rejected || span.size < smallest_rejected->size) {
      smallest_rejected = span;
    }
  }
  if (sample.empty()) {
    sample = {smallest_rejected.value()};
    sample_size = sample[0].size;
  }
  return sample_size < tokens.get_full_span().size ? merge_spans(std::move(sample))
                                                   : std::vector<TokenSpan>();
}

}  // namespace

double get_holdout_fraction(const DataOptions& options) {
  const bool uses_default = options.use_default_holdout.value_or(options.validation.empty());
  return options.holdout.value_or(uses_default ? kDefaultHoldoutFraction : 0);
}

std::vector<TokenSpan> select_holdout(const TokenRange& tokens, int64_t documents_per_record,
                                      const DataOptions& options) {
  const int64_t count = tokens.get_full_span().size;
  // Each part needs an input and its target.
  if (count < 4) return {};
  int64_t size =
      std::clamp<int64_t>(std::llround(get_holdout_fraction(options) * count), 2, count - 2);
  if (!options.holdout) size = std::min(size, kMaxDefaultHoldoutTokens);
  return (options.is_legacy() ? select_tail : select_sample)(tokens, documents_per_record, size);
}

void HoldoutIndex::add(const std::string& set_name, const TokenRange& tokens,
                       int64_t documents_per_record, std::span<const TokenSpan> holdout) {
  const HoldoutUnits units(tokens, documents_per_record);
  for (const TokenSpan span : holdout) {
    for (int64_t begin = span.offset, index = units.find(begin); begin < get_span_end(span);
         ++index) {
      const TokenSpan unit = units[index];
      const int64_t end = std::min(get_span_end(span), get_span_end(unit));
      entries_[unit.size].emplace(units.compute_hash(unit),
                                  Entry{set_name, {begin - unit.offset, end - begin}});
      begin = end;
    }
  }
}

TokenRange HoldoutIndex::exclude_holdouts(const std::string& set_name, const TokenRange& tokens,
                                          int64_t documents_per_record,
                                          std::vector<TokenSpan> local_holdout) const {
  std::vector<TokenSpan> excluded = std::move(local_holdout);
  const HoldoutUnits units(tokens, documents_per_record);
  for (int64_t index = 0; !entries_.empty() && index < units.size(); ++index) {
    const TokenSpan unit = units[index];
    const auto same_size = entries_.find(unit.size);
    if (same_size == entries_.end()) continue;
    const auto [first, last] = same_size->second.equal_range(units.compute_hash(unit));
    for (const auto& [hash, entry] : std::ranges::subrange(first, last)) {
      if (entry.set_name == set_name) continue;
      excluded.push_back({unit.offset + entry.span.offset, entry.span.size});
      if (entry.span.size == unit.size) break;
    }
  }
  return tokens.exclude(merge_spans(std::move(excluded)));
}

}  // namespace tandem::data
