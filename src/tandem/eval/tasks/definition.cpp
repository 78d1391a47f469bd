#include "tandem/eval/tasks/definition.h"

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/remote.h"

namespace tandem::eval {
namespace {

using Type = TaskDefinition::Type;

const std::map<std::string, std::string_view>& get_builtin_files() {
  static const std::map<std::string, std::string_view> files = {
#include "builtin_tasks.inc"
  };
  return files;
}

TaskDefinition parse_definition(const std::string& yaml, const std::string& source);

TaskDefinition load_builtin_definition(const std::string& name, const std::string& location) {
  if (const auto file = get_builtin_files().find(name + ".yaml");
      file != get_builtin_files().end()) {
    return parse_definition(std::string(file->second), "the task " + name);
  }
  Strings names;
  for (const auto& file : get_builtin_files()) names.push_back(io::Path(file.first).stem());
  const std::string closest_match = find_closest_match(name, names);
  throw UserError("{}'{}' is not a built-in task{}; {}", location, name,
                  location.empty() ? " or file" : "",
                  closest_match.empty() ? "the built-in tasks are " + join(names)
                                        : "did you mean " + closest_match + "?");
}

TaskDefinition parse_definition(const std::string& yaml, const std::string& source) {
  TaskDefinition definition;
  definition.make_options().read(yaml, source);
  if (!definition.base.empty()) {
    const bool has_data = !definition.data.empty();
    definition = load_builtin_definition(definition.base, source + ": base: ");
    if (has_data) definition.fewshot_data.clear();
    definition.make_options().read(yaml, source);
  }
  definition.source = source;
  return definition;
}

TaskDefinition load_definition_file(const io::Path& file) {
  TaskDefinition definition = parse_definition(io::read_file(file, 1 << 20), file);
  for (Strings* paths : {&definition.data, &definition.fewshot_data}) {
    for (std::string& path : *paths) {
      if (!io::is_url(path)) path = file.parent_path() / io::expand_home(path);
    }
  }
  return definition;
}

void validate_definition(const TaskDefinition& task) {
  const auto require_key = [&](bool is_set, std::string_view description) {
    if (!is_set) throw UserError("{}: a task of this type needs {}", task.source, description);
  };
  if (task.data.empty()) throw UserError("{} has no data; add =FILE to its name", task.source);
  if (task.chat == true && task.type != Type::kGeneration)
    throw UserError("{}: `chat` is only for tasks of type generation", task.source);
  if (task.type == Type::kPerplexity) return;
  require_key(!task.context.empty(), "`context`");
  if (task.type != Type::kChoice) {
    return require_key(task.context.size() == 1 && !task.target.empty(),
                       "one `context` and a `target`");
  }
  require_key(!task.choices.empty() && !task.answer.empty(), "`choices` and an `answer`");
  require_key(task.context.size() == 1 || task.choices.size() == 1 ||
                  task.context.size() == task.choices.size(),
              "one `context`, or one for each choice");
}

}  // namespace

Options TaskDefinition::make_options() {
  Options options;
  options.add_choice("type", type,
                     {{"choice", Type::kChoice},
                      {"completion", Type::kCompletion},
                      {"generation", Type::kGeneration},
                      {"perplexity", Type::kPerplexity}},
                     "What is measured.");
  options.add("base", base, "A built-in task, which provides the keys that this file omits.");
  options.add("data", data,
              "Files, directories, globs or URLs. Paths are relative to this file's directory.");
  options.add("examples", fewshot_data, "The source of the few-shot examples. By default, `data`.");
  options.add("shots", shot_count, "The number of few-shot examples before each record.")
      .at_least(0)
      .at_most(1000);
  options.add("description", description, "Text at the start of each prompt.");
  options.add("delimiter", delimiter, "Text between a context and its choice or target.");
  options.add("context", context,
              "A template; or one for each choice, if it is the context that varies.");
  options.add("choices", choices,
              "A template for each; or, with one context, one that renders a list.");
  options.add("answer", answer, "A template that renders the correct choice's index, from 0.");
  options.add("target", target,
              "For `completion` and `generation`: a template of the reference text.");
  options.add("max_tokens", max_tokens, "For `generation`: the maximum number of new tokens.")
      .at_least(1)
      .at_most(1 << 20);
  options.add("until", stop_strings,
              "For `generation`: stop strings. With few-shot examples, also a blank line.");
  options.add("chat", chat,
              "For `generation`: whether to apply the chat template. Auto: if the model has one, "
              "and was not trained on raw prompts.");
  options.add("ignore_fields", ignore_fields,
              "Fields and message keys to discard, as in `data.ignore_fields`.");
  options.add("field", field, "For `perplexity`: the field of a record that contains its text.");
  options.add("separator", separator,
              "For `perplexity`: the separator between a text file's documents.");
  options
      .add("window", window,
           "For `perplexity`: the window size in tokens. Auto: the model's context length, up to "
           "2,048.")
      .at_least(1);
  options
      .add("stride", stride,
           "For `perplexity`: the window's stride in tokens. Auto: half of `window`.")
      .at_least(1);
  return options;
}

TaskDefinition read_definition(const std::string& request) {
  const bool has_data_path = request.contains('=') && !exists(io::Path(request));
  const std::string name = has_data_path ? request.substr(0, request.find('=')) : request;
  const io::Path file = io::expand_home(name);
  const bool is_file = file.has_extension() || file.has_parent_path();
  TaskDefinition definition =
      is_file ? load_definition_file(file) : load_builtin_definition(name, "");
  definition.name = file.stem();
  if (has_data_path) {
    definition.data = {request.substr(name.size() + 1)};
    if (!is_file) definition.fewshot_data.clear();
  }
  validate_definition(definition);
  const TaskDefinition generation = load_builtin_definition("generation", "");
  definition.reads_schema = definition.type == Type::kGeneration &&
                            definition.context == generation.context &&
                            definition.target == generation.target;
  return definition;
}

}  // namespace tandem::eval
