#include "tandem/eval/tasks/eval_examples.h"

#include <algorithm>
#include <charconv>

#include "tandem/core/error.h"
#include "tandem/data/readers/schema_reader.h"
#include "tandem/data/unicode.h"

namespace tandem::eval {
namespace {

using nlohmann::json;

// The downloads of PIQA and others store the labels of NAME.jsonl separately, in NAME-labels.lst.
class LabelFileReader {
 public:
  explicit LabelFileReader(const data::Source& records) : records_name_(records.name()) {
    const io::Path file = io::Path(records.path).replace_extension().concat("-labels.lst");
    if (!records.remote && exists(file)) lines_.emplace(data::Source{file});
  }

  void add_to(json& record) {
    if (!lines_) return;
    if (!lines_->next()) throw_count_mismatch("fewer");
    record.emplace("label", data::strip(lines_->text()));
  }
  void finish() {
    if (lines_ && lines_->next()) throw_count_mismatch("more");
  }

 private:
  [[noreturn]] void throw_count_mismatch(std::string_view comparison) const {
    throw UserError("{}: there are {} labels than {} has records", lines_->get_location(),
                    comparison, records_name_);
  }

  std::string records_name_;
  std::optional<data::LineReader> lines_;
};

Strings parse_choice_list(const std::string& text, const std::string& location) {
  const json list =
      text.starts_with('[') && json::accept(text) ? io::parse_json(text, location) : json();
  if (list.size() < 2 || !std::ranges::all_of(list, &json::is_primitive)) {
    throw UserError("{}: `choices` renders as `{:.100}`; it must be a list of two or more strings",
                    location, text);
  }
  Strings texts;
  for (const json& item : list)
    texts.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  return texts;
}

}  // namespace

std::vector<data::Source> fetch_sources(const Strings& paths, const std::string& location,
                                        data::Split split) {
  std::vector<data::Source> files =
      data::find_sources(paths, location, data::Format::kAuto, {split}).files;
  for (data::Source& file : files) file = data::fetch(file);
  return files;
}

EvalExampleReader::EvalExampleReader(TaskDefinition definition)
    : definition_(std::move(definition)) {
  const TaskDefinition& task = definition_;
  const auto compile_field = [&](const std::string& text, std::string_view key) {
    return compile_template(text, std::format("`{}` of {}", key, task.source));
  };
  for (const std::string& text : task.context) contexts_.push_back(compile_field(text, "context"));
  if (task.type == TaskDefinition::Type::kChoice) {
    for (const std::string& text : task.choices)
      continuations_.push_back(compile_field(text, "choices"));
    answer_ = compile_field(task.answer, "answer");
  } else {
    continuations_.push_back(compile_field(task.target, "target"));
  }
  files_ = fetch_sources(task.data, task.source);
  if (task.shot_count == 0) return;

  const size_t required_count = task.shot_count + (task.fewshot_data.empty() ? 1 : 0);
  for_each_in_files(task.fewshot_data.empty()
                        ? files_
                        : fetch_sources(task.fewshot_data, task.source, data::Split::kTrain),
                    [&](const EvalExample& example) {
                      fewshot_examples_.push_back(example);
                      return fewshot_examples_.size() < required_count;
                    });
  if (fewshot_examples_.size() < required_count) {
    throw UserError("{}: {} shots need {} records, and there are {}", task.source, task.shot_count,
                    required_count, fewshot_examples_.size());
  }
}

void EvalExampleReader::for_each_example(int64_t limit,
                                         const std::function<bool(EvalExample)>& visit) const {
  int64_t index = 0;
  for_each_in_files(files_, [&](EvalExample example) {
    std::string prefix = definition_.description;
    tokenizer::Conversation fewshot_turns;
    for (int64_t shot = 0; shot < definition_.shot_count; ++shot) {
      const EvalExample& fewshot_example =
          fewshot_examples_[shot + (definition_.fewshot_data.empty() && shot >= index ? 1 : 0)];
      prefix += fewshot_example.contexts[fewshot_example.answer_index] + definition_.delimiter +
                fewshot_example.continuations[fewshot_example.answer_index] + "\n\n";
      if (fewshot_example.messages.empty()) continue;
      std::ranges::copy_if(fewshot_example.messages, std::back_inserter(fewshot_turns),
                           [](const tokenizer::Message& turn) { return turn.role != "system"; });
      fewshot_turns.push_back({"assistant", fewshot_example.continuations[0]});
    }
    if (tokenizer::Conversation& messages = example.messages; !messages.empty()) {
      messages.insert(messages.begin() + (messages[0].role == "system" ? 1 : 0),
                      fewshot_turns.begin(), fewshot_turns.end());
      if (!definition_.description.empty()) {
        if (messages[0].role != "system") messages.insert(messages.begin(), {"system", ""});
        messages[0].content.insert(0, definition_.description);
      }
    }
    for (std::string& context : example.contexts) context.insert(0, prefix);
    return visit(std::move(example)) && ++index != limit;
  });
}

void EvalExampleReader::for_each_in_files(const std::vector<data::Source>& files,
                                          const std::function<bool(EvalExample)>& visit) const {
  for (const data::Source& file : files) {
    if (definition_.reads_schema) {
      if (!for_each_by_schema(file, visit)) return;
      continue;
    }
    const auto reader = data::open_object_reader(file);
    LabelFileReader labels(file);
    while (auto record = reader->next()) {
      labels.add_to(*record);
      if (!visit(render_example(*record, reader->get_location()))) return;
    }
    labels.finish();
  }
}

// Returns false if `visit` did.
bool EvalExampleReader::for_each_by_schema(const data::Source& file,
                                           const std::function<bool(EvalExample)>& visit) const {
  const bool is_chat = definition_.chat == true;
  const data::DataOptions options{
      .objective = is_chat ? data::Objective::kChat : data::Objective::kCompletion,
      .ignore_fields = definition_.ignore_fields};
  for (data::SchemaReader reader(file, options); reader.next();) {
    EvalExample example{.location = reader.get_location()};
    if (!std::ranges::contains(data::get_objectives(reader.get_schema()), options.objective)) {
      throw UserError(
          "{}: the file contains {}, but this task needs prompts with completions, or "
          "conversations and a model with a chat template",
          example.location, data::get_schema_name(reader.get_schema()));
    }
    if (is_chat) {
      tokenizer::Conversation& messages = example.messages = reader.get_conversation();
      if (messages.size() < 2 || messages.back().role != "assistant") {
        throw UserError(
            "{}: the record must end with the assistant's answer to a prompt, which is the target",
            example.location);
      }
      example.continuations = {messages.back().content};
      messages.pop_back();
      example.contexts = {messages.back().content};
    } else {
      data::TextPair pair = reader.get_pair();
      example.contexts = {std::move(pair.input)};
      example.continuations = {std::move(pair.target)};
    }
    if (!visit(std::move(example))) return false;
  }
  return true;
}

EvalExample EvalExampleReader::render_example(const json& record,
                                              const std::string& location) const {
  EvalExample example{.location = location};
  for (const Template& render : contexts_) example.contexts.push_back(render(record, location));
  for (const Template& render : continuations_)
    example.continuations.push_back(render(record, location));
  if (definition_.chat == true) example.messages = {{"user", example.contexts[0]}};
  if (!answer_) return example;

  if (contexts_.size() == 1 && continuations_.size() == 1)
    example.continuations = parse_choice_list(example.continuations[0], location);
  const size_t count = std::max(example.contexts.size(), example.continuations.size());
  example.contexts.resize(count, Strings::value_type(example.contexts[0]));
  example.continuations.resize(count, Strings::value_type(example.continuations[0]));

  std::string answer_text(data::strip(answer_(record, location)));
  // pandas writes integers as floats in a column that has a missing value.
  if (answer_text.ends_with(".0")) answer_text.resize(answer_text.size() - 2);
  const auto [end, error] = std::from_chars(
      answer_text.data(), answer_text.data() + answer_text.size(), example.answer_index);
  if (error != std::errc() || *end != '\0' || example.answer_index >= count) {
    throw UserError(
        "{}: `answer` renders as '{:.100}'; it must be the correct choice's index, from 0 to {}",
        location, answer_text, count - 1);
  }
  return example;
}

}  // namespace tandem::eval
