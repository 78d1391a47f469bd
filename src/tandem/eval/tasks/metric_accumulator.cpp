#include "tandem/eval/tasks/metric_accumulator.h"

#include <algorithm>
#include <cmath>

#include "tandem/data/unicode.h"

namespace tandem::eval {
namespace {

using Type = TaskDefinition::Type;

// Returns 1 if `answer` is the argmax of `scores`, 0 if not, and NaN if any score is NaN.
double score_argmax(const std::vector<double>& scores, size_t answer) {
  if (std::ranges::any_of(scores, [](double score) { return std::isnan(score); })) return NAN;
  return std::ranges::max_element(scores) == scores.begin() + static_cast<int64_t>(answer) ? 1 : 0;
}

}  // namespace

void MetricAccumulator::RunningMean::add(double value) {
  const double delta = value - mean;
  mean += delta / ++count;
  squared_deviation_sum += delta * (value - mean);
}

double MetricAccumulator::RunningMean::compute_standard_error() const {
  return std::sqrt(squared_deviation_sum / (count - 1) / count);
}

MetricAccumulator::MetricAccumulator(const TaskDefinition& definition) : type_(definition.type) {
  if (type_ == Type::kGeneration) {
    means_ = {{"rouge1"}, {"rouge2"}, {"rougeL"}, {"exact_match"}};
  } else if (type_ == Type::kCompletion) {
    means_ = {{"acc"}, {"perplexity"}};
  } else {
    means_ = {{"acc"}, {"acc_norm"}};
    if (definition.context.size() > 1 && definition.choices.size() == 1) means_.pop_back();
  }
}

std::vector<double> MetricAccumulator::compute_example_metrics(const EvalExample& example,
                                                               const Json& result) {
  if (type_ == Type::kGeneration) {
    const std::string text = result["text"], &reference = example.continuations[0];
    bleu_.add(text, reference);
    const auto [rouge1, rouge2, rouge_l] = compute_rouge(text, reference);
    return {rouge1, rouge2, rouge_l, text == data::strip(reference) ? 1.0 : 0.0};
  }
  const std::vector<double> log_likelihoods = result["log_likelihoods"];
  if (type_ == Type::kCompletion)
    return {result["greedy"][0].get<bool>() ? 1.0 : 0.0, -log_likelihoods[0]};
  std::vector<double> length_normalized = log_likelihoods;
  for (size_t i = 0; i < log_likelihoods.size(); ++i) {
    length_normalized[i] /=
        std::ranges::count_if(example.continuations[i], [](char c) { return (c & 0xC0) != 0x80; });
  }
  return {score_argmax(log_likelihoods, example.answer_index),
          score_argmax(length_normalized, example.answer_index)};
}

void MetricAccumulator::add(const EvalExample& example, const Json& result) {
  const std::vector<double> values = compute_example_metrics(example, result);
  for (size_t i = 0; i < means_.size(); ++i) means_[i].add(values[i]);
}

Json MetricAccumulator::compute_metrics() const {
  Json metrics;
  if (type_ == Type::kGeneration) metrics["bleu"] = bleu_.compute_score();
  for (const RunningMean& mean : means_) {
    // The error of exp(x) is about exp(x) times that of x.
    const bool is_exponential = mean.name == "perplexity";
    metrics[mean.name] = is_exponential ? std::exp(mean.mean) : mean.mean;
    metrics[mean.name + "_stderr"] =
        mean.compute_standard_error() * (is_exponential ? std::exp(mean.mean) : 1);
  }
  metrics["records"] = static_cast<int64_t>(means_[0].count);
  return metrics;
}

}  // namespace tandem::eval
