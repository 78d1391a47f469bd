// The tasks that a Node issues to the owner of the weights, and their results.
#pragma once

#include <variant>

#include "tandem/swarm/protocol/messages.h"

namespace tandem::swarm {

// The round number of a task that only measures throughput. It is issued only when there is no
// other work to preserve.
constexpr int64_t kCalibrationRound = 0;

// Add `samples` to the work of `round`. With `resets_work`, discard that round's earlier work
// first.
struct ComputeTask {
  int64_t round = 0;
  SampleSet samples;
  int64_t expected_sample_count = 1;  // as in WorkAssignment
  bool resets_work = false;
  auto fields() { return std::tie(round, samples, expected_sample_count, resets_work); }
};

// Encode the work of `round` so far. More samples may follow. The weights are at the previous
// round.
struct EncodeTask {
  int64_t round = 0;
  auto fields() { return std::tie(round); }
};

// Apply the next round. `is_included` is whether the last encoded contribution is part of the sum.
struct ApplyTask {
  Commit commit;
  Head head;
  ChunkedBuffer sums;
  bool is_included = false;
  auto fields() { return std::tie(commit, head, sums, is_included); }
};

// Encode all the state that peers share.
struct CreateSnapshot {
  auto fields() { return std::tie(); }
};

// Load such a snapshot, and discard all local work.
struct InstallSnapshot {
  Head head;
  ChunkedBuffer chunks;
  auto fields() { return std::tie(head, chunks); }
};

using Task = std::variant<ComputeTask, EncodeTask, ApplyTask, CreateSnapshot, InstallSnapshot>;

struct TaskResult {
  // Set by EncodeTask (empty if the update was not finite) and CreateSnapshot.
  ChunkedBuffer chunks;
  double norm = 0;                   // set by EncodeTask
  BatchStats stats;                  // set by EncodeTask
  std::vector<float> weight_sample;  // set by ApplyTask and InstallSnapshot
  int64_t preferred_batch_size = 1;  // set by ComputeTask: the size of the next one
  // Set by InstallSnapshot if the snapshot is incompatible; nothing was changed.
  bool is_rejected = false;
};

}  // namespace tandem::swarm
