#include "tandem/data/readers/schema_reader.h"

#include <simdjson.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/messages.h"
#include "tandem/data/unicode.h"

namespace tandem::data {
namespace {

constexpr std::string_view kParagraphBreak = "\n\n";
constexpr int64_t kIgnoredLabel = -100;

bool is_empty_cell(const Cell& cell) {
  return cell.type == Cell::Type::kUnselected || is_blank(cell.value) || cell.value == "[]" ||
         cell.value == "{}";
}

// Whether every string in `value`, other than a role, is part of one of `texts`.
bool is_contained_in(const nlohmann::json& value, std::span<const std::string_view> texts) {
  if (value.is_string()) {
    const std::string_view part = strip(value.get_ref<const std::string&>());
    return std::ranges::any_of(texts, [&](std::string_view text) { return text.contains(part); });
  }
  if (!value.is_structured()) return value.is_null();
  for (const auto& [key, item] : value.items()) {
    if (key != "role" && key != "from" && !is_contained_in(item, texts)) return false;
  }
  return true;
}

}  // namespace

bool SchemaReader::next() {
  if (!record_.next()) return false;
  match_ = match_schema(record_, options_);
  used_cells_ = {match_.input, match_.target};
  return true;
}

Strings SchemaReader::get_ignored_fields() const {
  Strings names;
  for (const Cell& cell : record_.cells()) {
    if (cell.type == Cell::Type::kUnselected) names.emplace_back(cell.name);
  }
  return names;
}

std::string_view SchemaReader::get_document() {
  validate_objective();
  if (match_.schema == Schema::kTokens) {
    throw UserError(
        "{}: the record has token ids, but earlier ones have text; make them two sets of "
        "data.mixture",
        get_location());
  }
  const std::string_view text =
      record_.get_text(*match_.target, "data.field", /*allow_scalar=*/false);
  if (options_.field != "text") return text;
  // Class labels, and what is left of an encoding whose `input_ids` are ignored.
  use_field("labels");
  use_field("attention_mask");
  validate_unused_fields({&text, 1});
  return text;
}

TextPair SchemaReader::get_pair() {
  validate_objective();
  TextPair pair{get_input_text(), std::string(get_target_text())};
  if (match_.schema == Schema::kAlpaca) {
    const std::string_view system = use_text("system");
    if (!system.empty()) pair.input.insert(0, std::format("{}{}", system, kParagraphBreak));
    if (options_.objective == Objective::kCompletion) pair.input += kParagraphBreak;
  }
  validate_unused_fields(std::array<std::string_view, 2>{pair.input, pair.target});
  return pair;
}

tokenizer::Conversation SchemaReader::get_conversation() {
  validate_objective();
  tokenizer::Conversation messages;
  if (const Cell* history = match_.schema == Schema::kAlpaca ? use_field("history") : nullptr) {
    for (const nlohmann::json& turn : record_.get_json(*history)) {
      if (!turn.is_array() || turn.size() != 2 || !turn[0].is_string() || !turn[1].is_string()) {
        throw UserError("{}: 'history' must be a list of [instruction, output] pairs",
                        get_location());
      }
      messages.push_back({"user", turn[0]});
      messages.push_back({"assistant", turn[1]});
    }
  }
  if (match_.schema == Schema::kMessageCompletion) {
    messages = get_turns(*match_.input, "user");
    for (tokenizer::Message& message : messages) message.is_trained = false;
  } else if (match_.input != nullptr) {
    messages.push_back({"user", get_input_text()});
  }
  const tokenizer::Conversation target =
      match_.input == nullptr
          ? parse_messages(record_.get_json(*match_.target), options_, get_location())
          : get_turns(*match_.target, "assistant");
  if (target.empty()) return {};
  messages.insert(messages.end(), target.begin(), target.end());
  if (options_.is_legacy()) return messages;

  for (const char* name : {"system", "system_prompt"}) {
    if (messages[0].role == "system") break;
    const std::string_view system = use_text(name);
    if (!system.empty()) messages.insert(messages.begin(), {"system", std::string(system)});
  }
  std::vector<std::string_view> contents;
  for (const tokenizer::Message& message : messages) contents.emplace_back(message.content);
  validate_unused_fields(contents);
  return messages;
}

TokenRecord SchemaReader::get_tokens() {
  if (match_.schema != Schema::kTokens) {
    throw UserError(
        "{}: the record has no 'input_ids', but earlier ones do; make them two sets of "
        "data.mixture",
        get_location());
  }
  for (const char* name : {"position_ids", "seq_lengths"}) {
    if (use_field(name) == nullptr) continue;
    throw UserError(
        "{}: '{}' marks packed examples, which are not supported; store one example per record",
        get_location(), name);
  }
  const std::vector<int64_t> ids = get_integers(*match_.target);
  const auto get_list = [&](std::string_view name) {
    const Cell* cell = use_field(name);
    return cell == nullptr ? std::vector<int64_t>() : get_integers(*cell, ids.size());
  };
  const std::vector<int64_t> labels = get_list("labels"),
                             attention_mask = get_list("attention_mask");
  std::vector<std::vector<int64_t>> masks;
  for (const char* name : {"completion_mask", "assistant_masks", "loss_mask"}) {
    if (auto mask = get_list(name); !mask.empty()) masks.push_back(std::move(mask));
  }

  TokenRecord tokens;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!attention_mask.empty() && attention_mask[i] == 0) continue;  // padding
    if (ids[i] < 0 || ids[i] > std::numeric_limits<int32_t>::max()) {
      throw UserError("{}: '{}' contains {}, which is not a token id", get_location(),
                      match_.target->name, ids[i]);
    }
    tokens.ids.push_back(static_cast<int32_t>(ids[i]));
    if (labels.empty() && masks.empty()) continue;
    if (!labels.empty() && labels[i] != kIgnoredLabel && labels[i] != ids[i]) {
      throw UserError(
          "{}: labels[{}] is {}, but input_ids[{}] is {}; each label must be {} or the id at the "
          "same index, not shifted",
          get_location(), i, labels[i], i, ids[i], kIgnoredLabel);
    }
    const bool is_masked =
        (!labels.empty() && labels[i] == kIgnoredLabel) ||
        std::ranges::any_of(masks, [&](const auto& mask) { return mask[i] == 0; });
    tokens.loss_mask.push_back(is_masked ? 0 : 1);
  }
  return tokens;
}

void SchemaReader::validate_objective() const {
  const std::vector<Objective>& objectives = get_objectives(match_.schema);
  const Objective objective =
      options_.objective == Objective::kAuto ? Objective::kCausal : options_.objective;
  if (std::ranges::contains(objectives, objective)) return;
  const bool suggests_pairs =
      has_source(objective) && std::ranges::contains(objectives, Objective::kPairs);
  throw UserError(
      "{}: the file contains {}, which the objective {} cannot train on; set data.objective to {}",
      get_location(), get_schema_name(match_.schema), get_objective_name(objective),
      get_objective_name(suggests_pairs ? Objective::kPairs : objectives[0]));
}

const Cell* SchemaReader::use_field(std::string_view name) {
  const Cell* cell = record_.find(name, /*ignore_case=*/true);
  if (cell == nullptr || is_empty_cell(*cell)) return nullptr;
  used_cells_.push_back(cell);
  return cell;
}

std::string_view SchemaReader::use_text(std::string_view name) {
  const Cell* cell = use_field(name);
  return cell == nullptr ? ""
                         : record_.get_text(*cell, "data.ignore_fields", /*allow_scalar=*/true);
}

std::string SchemaReader::get_input_text() {
  std::string text(record_.get_text(*match_.input, "data.input_field", /*allow_scalar=*/true));
  const std::string_view input = match_.schema == Schema::kAlpaca ? use_text("input") : "";
  if (!input.empty() && !text.empty()) text += kParagraphBreak;
  return text += input;
}

std::string_view SchemaReader::get_target_text() const {
  return record_.get_text(*match_.target, "data.target_field", /*allow_scalar=*/true);
}

// A list of messages, or a text that becomes one message of `role`.
tokenizer::Conversation SchemaReader::get_turns(const Cell& cell, const char* role) const {
  if (cell.type == Cell::Type::kNested)
    return parse_messages(record_.get_json(cell), options_, get_location());
  if (is_blank(cell.value)) return {};
  return {{role, std::string(record_.get_text(cell, "data.target_field", /*allow_scalar=*/true))}};
}

std::vector<int64_t> SchemaReader::get_integers(const Cell& cell,
                                                std::optional<size_t> expected_size) const try {
  std::vector<int64_t> values;
  if (is_blank(cell.value)) return values;
  thread_local simdjson::dom::parser parser;
  const simdjson::dom::array list = parser.parse(cell.value.data(), cell.value.size());
  values.reserve(list.size());
  for (const simdjson::dom::element value : list) {
    values.push_back(value.is_bool() ? int64_t{value.get_bool().value()}
                                     : value.get_int64().value());
  }
  if (values.size() == expected_size.value_or(values.size())) return values;
  throw UserError("{}: '{}' has {} values, but '{}' has {}; they must have the same length",
                  get_location(), cell.name, values.size(), match_.target->name, *expected_size);
} catch (const simdjson::simdjson_error&) {
  throw UserError("{}: the field '{}' is {}; it must be a list of integers", get_location(),
                  cell.name, make_excerpt(cell.value));
}

void SchemaReader::validate_unused_fields(std::span<const std::string_view> used_texts) const {
  if (options_.is_legacy()) return;
  const auto is_used = [&](const Cell& cell) {
    return std::ranges::any_of(used_cells_, [&](const Cell* used) {
      return used != nullptr &&
             (used->name == cell.name || used->name.starts_with(std::format("{}.", cell.name)));
    });
  };
  for (const Cell& cell : record_.cells()) {
    if (is_empty_cell(cell) || std::ranges::contains(used_cells_, &cell) || is_used(cell)) continue;
    // Data sets often repeat the first message as `prompt`, or render the example as `text`.
    if (cell.type != Cell::Type::kBytes && is_contained_in(record_.get_json(cell), used_texts))
      continue;
    const std::string name = to_lower(cell.name);
    if (name == "text" && cell.value.contains(strip(used_texts.back()))) continue;
    if (name == "tools" || name == "functions" || name == "tool_calls") {
      throw UserError(
          "{}: the record has '{}', but tools cannot be rendered; write them into a message's "
          "content",
          get_location(), cell.name);
    }
    const bool is_alpaca_input =
        name == "input" && match_.input != nullptr && match_.input->name == "instruction";
    throw UserError("{}: the field '{}' would be discarded when the record is read as {}; {}",
                    get_location(), cell.name, get_schema_name(match_.schema),
                    is_alpaca_input
                        ? "remove data.input_field and data.target_field to read Alpaca records"
                        : "merge it into the fields that are used, or if it is only metadata, add "
                          "it to data.ignore_fields");
  }
}

}  // namespace tandem::data
