#include "tandem/data/readers/schema.h"

#include <algorithm>
#include <map>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/records.h"

namespace tandem::data {
namespace {

// Fields that carry a prompt, an answer or a loss mask, in any schema.
constexpr std::string_view kContentFields[] = {"text",
                                               "prompt",
                                               "completion",
                                               "input",
                                               "target",
                                               "story",
                                               "instruction",
                                               "output",
                                               "response",
                                               "question",
                                               "answer",
                                               "system",
                                               "messages",
                                               "conversations",
                                               "conversation",
                                               "chosen",
                                               "rejected",
                                               "input_ids",
                                               "labels",
                                               "attention_mask",
                                               "completion_mask",
                                               "assistant_masks",
                                               "loss_mask",
                                               "position_ids",
                                               "seq_lengths"};

// Fields that change what a prompt or an answer means. Next to a document they are metadata.
constexpr std::string_view kExampleFields[] = {"system_prompt",
                                               "history",
                                               "context",
                                               "documents",
                                               "tools",
                                               "functions",
                                               "tool_calls",
                                               "reasoning",
                                               "reasoning_content",
                                               "thinking",
                                               "label",
                                               "kto_tag",
                                               "weight",
                                               "image",
                                               "images",
                                               "audio",
                                               "audios",
                                               "video",
                                               "videos",
                                               "chat_template_kwargs",
                                               "chosen_response",
                                               "rejected_response",
                                               "choices",
                                               "options"};

struct SchemaFields {
  Schema schema;
  std::string_view input, target;
};

// In order of precedence: a record that has `text` next to other fields usually has it as their
// rendering, and `input_ids` as their encoding.
constexpr SchemaFields kSchemaFields[] = {{Schema::kTokens, "", "input_ids"},
                                          {Schema::kMessages, "", "messages"},
                                          {Schema::kShareGpt, "", "conversations"},
                                          {Schema::kMessages, "", "conversation"},
                                          {Schema::kCompletion, "prompt", "completion"},
                                          {Schema::kAlpaca, "instruction", "output"},
                                          {Schema::kCompletion, "input", "target"},
                                          {Schema::kStory, "prompt", "story"},
                                          {Schema::kText, "", "text"}};

bool has_custom_field(const DataOptions& options) { return options.field != "text"; }

Schema get_completion_schema(const SchemaMatch& match) {
  const bool has_messages =
      match.input->type == Cell::Type::kNested || match.target->type == Cell::Type::kNested;
  return has_messages ? Schema::kMessageCompletion : Schema::kCompletion;
}

std::optional<SchemaMatch> match_fields(RecordFields& record, const SchemaFields& fields) {
  const auto find = [&](std::string_view name) { return record.find(name, /*ignore_case=*/true); };
  SchemaMatch match{fields.schema, nullptr, find(fields.target)};
  if (match.target == nullptr) return std::nullopt;
  if (fields.input.empty()) return match;
  match.input = find(fields.input);
  if (match.input == nullptr) return std::nullopt;
  if (match.schema == Schema::kCompletion) match.schema = get_completion_schema(match);
  return match;
}

[[noreturn]] void throw_missing_field(const RecordFields& record, std::string_view name,
                                      std::string_view option) {
  throw UserError("{}: the record has no field '{}'; set {} to one of its fields: {}",
                  record.get_location(), name, option, record.format_names());
}

// The objective whose default fields complete the ones that the options name.
Objective infer_objective(RecordFields& record, const DataOptions& options) {
  if (options.objective != Objective::kAuto) return options.objective;
  if (!options.input_field && !options.target_field) return Objective::kCausal;
  const auto has_field = [&](std::string_view name) {
    return record.find(name, /*ignore_case=*/true) != nullptr;
  };
  if (!options.input_field) return has_field("prompt") ? Objective::kCompletion : Objective::kPairs;
  if (options.target_field || has_field("completion")) return Objective::kCompletion;
  return has_field("target") ? Objective::kPairs : Objective::kChat;
}

// Matches only the fields that the options name, or else the objective's default fields.
SchemaMatch match_named_fields(RecordFields& record, const DataOptions& options) {
  const auto find_required = [&](std::string_view name, std::string_view option) {
    const Cell* cell = record.find(name, /*ignore_case=*/true);
    if (cell == nullptr) throw_missing_field(record, name, option);
    return cell;
  };
  Objective objective = infer_objective(record, options);
  if (!reads_records(objective)) {
    const Cell* cell = find_required(options.field, "data.field");
    const bool is_tokens = options.field.ends_with("ids") && cell->type == Cell::Type::kNested;
    return {is_tokens ? Schema::kTokens : Schema::kText, nullptr, cell};
  }
  if (objective == Objective::kChat && options.target_field) objective = Objective::kCompletion;
  const std::vector<Field> fields = get_record_fields({.objective = objective,
                                                       .input_field = options.input_field,
                                                       .target_field = options.target_field});
  const Cell* first = find_required(fields[0].name, fields[0].option);
  if (fields.size() == 1) return {Schema::kMessages, nullptr, first};
  SchemaMatch match{Schema::kStory, first, find_required(fields[1].name, fields[1].option)};
  if (objective != Objective::kStory) match.schema = get_completion_schema(match);
  return match;
}

void validate_no_preferences(RecordFields& record) {
  const auto has_field = [&](std::string_view name) {
    return record.find(name, /*ignore_case=*/true) != nullptr;
  };
  if (!has_field("chosen") || !has_field("rejected")) return;
  throw UserError(
      "{}: the record has 'chosen' and 'rejected', so it is preference data, which no objective "
      "trains on; convert it to 'prompt' and 'completion' records",
      record.get_location());
}

}  // namespace

std::string_view get_schema_name(Schema schema) {
  constexpr std::string_view kNames[] = {"text",
                                         "token ids",
                                         "prompts with completions",
                                         "prompts with stories",
                                         "Alpaca instructions",
                                         "OpenAI messages",
                                         "ShareGPT conversations",
                                         "prompts with completions as messages"};
  return kNames[static_cast<size_t>(schema)];
}

const std::vector<Objective>& get_objectives(Schema schema) {
  using enum Objective;
  static const std::map<Schema, std::vector<Objective>> objectives = {
      {Schema::kText, {kCausal, kSpanCorruption, kPrefix, kMasked}},
      {Schema::kTokens, {kCausal}},
      {Schema::kCompletion, {kCompletion, kPairs, kChat}},
      {Schema::kStory, {kStory}},
      {Schema::kAlpaca, {kCompletion, kPairs, kChat}},
      {Schema::kMessages, {kChat}},
      {Schema::kShareGpt, {kChat}},
      {Schema::kMessageCompletion, {kChat}}};
  return objectives.at(schema);
}

SchemaMatch match_schema(RecordFields& record, const DataOptions& options) {
  if (options.is_legacy()) return match_named_fields(record, options);
  if (!has_custom_field(options)) validate_no_preferences(record);
  if (has_custom_field(options) || options.input_field || options.target_field) {
    return match_named_fields(record, options);
  }
  // A schema that the objective reads comes first. A table with several schemas has empty cells.
  std::optional<SchemaMatch> best_match;
  int best_score = -1;
  for (const SchemaFields& fields : kSchemaFields) {
    const auto match = match_fields(record, fields);
    if (!match) continue;
    const bool is_readable =
        std::ranges::contains(get_objectives(match->schema), options.objective);
    const int score = (match->target->value.empty() ? 0 : 2) + (is_readable ? 1 : 0);
    if (score <= best_score) continue;
    best_score = score;
    best_match = match;
  }
  if (best_match) return *best_match;
  const bool is_document = !reads_records(options.objective);
  throw UserError(
      "{}: the record matches no known schema. A table's header must be its first row. For a "
      "prompt and its answer, set data.input_field and data.target_field{} to one of its fields: "
      "{}",
      record.get_location(), is_document ? "; for a standalone document, set data.field" : ", each",
      record.format_names());
}

FieldFilter make_schema_filter(const DataOptions& options) {
  const bool reads_examples =
      options.objective == Objective::kAuto || reads_records(options.objective);
  return [&options, reads_examples](std::string_view name) {
    const auto is_name = [&](std::string_view other) { return equals_ignore_case(name, other); };
    const auto is_selected_by = [&](const std::optional<std::string>& field) {
      return field && is_field_in_cell(*field, name);
    };
    if (has_custom_field(options))
      return is_field_in_cell(options.field, name) || is_name("labels") ||
             is_name("attention_mask");
    if (is_selected_by(options.input_field) || is_selected_by(options.target_field)) return true;
    if (std::ranges::any_of(options.ignore_fields, is_name)) return false;
    return std::ranges::any_of(kContentFields, is_name) ||
           (reads_examples && std::ranges::any_of(kExampleFields, is_name));
  };
}

}  // namespace tandem::data
