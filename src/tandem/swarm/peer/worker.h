#pragma once

#include "tandem/data/sampling/sequence_iterator.h"
#include "tandem/swarm/peer/averaging_algorithm.h"
#include "tandem/swarm/peer/contribution_stats.h"

namespace tandem::swarm {

// Executes a Node's tasks on the model. Every rank of a peer has one, and receives every task.
class TaskExecutor : public optim::Stateful {
 public:
  TaskExecutor(const train::EngineContext& context, PeerConfig& config);

  // Call after the weights are loaded.
  void initialize() { algorithm_->load_shared_state(nullptr); }
  TaskResult execute_task(const Task& task, train::RunState& state);

  const ContributionStats& contribution_stats() const { return contribution_stats_; }
  // Returns the result of the last round, with the token count since the previous call.
  train::StepResult take_step_result();
  double loss() const { return result_.loss; }
  std::vector<float> sample_weights();
  AveragingAlgorithm& algorithm() { return *algorithm_; }

  State get_state() const override;
  void restore(const Reader& read) override;

 private:
  TaskResult handle_task(const ComputeTask& task, train::RunState& state);
  TaskResult handle_task(const EncodeTask& task, train::RunState& state);
  TaskResult handle_task(const ApplyTask& task, train::RunState& state);
  TaskResult handle_task(const CreateSnapshot& task, const train::RunState& state);
  TaskResult handle_task(const InstallSnapshot& task, train::RunState& state);

  State add_bases(State tensors) const;
  void restore_bases(const Reader& read);
  // Advances `state` to the head of `contribution_stats_`.
  void sync_run_state(train::RunState& state);

  PeerConfig& config_;
  int64_t batch_size_;
  distributed::ProcessGroup group_;
  data::SequenceIterator sequences_;
  std::unique_ptr<AveragingAlgorithm> algorithm_;
  ContributionStats contribution_stats_;
  train::StepResult result_{};
};

}  // namespace tandem::swarm
