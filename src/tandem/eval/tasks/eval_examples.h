#pragma once

#include "tandem/data/readers/documents.h"
#include "tandem/data/readers/objects.h"
#include "tandem/eval/tasks/definition.h"
#include "tandem/eval/tasks/template.h"

namespace tandem::eval {

// A record rendered as text. Except in a choice task, it has one context and one continuation,
// which is the target.
struct EvalExample {
  Strings contexts, continuations;  // of equal size
  size_t answer_index = 0;
  std::string location;
  // For a task that applies the chat template: the turns before the target, which replace the
  // context.
  tokenizer::Conversation messages;
};

// A task's records. The constructor lists and downloads its files.
class EvalExampleReader {
 public:
  explicit EvalExampleReader(TaskDefinition definition);

  // Calls `visit` with each of the first `limit` examples, or all for 0, until it returns false.
  // The contexts start with the description and the few-shot examples: the first examples other
  // than the record itself.
  void for_each_example(int64_t limit, const std::function<bool(EvalExample)>& visit) const;

  const TaskDefinition& definition() const { return definition_; }

 private:
  void for_each_in_files(const std::vector<data::Source>& files,
                         const std::function<bool(EvalExample)>& visit) const;
  bool for_each_by_schema(const data::Source& file,
                          const std::function<bool(EvalExample)>& visit) const;
  EvalExample render_example(const nlohmann::json& record, const std::string& location) const;

  TaskDefinition definition_;
  std::vector<data::Source> files_;
  std::vector<Template> contexts_, continuations_;
  Template answer_;
  std::vector<EvalExample> fewshot_examples_;  // one extra if they come from the task's data
};

// Resolves `paths` and downloads remote files. `split` is the one to read from a directory with
// several.
std::vector<data::Source> fetch_sources(const Strings& paths, const std::string& location,
                                        data::Split split = data::Split::kValid);

}  // namespace tandem::eval
