#pragma once

#include "tandem/swarm/protocol/commit_log.h"
#include "tandem/swarm/protocol/work_scheduler.h"

namespace tandem::swarm {

// Coordinates rounds: assigns the samples, plans the reduction, and commits once it has downloaded
// the complete sum. The next leader needs none of its state.
class Leader {
 public:
  Leader(NodeContext& context, const CommitLog& commit_log)
      : context_(context), commit_log_(commit_log), start_time_(context.now) {}

  // Sets the download of the sum of this leader's current plan.
  void set_round_download(std::shared_ptr<RoundDownload> round_download);
  void receive(PeerId from, const ReduceReport& report);
  // `weight_sample` is that of this peer's weights if they are at the commit log's head, and
  // otherwise null.
  void advance(const std::vector<float>* weight_sample);

 private:
  struct ReduceAttempt {
    ReducePlan plan;
    std::vector<WorkScheduler::CompletedAssignment> assignments;
    std::shared_ptr<RoundDownload> round_download;
    std::map<PeerId, ReduceReport> reports;
    Time last_progress_time, resend_time;
  };

  std::vector<const PeerStatus*> get_eligible_trainers(int64_t round) const;
  bool can_start() const;
  void start_attempt(std::vector<WorkScheduler::CompletedAssignment> assignments);
  std::vector<ReducePlan::Reducer> choose_reducers(int64_t input_count) const;
  bool is_attempt_current(const std::vector<WorkScheduler::CompletedAssignment>& assignments) const;
  void suspend_stalled_peers();
  bool validate_sums();
  void broadcast_commit(const std::vector<float>& weight_sample);

  NodeContext& context_;
  const CommitLog& commit_log_;
  Time start_time_;
  bool has_started_ = false;
  std::map<int64_t, WorkScheduler> schedulers_;
  std::optional<ReduceAttempt> attempt_;
};

}  // namespace tandem::swarm
