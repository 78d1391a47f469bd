#include "tandem/swarm/protocol/leader.h"

#include <algorithm>
#include <cmath>

#include "tandem/kernels/cpu/optim/compress.h"
#include "tandem/swarm/protocol/planning.h"

namespace tandem::swarm {
namespace {

// A lossy codec may slightly increase a vector's norm.
constexpr double kNormTolerance = 1.2;
constexpr double kSuspensionTimeoutMultiple = 8;

}  // namespace

void Leader::set_round_download(std::shared_ptr<RoundDownload> round_download) {
  if (attempt_ && round_download->download.key() == attempt_->plan.key) {
    attempt_->round_download = std::move(round_download);
  }
}

void Leader::receive(PeerId from, const ReduceReport& report) {
  if (!attempt_ || report.key != attempt_->plan.key) return;
  if (!std::ranges::contains(attempt_->plan.reducers, from, &ReducePlan::Reducer::peer)) return;
  if (report.faulty_peer != 0) {
    context_.suspend_peer(report.faulty_peer, "its gradient is malformed or not finite",
                          kSuspensionTimeoutMultiple * context_.timeout());
    attempt_.reset();
    return;
  }
  ReduceReport& last_report = attempt_->reports[from];
  if (report.received_chunk_count < last_report.received_chunk_count) return;
  if (report.received_chunk_count > last_report.received_chunk_count)
    attempt_->last_progress_time = context_.now;
  last_report = report;
}

// A trainer that is one round short of being able to work on `round` is eligible, since it is about
// to receive the missing round.
std::vector<const PeerStatus*> Leader::get_eligible_trainers(int64_t round) const {
  std::vector<const PeerStatus*> eligible;
  for (const auto& [peer, member] : context_.members) {
    const PeerStatus& status = member.status;
    if (status.role == Role::kTrainer && status.samples_per_second > 0 && status.head &&
        status.leader && status.leader->peer == context_.self && !context_.is_suspended(member) &&
        status.head->round + context_.config.get_pipeline_depth() + 1 >= round &&
        commit_log_.contains(*status.head)) {
      eligible.push_back(&status);
    }
  }
  return eligible;
}

// A new leader first waits for the trainers to report their progress.
bool Leader::can_start() const {
  const int64_t round = commit_log_.head().round + 1,
                ready_count = std::ssize(get_eligible_trainers(round));
  if (round == 1 && ready_count < context_.config.options.min_trainer_count) return false;
  return context_.now - start_time_ >= kHeartbeatInterval ||
         ready_count == std::ranges::count_if(context_.members, [](const auto& entry) {
           return entry.second.status.role == Role::kTrainer && entry.second.status.head;
         });
}

void Leader::advance(const std::vector<float>* weight_sample) {
  if (commit_log_.is_behind()) return;
  has_started_ = has_started_ || can_start();
  const SwarmConfig& config = context_.config;
  const int64_t round = commit_log_.head().round + 1;
  if (!has_started_ || round > config.get_round_count()) return;

  const int64_t first = config.get_first_pass(round);
  schedulers_.erase(schedulers_.begin(), schedulers_.lower_bound(first));
  bool assign_more = true;
  for (int64_t scheduled_round = first; scheduled_round < first + config.get_pipeline_depth() &&
                                        scheduled_round <= config.get_round_count();
       ++scheduled_round) {
    WorkScheduler& scheduler =
        schedulers_.try_emplace(scheduled_round, context_, scheduled_round).first->second;
    scheduler.advance(get_eligible_trainers(scheduled_round), assign_more);
    assign_more = scheduler.is_fully_assigned();
  }

  auto assignments = schedulers_.at(first).get_completed_assignments(round);
  if (attempt_ && !(assignments && is_attempt_current(*assignments))) attempt_.reset();
  if (!assignments) return;
  if (!attempt_) return start_attempt(std::move(*assignments));
  if (!attempt_->round_download) return;

  const bool have_all_reported =
      std::ranges::all_of(attempt_->plan.reducers, [&](const ReducePlan::Reducer& reducer) {
        return attempt_->reports[reducer.peer].squared_norms.size() == attempt_->plan.inputs.size();
      });
  if (have_all_reported && attempt_->round_download->is_complete()) {
    if (weight_sample == nullptr) return;
    if (validate_sums()) broadcast_commit(*weight_sample);
    attempt_.reset();
  } else if (std::min(context_.now - attempt_->last_progress_time,
                      attempt_->round_download->download.get_idle_seconds()) >
             context_.timeout() + 2 * kHeartbeatInterval) {
    suspend_stalled_peers();
    attempt_.reset();
  } else if (context_.now >= attempt_->resend_time) {
    attempt_->resend_time = context_.now + kHeartbeatInterval;
    context_.broadcast(attempt_->plan);
  }
}

bool Leader::is_attempt_current(
    const std::vector<WorkScheduler::CompletedAssignment>& assignments) const {
  const auto key = [](const WorkScheduler::CompletedAssignment& assignment) {
    return std::pair(assignment.peer, assignment.contribution.key);
  };
  return attempt_->plan.parent == commit_log_.head() &&
         std::ranges::equal(assignments, attempt_->assignments, {}, key, key) &&
         std::ranges::all_of(attempt_->plan.reducers, [&](const ReducePlan::Reducer& reducer) {
           return context_.members.contains(reducer.peer);
         });
}

void Leader::start_attempt(std::vector<WorkScheduler::CompletedAssignment> assignments) {
  ReducePlan plan{context_.next_serial(), context_.next_random(), commit_log_.head()};
  std::vector<const Contribution*> contributions;
  for (const WorkScheduler::CompletedAssignment& assignment : assignments) {
    if (assignment.contribution.key == 0) continue;
    contributions.push_back(&assignment.contribution);
    plan.inputs.push_back({assignment.peer, assignment.contribution.key});
  }
  const std::vector<float> factors =
      compute_clip_factors(contributions, context_.config.options.norm_bound);
  for (size_t i = 0; i < factors.size(); ++i) plan.inputs[i].factor = factors[i];
  plan.reducers = choose_reducers(std::ssize(plan.inputs));
  context_.broadcast(plan);
  attempt_ = {std::move(plan), std::move(assignments),           nullptr, {},
              context_.now,    context_.now + kHeartbeatInterval};
}

// Outbound-only peers would load a relay twice, so they reduce only if no other peer can.
std::vector<ReducePlan::Reducer> Leader::choose_reducers(int64_t input_count) const {
  std::vector<PeerId> peers;
  std::vector<ReducerCapacity> capacities;
  for (const auto& [peer, member] : context_.members) {
    const PeerStatus& status = member.status;
    const bool is_auxiliary = status.role == Role::kAuxiliary;
    if (status.priority.is_outbound_only || context_.is_suspended(member) || !status.leader ||
        status.leader->peer != context_.self || !(is_auxiliary || status.head)) {
      continue;
    }
    peers.push_back(peer);
    capacities.push_back({status.bandwidth, is_auxiliary});
  }
  const auto chunk_count =
      static_cast<int32_t>(context_.config.get_layout(commit_log_.head().round + 1).size());
  if (peers.empty() || input_count == 0) return {{context_.self, 0, chunk_count}};

  std::vector<ReducePlan::Reducer> reducers;
  const std::vector<double> fractions = partition_by_bandwidth(capacities, input_count);
  double sum = 0;
  int32_t begin = 0;
  for (size_t i = 0; i < peers.size(); ++i) {
    sum += fractions[i];
    const auto end = static_cast<int32_t>(std::lround(sum * chunk_count));
    if (end > begin) reducers.push_back({peers[i], std::exchange(begin, end), end});
  }
  return reducers;
}

// Suspends stalled reducers first. Once the leader is the only reducer, it observes directly which
// trainer does not send its chunks.
void Leader::suspend_stalled_peers() {
  const Time duration = kSuspensionTimeoutMultiple * context_.timeout();
  const ChunkedBuffer& sums = *attempt_->round_download->sums;
  for (const ReducePlan::Reducer& reducer : attempt_->plan.reducers) {
    const ReduceReport& report = attempt_->reports[reducer.peer];
    const bool delivered = report.squared_norms.size() == attempt_->plan.inputs.size() &&
                           std::all_of(sums.begin() + reducer.begin, sums.begin() + reducer.end,
                                       [](const Blob& blob) { return static_cast<bool>(blob); });
    if (delivered) continue;
    const PeerId faulty_peer = reducer.peer == context_.self ? report.slowest_peer : reducer.peer;
    context_.suspend_peer(faulty_peer, "its shard of the average timed out", duration);
  }
}

bool Leader::validate_sums() {
  const ReducePlan& plan = attempt_->plan;
  const ChunkLayout& layout = context_.config.get_layout(plan.parent.round + 1);
  const Time duration = kSuspensionTimeoutMultiple * context_.timeout();
  bool is_valid = true;
  const auto reject_peer = [&](PeerId peer, const char* reason) {
    context_.suspend_peer(peer, reason, duration);
    is_valid = is_valid && peer == context_.self;
  };
  size_t input_index = 0;
  for (const WorkScheduler::CompletedAssignment& assignment : attempt_->assignments) {
    if (assignment.contribution.key == 0) continue;
    double squared_norm = 0;
    for (const auto& [peer, report] : attempt_->reports)
      squared_norm += report.squared_norms[input_index];
    if (std::sqrt(squared_norm) > kNormTolerance * assignment.contribution.norm + 1e-30) {
      reject_peer(assignment.peer, "its gradient norm is larger than it reported");
    }
    ++input_index;
  }
  std::vector<float> values;
  for (const ReducePlan::Reducer& reducer : plan.reducers) {
    for (int32_t index = reducer.begin; index < reducer.end; ++index) {
      values.resize(layout[index].size);
      layout[index].decode((*attempt_->round_download->sums)[index], values.data());
      if (std::isfinite(kernels::cpu::sum_squares(values.data(), std::ssize(values)))) continue;
      reject_peer(reducer.peer, "its shard of the average is not finite");
      break;
    }
  }
  return is_valid;
}

void Leader::broadcast_commit(const std::vector<float>& weight_sample) {
  const ReducePlan& plan = attempt_->plan;
  Commit commit{.parent = plan.parent,
                .key = plan.key,
                .hashes = attempt_->round_download->hashes,
                .weight_sample = weight_sample};
  size_t input_index = 0;
  for (const WorkScheduler::CompletedAssignment& assignment : attempt_->assignments) {
    const bool is_included = assignment.contribution.key != 0;
    commit.contributors.push_back({assignment.name, assignment.contribution.key,
                                   assignment.sample_count,
                                   is_included ? plan.inputs[input_index++].factor : 0});
    if (is_included) commit.stats += assignment.contribution.stats;
  }
  context_.broadcast(CommitsResponse{plan.parent, {std::move(commit)}});
}

}  // namespace tandem::swarm
