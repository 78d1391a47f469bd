#pragma once

#include "tandem/core/options.h"

namespace tandem::eval {

// The contents of a task file.
struct TaskDefinition {
  enum class Type { kChoice, kCompletion, kGeneration, kPerplexity } type = Type::kChoice;
  std::string base;
  Strings data, fewshot_data;
  int64_t shot_count = 0;
  std::string description, delimiter = " ";

  // Templates.
  Strings context, choices;
  std::string answer, target;

  int64_t max_tokens = 128;
  Strings stop_strings;
  std::optional<bool> chat;
  Strings ignore_fields;

  std::string field = "text", separator;
  std::optional<int64_t> window, stride;

  // Not keys of the file: the task's name in results, and its file's name in messages.
  std::string name, source;
  // Whether it has the built-in generation task's templates, so that records are read by their
  // schema.
  bool reads_schema = false;

  // Returns options that are bound to this object's fields.
  Options make_options();
};

// Parses `TASK` or `TASK=DATA`, where TASK is a built-in name or a YAML file.
TaskDefinition read_definition(const std::string& request);

}  // namespace tandem::eval
