// Sliding-window perplexity over each document. Each token is in the loss exactly once.
#include <cmath>
#include <numbers>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/cache/document_chunker.h"
#include "tandem/data/unicode.h"
#include "tandem/eval/tasks/distributed_batcher.h"
#include "tandem/eval/tasks/eval_examples.h"
#include "tandem/generation/generate.h"
#include "tandem/io/hash.h"

namespace tandem::eval {
namespace {

class PerplexityTask final : public Task {
 public:
  PerplexityTask(const TaskDefinition& task, int64_t limit, const EvalModel& eval_model)
      : eval_model_(eval_model),
        data_options_{
            .separator = task.separator, .field = task.field, .ignore_fields = task.ignore_fields},
        limit_(limit),
        window_(
            task.window.value_or(std::min<int64_t>(eval_model.model.dimensions().context, 2048))),
        stride_(task.stride.value_or((window_ + 1) / 2)) {
    const models::Dimensions dimensions = eval_model.model.dimensions();
    if (dimensions.encoder.layers > 0) {
      throw UserError("{} is for models without an encoder; use --data or data.validation",
                      task.source);
    }
    if (window_ > dimensions.context || stride_ > window_) {
      throw UserError(
          "{}: the stride, {}, must not exceed the window, {}, and the window must not exceed the "
          "model's context length, {}",
          task.source, stride_, window_, dimensions.context);
    }
    files_ = fetch_sources(task.data, task.source);
    io::Hash hash;
    bool in_space = false;
    int64_t document_count = 0;
    for_each_chunk([&](std::string_view text, bool ends_document) {
      hash.add(text).add(ends_document ? "\xFF" : "");
      byte_count_ += std::ssize(text);
      while (!text.empty()) {
        const bool was_in_space =
            std::exchange(in_space, data::is_space(data::pop_code_point(text)));
        word_count_ += in_space && !was_in_space ? 1 : 0;
      }
      document_count += ends_document ? 1 : 0;
      in_space &= !ends_document;
      return true;
    });
    if (document_count == 0) throw UserError("{}: its data contains no text", task.source);
    word_count_ += document_count;
    // `summary` is hashed into the stored fingerprint, so its wording must not change.
    summary = std::format("{} document{}, in windows of {} that move by {}",
                          format_integer(document_count), document_count == 1 ? "" : "s", window_,
                          stride_);
    fingerprint = hash.add(summary).to_hex();
  }

  std::optional<Json> run(const EvalContext& eval_context) const override {
    double loss = 0;
    int64_t token_count = 0;
    DistributedBatcher<LikelihoodQuery> batcher(
        eval_context,
        [&](std::span<const LikelihoodQuery> queries) {
          Json log_likelihoods = Json::array();
          for (const auto& likelihood :
               compute_likelihoods(eval_model_.model, queries, eval_context.max_batch_tokens))
            log_likelihoods.push_back(likelihood.log_likelihood);
          return log_likelihoods;
        },
        [&](const LikelihoodQuery& query, const Json& log_likelihood) {
          loss -= log_likelihood.get<double>();
          token_count += std::ssize(query.continuation);
        });
    for_each_window([&](LikelihoodQuery query) {
      const int64_t query_token_count = std::ssize(query.context) + std::ssize(query.continuation);
      return batcher.add(std::move(query), query_token_count);
    });
    if (!batcher.flush()) return std::nullopt;
    return Json{{"perplexity", std::exp(loss / token_count)},
                {"word_perplexity", std::exp(loss / word_count_)},
                {"byte_perplexity", std::exp(loss / byte_count_)},
                {"bits_per_byte", loss / byte_count_ / std::numbers::ln2},
                {"tokens", token_count}};
  }

  Strings get_metric_names() const override {
    return {"perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte"};
  }

 private:
  // Calls `visit` with each independently encodable chunk of the non-blank documents, until it
  // returns false.
  void for_each_chunk(
      const std::function<bool(std::string_view text, bool ends_document)>& visit) const {
    int64_t document_count = 0;
    for (const data::Source& file : files_) {
      const auto reader = data::open_document_reader(file, data_options_);
      data::DocumentChunker chunker(
          [&](std::string_view text) { return eval_model_.tokenizer.find_last_boundary(text); });
      while (const auto part = reader->next()) {
        const auto chunk = chunker.add(*part, *reader);
        if (!chunk) continue;
        if (!visit(*chunk, part->ends_document) ||
            (part->ends_document && ++document_count == limit_))
          return;
      }
    }
  }

  // In a document's first window all tokens are targets; in each later window, the next `stride_`
  // tokens.
  void for_each_window(const std::function<bool(LikelihoodQuery)>& visit) const {
    const std::vector<int32_t> initial_ids =
        generation::encode_prompt("", eval_model_.model, eval_model_.tokenizer,
                                  tokenizer::SpecialText::kPlain)
            .ids;
    std::vector<int32_t> ids = initial_ids;
    int64_t target_begin = 1;  // an index into `ids`
    bool is_first_window = true;
    for_each_chunk([&](std::string_view text, bool ends_document) {
      eval_model_.tokenizer.encode(text, tokenizer::SpecialText::kPlain, ids);
      while (target_begin < std::ssize(ids)) {
        const int64_t window_end = target_begin + (is_first_window ? window_ : stride_),
                      end = std::min(window_end, std::ssize(ids));
        if (end < window_end && !ends_document) break;
        const auto ids_begin = ids.begin();
        if (!visit({{ids_begin + std::max<int64_t>(0, end - window_ - 1), ids_begin + target_begin},
                    {ids_begin + target_begin, ids_begin + end}}))
          return false;
        target_begin = end;
        is_first_window = false;
      }
      const int64_t discard_count = std::max<int64_t>(0, target_begin - window_);
      ids.erase(ids.begin(), ids.begin() + discard_count);
      target_begin -= discard_count;
      if (ends_document)
        std::tie(ids, target_begin, is_first_window) = std::tuple(initial_ids, 1, true);
      return true;
    });
  }

  EvalModel eval_model_;
  data::DataOptions data_options_;
  std::vector<data::Source> files_;
  int64_t limit_, window_, stride_;
  int64_t word_count_ = 0, byte_count_ = 0;
};

}  // namespace

std::unique_ptr<Task> open_perplexity_task(const TaskDefinition& definition, int64_t limit,
                                           const EvalModel& eval_model) {
  return std::make_unique<PerplexityTask>(definition, limit, eval_model);
}

}  // namespace tandem::eval
