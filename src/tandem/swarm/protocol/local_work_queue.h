#pragma once

#include "tandem/swarm/protocol/chunk_transfer.h"
#include "tandem/swarm/protocol/tasks.h"

namespace tandem::swarm {

// A trainer's local work for each round: the assigned samples, the completed ones, and their
// Contribution.
class LocalWorkQueue {
 public:
  LocalWorkQueue(NodeContext& context, ChunkServer& chunk_server)
      : context_(context), chunk_server_(chunk_server) {}

  // `head_round` is the last round that this peer has downloaded, and `applied_round` the last that
  // is applied to its weights.
  void receive(const WorkAssignment& assignment, int64_t head_round);
  std::optional<Task> take_task(int64_t applied_round);
  void finish_task(const ComputeTask& task, Time seconds, int64_t preferred_batch_size);
  void finish_task(const EncodeTask& task, TaskResult result);
  // Ends the round of `commit`, and returns whether it includes this peer's contribution.
  bool finish_round(const Commit& commit);
  void clear() { rounds_.clear(); }

  void fill_status(PeerStatus& status) const;

 private:
  struct RoundWork {
    AssignmentProgress progress;
    SampleSet started;
    int64_t expected_sample_count = 1;
    std::shared_ptr<const ChunkedBuffer> chunks;
  };

  NodeContext& context_;
  ChunkServer& chunk_server_;
  std::map<int64_t, RoundWork> rounds_;
  // Exponentially decayed sums of the computed samples and their compute time.
  double recent_samples_ = 0, recent_seconds_ = 0;
  int64_t preferred_batch_size_ = 1, calibration_count_ = 0;
  bool was_unassigned_ = false;  // in the last round
  Time next_calibration_time_ = 0;
};

}  // namespace tandem::swarm
