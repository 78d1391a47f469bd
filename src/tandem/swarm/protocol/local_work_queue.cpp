#include "tandem/swarm/protocol/local_work_queue.h"

#include <algorithm>

namespace tandem::swarm {

void LocalWorkQueue::receive(const WorkAssignment& assignment, int64_t head_round) {
  const SwarmConfig& config = context_.config;
  const int64_t next = config.get_first_pass(head_round + 1);
  if (assignment.round < next ||
      assignment.round > next + config.get_pipeline_depth() * config.get_pass_count())
    return;
  if (!config.get_round_samples(assignment.round).contains(assignment.samples)) return;
  RoundWork& work = rounds_[assignment.round];
  if (!assignment.samples.contains(work.started)) work = {};
  work.progress.round = assignment.round;
  work.progress.assigned = assignment.samples;
  work.expected_sample_count =
      std::clamp<int64_t>(assignment.expected_sample_count, 1, config.samples_per_round);
}

std::optional<Task> LocalWorkQueue::take_task(int64_t applied_round) {
  for (auto& [round, work] : rounds_) {
    if (round > applied_round + context_.config.get_pipeline_depth()) break;
    AssignmentProgress& progress = work.progress;
    if (const SampleSet samples = (progress.assigned - work.started).first(preferred_batch_size_);
        !samples.empty()) {
      const bool resets_work = work.started.empty();
      work.started = work.started + samples;
      work.chunks.reset();
      progress.contribution.reset();
      return ComputeTask{round, samples, work.expected_sample_count, resets_work};
    }
    if (round <= applied_round + 1 && !progress.contribution && !progress.completed.empty())
      return EncodeTask{applied_round + 1};
  }
  // Throughput is measured outside the rounds, so that a slow peer delays no round while it is
  // measured.
  const bool needs_calibration =
      calibration_count_ < 2 || (was_unassigned_ && context_.now >= next_calibration_time_);
  if (!needs_calibration || !rounds_.empty() || applied_round == context_.config.get_round_count())
    return std::nullopt;
  return ComputeTask{kCalibrationRound,
                     context_.config.get_round_samples(applied_round + 1).first(1)};
}

void LocalWorkQueue::finish_task(const ComputeTask& task, Time seconds,
                                 int64_t preferred_batch_size) {
  if (task.round == kCalibrationRound) {
    was_unassigned_ = false;
    next_calibration_time_ = context_.now + 10 * seconds;
    // The first calibration includes one-time setup, so it is ignored.
    if (++calibration_count_ == 1) return;
  }
  const double decay = task.round == kCalibrationRound ? 0 : 0.8;
  recent_samples_ = decay * recent_samples_ + task.samples.size();
  recent_seconds_ = decay * recent_seconds_ + seconds;
  if (task.round != kCalibrationRound) preferred_batch_size_ = preferred_batch_size;
  // The work may have been dropped meanwhile.
  const auto found = rounds_.find(task.round);
  if (found != rounds_.end()) found->second.progress.completed = found->second.started;
}

void LocalWorkQueue::finish_task(const EncodeTask& task, TaskResult result) {
  const auto found = rounds_.find(context_.config.get_first_pass(task.round));
  if (found == rounds_.end() || found->second.started.empty()) return;
  RoundWork& work = found->second;
  if (result.chunks.empty()) {
    work.progress.contribution = Contribution{.round = task.round};
    return;
  }
  work.progress.contribution =
      Contribution{context_.next_random(), result.norm, std::move(result.stats), task.round};
  work.chunks = std::make_shared<const ChunkedBuffer>(std::move(result.chunks));
  chunk_server_.register_buffer(work.progress.contribution->key, work.chunks);
}

bool LocalWorkQueue::finish_round(const Commit& commit) {
  const int64_t round = commit.parent.round + 1;
  const auto found = rounds_.find(context_.config.get_first_pass(round));
  was_unassigned_ = found == rounds_.end();
  if (was_unassigned_) return false;
  const auto contribution = std::exchange(found->second.progress.contribution, std::nullopt);
  if (round % context_.config.get_pass_count() == 0) rounds_.erase(found);
  return contribution && contribution->key != 0 &&
         std::ranges::contains(commit.contributors, contribution->key, &Commit::Contributor::key);
}

void LocalWorkQueue::fill_status(PeerStatus& status) const {
  status.samples_per_second =
      recent_samples_ > 0
          ? std::clamp(recent_samples_ / std::max(recent_seconds_, 1e-9), 1e-6, 1e12)
          : 0;
  status.preferred_batch_size = preferred_batch_size_;
  status.assignment_progress.clear();
  for (const auto& [round, work] : rounds_) status.assignment_progress.push_back(work.progress);
}

}  // namespace tandem::swarm
