#include "tandem/swarm/protocol/work_scheduler.h"

#include <algorithm>
#include <cmath>

namespace tandem::swarm {
namespace {

// A trainer gets at least this much work per assignment, and gets more before it has less queued,
// which hides the message latency.
constexpr Time kMinQueuedWorkSeconds = 0.25;

}  // namespace

const AssignmentProgress* WorkScheduler::find_progress(const PeerStatus& status) const {
  const auto found =
      std::ranges::find(status.assignment_progress, round_, &AssignmentProgress::round);
  return found == status.assignment_progress.end() ? nullptr : &*found;
}

// Keeps work that was assigned by another leader or before a suspension, if its samples are still
// unassigned.
void WorkScheduler::adopt_existing_work(const PeerStatus& status) {
  const AssignmentProgress* progress = find_progress(status);
  if (progress == nullptr || progress->assigned.empty() || records_.contains(status.priority.peer))
    return;
  if (!unassigned_.contains(progress->assigned)) return;
  unassigned_ = unassigned_ - progress->assigned;
  records_[status.priority.peer] = {progress->assigned, progress->assigned.size()};
}

bool WorkScheduler::is_overdue(const PeerStatus& status, TrainerRecord& record) const {
  const AssignmentProgress* progress = find_progress(status);
  const int64_t completed_count = progress != nullptr ? progress->completed.size() : 0;
  const bool has_contributed = progress != nullptr && progress->contribution &&
                               progress->contribution->round > status.head->round &&
                               progress->completed == record.samples;
  // Its contribution waits for the previous round, and so may its computation.
  const bool is_waiting = round_ > status.head->round + 1;
  if (std::exchange(record.completed_count, completed_count) != completed_count ||
      has_contributed || is_waiting)
    record.last_progress_time = context_.now;
  const Time batch_seconds = status.preferred_batch_size / status.samples_per_second;
  return context_.now - record.last_progress_time > 2 * context_.timeout() + 4 * batch_seconds;
}

void WorkScheduler::advance(const std::vector<const PeerStatus*>& trainers, bool assign_more) {
  std::map<PeerId, TrainerRecord> retained_records;
  for (const PeerStatus* status : trainers) {
    const PeerId peer = status->priority.peer;
    adopt_existing_work(*status);
    const auto found = records_.find(peer);
    if (found == records_.end()) continue;
    if (peer != context_.self && is_overdue(*status, found->second)) {
      context_.suspend_peer(peer, "its samples are overdue", 4 * context_.timeout());
    } else {
      retained_records.insert(records_.extract(found));
    }
  }
  for (const auto& [peer, record] : records_) unassigned_ = unassigned_ + record.samples;
  records_ = std::move(retained_records);
  if (assign_more && !unassigned_.empty()) assign_samples(trainers);

  for (auto& [peer, record] : records_) {
    const AssignmentProgress* progress = find_progress(context_.members.at(peer).status);
    if ((progress != nullptr && progress->assigned == record.samples) ||
        context_.now < record.resend_time) {
      continue;
    }
    record.resend_time = context_.now + kHeartbeatInterval;
    context_.send(peer, WorkAssignment{context_.next_serial(), round_, record.samples,
                                       record.expected_sample_count});
  }
}

// Each trainer gets half of what it could compute before the round ends, so assignments shrink
// towards the end.
void WorkScheduler::assign_samples(const std::vector<const PeerStatus*>& trainers) {
  struct Candidate {
    PeerId peer;
    double throughput;
    int64_t preferred_batch_size, queued_count;
  };
  std::vector<Candidate> candidates;
  double throughput = 0, remaining_count = unassigned_.size();
  for (const PeerStatus* status : trainers) {
    const PeerId peer = status->priority.peer;
    if (context_.is_suspended(context_.members.at(peer))) continue;
    const auto record = records_.find(peer);
    const AssignmentProgress* progress = find_progress(*status);
    int64_t queued_count = 0;
    if (record != records_.end()) {
      queued_count = (progress != nullptr ? record->second.samples - progress->completed
                                          : record->second.samples)
                         .size();
    }
    candidates.push_back(
        {peer, status->samples_per_second, status->preferred_batch_size, queued_count});
    throughput += status->samples_per_second;
    remaining_count += queued_count;
  }
  const Time remaining_seconds = remaining_count / throughput;
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::throughput);

  for (Candidate& candidate : candidates) {
    const double min_queued_count = std::max<double>(candidate.preferred_batch_size,
                                                     kMinQueuedWorkSeconds * candidate.throughput);
    if (candidate.queued_count > min_queued_count) continue;
    const double capacity = remaining_seconds * candidate.throughput - candidate.queued_count;
    // Rounded down, so that a slow trainer is not the last to finish.
    auto count = static_cast<int64_t>(std::min(capacity, std::max(capacity / 2, min_queued_count)));
    // An idle trainer gets one sample unless the others would finish sooner without it.
    const bool shortens_round =
        &candidate == candidates.data() ||
        1 / candidate.throughput <=
            remaining_count / (throughput - candidate.throughput) + 1 / candidates[0].throughput;
    if (count < 1 && candidate.queued_count == 0 && shortens_round) count = 1;
    const SampleSet samples = unassigned_.first(count);
    if (samples.empty()) continue;
    unassigned_ = unassigned_ - samples;
    TrainerRecord& record = records_[candidate.peer];
    record.samples = record.samples + samples;
    record.expected_sample_count = std::ceil(context_.config.get_round_samples(round_).size() *
                                             candidate.throughput / throughput);
    record.resend_time = 0;
    if (candidate.queued_count == 0) record.last_progress_time = context_.now;
  }
}

std::optional<std::vector<WorkScheduler::CompletedAssignment>>
WorkScheduler::get_completed_assignments(int64_t round) const {
  if (!unassigned_.empty()) return std::nullopt;
  std::vector<CompletedAssignment> assignments;
  for (const auto& [peer, record] : records_) {
    const PeerStatus& status = context_.members.at(peer).status;
    const AssignmentProgress* progress = find_progress(status);
    if (progress == nullptr || !progress->contribution || progress->contribution->round != round ||
        progress->completed != record.samples)
      return std::nullopt;
    assignments.push_back({peer, status.name, record.samples.size(), *progress->contribution});
  }
  return assignments;
}

}  // namespace tandem::swarm
