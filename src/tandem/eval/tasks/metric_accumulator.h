#pragma once

#include "tandem/eval/tasks/eval_examples.h"
#include "tandem/eval/tasks/task.h"
#include "tandem/eval/tasks/text_metrics.h"

namespace tandem::eval {

// Accumulates the metrics of a record task from its per-example results.
class MetricAccumulator {
 public:
  explicit MetricAccumulator(const TaskDefinition& definition);

  // A result has `log_likelihoods` and `greedy`, or for generation, `text`.
  void add(const EvalExample& example, const Json& result);
  Json compute_metrics() const;

 private:
  // The running mean and variance, by Welford's method.
  struct RunningMean {
    void add(double value);
    double compute_standard_error() const;

    std::string name;
    double count = 0, mean = 0, squared_deviation_sum = 0;
  };

  std::vector<double> compute_example_metrics(const EvalExample& example, const Json& result);

  TaskDefinition::Type type_;
  std::vector<RunningMean> means_;
  Bleu bleu_;
};

}  // namespace tandem::eval
