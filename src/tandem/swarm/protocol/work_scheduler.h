#pragma once

#include "tandem/swarm/protocol/context.h"

namespace tandem::swarm {

// The leader's assignment of one round's samples to trainers. Assignments never overlap, so no
// sample counts twice, and the round is averaged only when they cover all its samples.
class WorkScheduler {
 public:
  WorkScheduler(NodeContext& context, int64_t round)
      : context_(context), round_(round), unassigned_(context.config.get_round_samples(round)) {}

  // `trainers` are the peers that are eligible for this round. With `assign_more`, those with
  // little queued work get more samples.
  void advance(const std::vector<const PeerStatus*>& trainers, bool assign_more);

  bool is_fully_assigned() const { return unassigned_.empty(); }

  struct CompletedAssignment {
    PeerId peer;
    std::string name;
    int64_t sample_count;
    Contribution contribution;
  };
  // Returns all assignments once every sample is in a Contribution for `round`; otherwise nullopt.
  std::optional<std::vector<CompletedAssignment>> get_completed_assignments(int64_t round) const;

 private:
  struct TrainerRecord {
    SampleSet samples;
    int64_t expected_sample_count = 1;
    // When the trainer last made progress, and its completed sample count at that time.
    Time last_progress_time = 0;
    int64_t completed_count = -1;
    Time resend_time = 0;
  };

  const AssignmentProgress* find_progress(const PeerStatus& status) const;
  void adopt_existing_work(const PeerStatus& status);
  bool is_overdue(const PeerStatus& status, TrainerRecord& record) const;
  void assign_samples(const std::vector<const PeerStatus*>& trainers);

  NodeContext& context_;
  int64_t round_;
  SampleSet unassigned_;
  std::map<PeerId, TrainerRecord> records_;
};

}  // namespace tandem::swarm
