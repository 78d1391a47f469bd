// Tasks with one example per record: multiple choice, completion scoring and generation.
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/unicode.h"
#include "tandem/eval/tasks/distributed_batcher.h"
#include "tandem/eval/tasks/metric_accumulator.h"
#include "tandem/generation/generate.h"
#include "tandem/io/hash.h"

namespace tandem::eval {
namespace {

using Ids = std::vector<int32_t>;

struct EncodedExample {
  EvalExample example;
  std::vector<LikelihoodQuery> queries;  // for generation, one with no continuation

  int64_t count_tokens() const {
    int64_t count = std::ssize(queries[0].context);
    for (const LikelihoodQuery& query : queries) count += std::ssize(query.continuation);
    return count;
  }
};

class RecordTask final : public Task {
 public:
  RecordTask(TaskDefinition definition, int64_t limit, const EvalModel& eval_model)
      : examples_(std::move(definition)), limit_(limit), eval_model_(eval_model) {
    if (is_generation() && !has_encoder() && task().max_tokens >= dimensions_.context) {
      throw UserError("{}: max_tokens is {}, but the model's context length is {}; lower it",
                      task().source, task().max_tokens, dimensions_.context);
    }
    if (task().chat == true) open_chat_template();
    int64_t count = 0, truncated_count = 0;
    io::Hash hash;
    examples_.for_each_example(limit_, [&](EvalExample example) {
      hash.add(Json{example.contexts, example.continuations, example.answer_index}.dump());
      for (const tokenizer::Message& message : example.messages)
        hash.add(Json::array({message.role, message.content}).dump());
      const EncodedExample item = encode_example(std::move(example));
      truncated_count +=
          std::ranges::any_of(item.queries,
                              [&](const auto& query) {
                                return std::ssize(query.context) > get_max_context_length(query);
                              })
              ? 1
              : 0;
      return ++count > 0;
    });
    if (count == 0) throw UserError("{}: its data contains no record", task().source);
    fingerprint =
        hash.add(Json{task().delimiter, task().max_tokens, task().stop_strings}.dump()).to_hex();
    summary = format_integer(count) + " records";
    if (chat_) summary += " in the chat template";
    if (task().shot_count > 0) summary += std::format(", {}-shot", task().shot_count);
    if (truncated_count > 0)
      summary +=
          std::format("; {} are too long, and are left-truncated", format_integer(truncated_count));
  }

  std::optional<Json> run(const EvalContext& eval_context) const override {
    MetricAccumulator accumulator(task());
    DistributedBatcher<EncodedExample> batcher(
        eval_context,
        [&](std::span<const EncodedExample> items) {
          return is_generation() ? generate_completions(items)
                                 : score_examples(items, eval_context);
        },
        [&](const EncodedExample& item, const Json& result) {
          accumulator.add(item.example, result);
          if (!eval_context.on_record) return;
          Json line = {{"task", name}, {"record", item.example.location}};
          line.update(result);
          eval_context.on_record(line);
        });
    examples_.for_each_example(limit_, [&](EvalExample example) {
      EncodedExample item = encode_example(std::move(example));
      const int64_t token_count = item.count_tokens() + (is_generation() ? task().max_tokens : 0);
      return batcher.add(std::move(item), token_count);
    });
    return batcher.flush() ? std::optional(accumulator.compute_metrics()) : std::nullopt;
  }

  Strings get_metric_names() const override {
    Strings names;
    const Json empty_metrics = MetricAccumulator(task()).compute_metrics();
    for (const auto& [key, value] : empty_metrics.items()) {
      if (value.is_number_float() && !key.ends_with("_stderr")) names.push_back(key);
    }
    return names;
  }

 private:
  const TaskDefinition& task() const { return examples_.definition(); }
  bool is_generation() const { return task().type == TaskDefinition::Type::kGeneration; }
  bool has_encoder() const { return dimensions_.encoder.layers > 0; }

  void open_chat_template() try { chat_.emplace(eval_model_.tokenizer); } catch (const UserError&) {
    throw UserError(
        "{}: the model has no supported chat template; to score raw continuations, use a task file "
        "with `base: generation` and `chat: false`",
        task().source);
  }

  // The maximum number of context tokens for `query`.
  int64_t get_max_context_length(const LikelihoodQuery& query) const {
    if (has_encoder()) return dimensions_.usual_context;
    return dimensions_.context + 1 -
           (is_generation() ? task().max_tokens : std::ssize(query.continuation));
  }

  Ids tokenize_prompt(const std::string& text) const {
    return generation::encode_prompt(text, eval_model_.model, eval_model_.tokenizer,
                                     tokenizer::SpecialText::kPlain)
        .ids;
  }

  // As in lm-evaluation-harness: the context's trailing whitespace moves to the continuation, whose
  // ids are those of the concatenated text after the context's token count.
  LikelihoodQuery make_query(const std::string& context, const std::string& continuation) const {
    const std::string stripped_context(data::strip_end(context));
    const std::string continuation_text =
        context.substr(stripped_context.size()) + task().delimiter + continuation;
    LikelihoodQuery query{tokenize_prompt(stripped_context)};
    if (const Ids full_ids = has_encoder() || stripped_context.empty()
                                 ? Ids()
                                 : tokenize_prompt(stripped_context + continuation_text);
        full_ids.size() > query.context.size()) {
      query.continuation.assign(full_ids.begin() + std::ssize(query.context), full_ids.end());
    } else {
      eval_model_.tokenizer.encode(continuation_text, tokenizer::SpecialText::kPlain,
                                   query.continuation);
    }
    return query;
  }

  EncodedExample encode_example(EvalExample example) const {
    EncodedExample item{std::move(example)};
    const auto& [contexts, continuations, answer_index, location, messages] = item.example;
    if (is_generation()) {
      item.queries = {{chat_ ? chat_
                                   ->encode(messages, tokenizer::SpecialText::kPlain,
                                            /*add_generation_prompt=*/true)
                                   .ids
                             : tokenize_prompt(contexts[0])}};
    }
    for (size_t i = 0; !is_generation() && i < contexts.size(); ++i) {
      const int64_t count = std::ssize(
          item.queries.emplace_back(make_query(contexts[i], continuations[i])).continuation);
      if (count > 0 && count <= dimensions_.context) continue;
      throw UserError("{}: a choice or target has {} tokens; it must have from 1 to {}", location,
                      count, dimensions_.context);
    }
    return item;
  }

  Json score_examples(std::span<const EncodedExample> items,
                      const EvalContext& eval_context) const {
    std::vector<LikelihoodQuery> queries;
    for (const EncodedExample& item : items)
      queries.insert(queries.end(), item.queries.begin(), item.queries.end());
    const auto likelihoods =
        compute_likelihoods(eval_model_.model, queries, eval_context.max_batch_tokens);
    auto next = likelihoods.begin();
    Json results = Json::array();
    for (const EncodedExample& item : items) {
      Json& result = results.emplace_back();
      for (size_t i = 0; i < item.queries.size(); ++i, ++next) {
        result["log_likelihoods"].push_back(next->log_likelihood);
        result["greedy"].push_back(next->is_greedy);
      }
    }
    return results;
  }

  Json generate_completions(std::span<const EncodedExample> items) const {
    std::vector<generation::Prompt> prompts;
    for (const EncodedExample& item : items) {
      const Ids& ids = item.queries[0].context;
      prompts.push_back(
          {{ids.end() - std::min(std::ssize(ids), get_max_context_length(item.queries[0])),
            ids.end()}});
      if (chat_) prompts.back().stop_token_id = chat_->end_of_turn_id();
    }
    generation::GenerationOptions settings{.sampling = {.temperature = 0},
                                           .max_tokens = task().max_tokens,
                                           .stop_strings = task().stop_strings};
    if (task().shot_count > 0 && !chat_) settings.stop_strings.emplace_back("\n\n");
    Json results = Json::array();
    for (const generation::Completion& completion :
         generation::generate(eval_model_.model, eval_model_.tokenizer, prompts, settings)) {
      results.push_back({{"text", data::strip(completion.text)}});
    }
    return results;
  }

  EvalExampleReader examples_;
  int64_t limit_;
  EvalModel eval_model_;
  std::optional<tokenizer::ChatTemplate> chat_;
  models::Dimensions dimensions_ = eval_model_.model.dimensions();
};

}  // namespace

std::unique_ptr<Task> open_record_task(TaskDefinition definition, int64_t limit,
                                       const EvalModel& eval_model) {
  return std::make_unique<RecordTask>(std::move(definition), limit, eval_model);
}

}  // namespace tandem::eval
