#pragma once

#include <cstdint>

#include "tandem/data/readers/schema.h"

namespace tandem::data {

struct TextPair {
  std::string input, target;
};

struct TokenRecord {
  std::vector<int32_t> ids;
  // For each id, 1 if it is in the loss, else 0. Empty if the record has no labels or mask.
  std::vector<int32_t> loss_mask;
};

// Reads a file's records in the form that an objective needs. Each `get_` function for the current
// record throws UserError if `options.objective` cannot train on its schema, or if a field that
// could carry training content would be discarded.
class SchemaReader {
 public:
  // `options` must outlive the reader.
  SchemaReader(const Source& source, const DataOptions& options)
      : options_(options), record_(source, make_schema_filter(options)) {}

  // Advances to the next record and recognizes it. Returns false at the end.
  bool next();

  Schema get_schema() const { return match_.schema; }
  std::string get_location() const { return record_.get_location(); }
  // The fields that are regarded as metadata.
  Strings get_ignored_fields() const;

  // Valid until the next record.
  std::string_view get_document();
  TextPair get_pair();
  tokenizer::Conversation get_conversation();
  TokenRecord get_tokens();

 private:
  void validate_objective() const;
  // Marks an optional field as used. Returns null if it is absent or empty.
  const Cell* use_field(std::string_view name);
  std::string_view use_text(std::string_view name);
  std::string get_input_text();
  std::string_view get_target_text() const;
  tokenizer::Conversation get_turns(const Cell& cell, const char* role) const;
  std::vector<int64_t> get_integers(const Cell& cell,
                                    std::optional<size_t> expected_size = {}) const;
  // `used_texts` is all that the record contributes to training; its last element is the target.
  void validate_unused_fields(std::span<const std::string_view> used_texts) const;

  const DataOptions& options_;
  RecordFields record_;
  SchemaMatch match_{};
  std::vector<const Cell*> used_cells_;
};

}  // namespace tandem::data
