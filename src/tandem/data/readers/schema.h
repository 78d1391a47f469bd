// The layouts of training records, which are recognized by their fields.
#pragma once

#include <string_view>
#include <vector>

#include "tandem/data/readers/record_fields.h"

namespace tandem::data {

enum class Schema {
  kText,               // text
  kTokens,             // input_ids, and optionally labels
  kCompletion,         // prompt and completion, or input and target, as text
  kStory,              // prompt and story
  kAlpaca,             // instruction, optionally input, and output
  kMessages,           // OpenAI's messages
  kShareGpt,           // conversations
  kMessageCompletion,  // prompt and completion, as lists of messages
};

// For messages: "ShareGPT conversations".
std::string_view get_schema_name(Schema schema);

// The objectives that can train on the schema, in order of preference.
const std::vector<Objective>& get_objectives(Schema schema);

// A record's schema and its main fields. A schema with one main field has only `target`.
struct SchemaMatch {
  Schema schema;
  const Cell *input, *target;
};

// Recognizes the current record, within the limits that the field options and the objective set.
// Throws UserError if it has no known schema.
SchemaMatch match_schema(RecordFields& record, const DataOptions& options);

// Selects the fields that a schema uses or that could carry training content, other than
// `options.ignore_fields`. `options` must outlive the result.
FieldFilter make_schema_filter(const DataOptions& options);

}  // namespace tandem::data
