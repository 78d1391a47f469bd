#include "tandem/swarm/protocol/node.h"

#include <algorithm>
#include <cmath>
#include <format>

namespace tandem::swarm {
namespace {

// Whether the reducers' ranges cover all `chunk_count` chunks, in order.
bool covers_all_chunks(const ReducePlan& plan, int64_t chunk_count) {
  int64_t covered = 0;
  for (const ReducePlan::Reducer& reducer : plan.reducers) {
    if (reducer.begin != covered || reducer.end <= reducer.begin) return false;
    covered = reducer.end;
  }
  return covered == chunk_count;
}

}  // namespace

Node::Node(SwarmConfig config, Config node_config, Outbox& outbox, Time now)
    : context_(std::move(config), node_config.id, outbox),
      status_{.name = node_config.name,
              .role = node_config.role,
              .bandwidth = node_config.bandwidth,
              .priority = {node_config.is_outbound_only,
                           node_config.head ? node_config.head->round : 0, node_config.id}},
      applied_head_(node_config.head.value_or(Head())),
      weight_sample_(std::move(node_config.weight_sample)),
      round_at_last_heartbeat_(applied_head_.round),
      earliest_leader_time_(now + node_config.election_delay),
      last_update_time_(now) {
  context_.now = now;
  if (node_config.head)
    commit_log_ = std::make_unique<CommitLog>(context_, chunk_server_, *node_config.head);
  context_.members[node_config.id].status = status_;
}

// If this process was paused, missing heartbeats do not indicate that other peers failed.
void Node::set_time(Time now) {
  if (now - context_.now > context_.timeout() / 2) {
    for (auto& [peer, member] : context_.members) member.last_seen_time = now;
    earliest_leader_time_ = std::max(earliest_leader_time_, now + context_.timeout() / 2);
  }
  context_.now = std::max(context_.now, now);
}

void Node::receive(PeerId from, const Message& message, Time now) {
  set_time(now);
  const auto found = context_.members.find(from);
  if (found != context_.members.end()) {
    found->second.last_seen_time = now;
  } else if (!std::holds_alternative<PeerStatus>(message)) {
    return;
  }
  std::visit([&](const auto& alternative) { handle_message(from, alternative); }, message);
}

void Node::send_status(PeerId peer) {
  PeerStatus status = status_;
  if (!is_leader(peer)) status.assignment_progress.clear();
  context_.send(peer, std::move(status));
}

void Node::remove_peer(PeerId peer) {
  const auto removed = context_.members.extract(peer);
  if (removed) context_.log_info(removed.mapped().status.name + " has left");
}

void Node::handle_message(PeerId from, const PeerStatus& status) {
  if (status.priority.peer != from) return;
  has_seen_finished_peer_ = has_seen_finished_peer_ || status.is_finished;
  const auto [found, is_new] = context_.members.try_emplace(from, Member{status, context_.now});
  if (is_new) {
    context_.log_info(status.name + " has joined");
    send_status(from);
  } else if (status.serial >= found->second.status.serial) {
    found->second.status = status;
  }
}

void Node::handle_message(PeerId from, const WorkAssignment& assignment) {
  if (!is_leader(from) || !status_.head || status_.role != Role::kTrainer) return;
  assignment_serials_.erase(assignment_serials_.begin(),
                            assignment_serials_.lower_bound(applied_head_.round));
  if (assignment.round > context_.config.get_round_count() ||
      assignment.serial <= assignment_serials_[assignment.round])
    return;
  assignment_serials_[assignment.round] = assignment.serial;
  work_queue_.receive(assignment, commit_log_->head().round);
  is_status_changed_ = true;
}

void Node::handle_message(PeerId from, const ReducePlan& plan) {
  if (!is_leader(from) || plan.serial <= plan_serial_) return;
  if (plan.parent.round >= context_.config.get_round_count()) return;
  const int64_t chunk_count = std::ssize(context_.config.get_layout(plan.parent.round + 1));
  if (!covers_all_chunks(plan, chunk_count)) return;
  plan_serial_ = plan.serial;

  const auto round_download =
      get_active_log() != nullptr ? get_active_log()->prefetch_round(plan) : nullptr;
  if (leader_ && round_download) leader_->set_round_download(round_download);
  reduction_.reset();
  const auto local_reducer =
      std::ranges::find(plan.reducers, context_.self, &ReducePlan::Reducer::peer);
  if (local_reducer == plan.reducers.end()) return;
  const auto sums =
      round_download ? round_download->sums : std::make_shared<ChunkedBuffer>(chunk_count);
  reduced_sums_[1] = std::exchange(reduced_sums_[0], sums);
  chunk_server_.register_buffer(plan.key, sums);
  reduction_.emplace(context_, from, plan, *local_reducer, sums);
}

void Node::handle_message(PeerId from, const ReduceReport& report) {
  if (leader_) leader_->receive(from, report);
}

void Node::handle_message(PeerId from, const CommitsRequest& request) {
  if (status_.head) commit_log_->receive(from, request);
}

void Node::handle_message(PeerId from, const CommitsResponse& commits) {
  // Update the sender's head without waiting for its next heartbeat.
  std::optional<Head>& head = context_.members.at(from).status.head;
  if (head && !commits.commits.empty()) head = std::max(*head, commits.after);
  if (get_active_log() != nullptr) get_active_log()->receive(from, commits);
}

void Node::handle_message(PeerId from, const SnapshotRequest& request) {
  if (status_.head) snapshot_server_.receive(from, request);
}

void Node::handle_message(PeerId from, const Manifest& manifest) {
  if (snapshot_download_) snapshot_download_->receive(from, manifest);
}

void Node::handle_message(PeerId from, const ChunkRequest& request) {
  chunk_server_.receive(from, request);
}

void Node::handle_message(PeerId from, const ChunkResponse& response) {
  if (reduction_ && reduction_->receive(from, response)) return;
  if (snapshot_download_ && snapshot_download_->receive(from, response)) return;
  if (get_active_log() != nullptr) get_active_log()->receive(from, response);
}

void Node::advance(Time now) {
  set_time(now);
  std::vector<PeerId> timed_out;
  for (const auto& [peer, member] : context_.members) {
    if (peer != context_.self && now - member.last_seen_time > context_.timeout())
      timed_out.push_back(peer);
  }
  for (const PeerId peer : timed_out) remove_peer(peer);

  // Loopback messages are handled immediately, for a bounded number of passes so that other peers
  // do not wait.
  constexpr int kMaxPasses = 8;
  for (int pass = 0; pass == 0 || (pass < kMaxPasses && !context_.loopback_messages.empty());
       ++pass) {
    for (const auto& message : std::exchange(context_.loopback_messages, {})) {
      receive(context_.self, *message, now);
    }
    sync_state();
    elect_leader();
    send_heartbeat();
    if (leader_) leader_->advance(applied_head_ == commit_log_->head() ? &weight_sample_ : nullptr);
    if (reduction_) reduction_->advance();
    snapshot_server_.advance();
    chunk_server_.advance();
  }
}

// Follows the best chain: round by round if possible, and otherwise through a snapshot.
void Node::sync_state() {
  if (status_.role == Role::kAuxiliary) return;
  if (snapshot_download_) {
    snapshot_download_->advance();
  } else if (commit_log_) {
    commit_log_->advance();
  }
  if (is_installing_) return;

  const bool failed = snapshot_download_ && snapshot_download_->has_failed();
  if (failed)
    context_.suspend_peer(snapshot_download_->source_peer(), "it does not send the state",
                          context_.timeout());
  PeerId source_peer = get_active_log() != nullptr ? get_active_log()->find_fork_peer() : 0;
  if (source_peer == 0 && (failed || (!snapshot_download_ && (!commit_log_ || has_drifted_)))) {
    source_peer = find_best_peer(
        context_, commit_log_ && !has_drifted_ ? std::optional(commit_log_->head()) : std::nullopt);
  }
  const bool from_leader = has_drifted_ && status_.leader && !is_leader(context_.self) &&
                           context_.members.contains(status_.leader->peer) &&
                           context_.members.at(status_.leader->peer).status.head;
  if (from_leader && !snapshot_download_) source_peer = status_.leader->peer;
  has_drifted_ = false;
  if (source_peer != 0) {
    const PeerStatus& status = context_.members.at(source_peer).status;
    context_.log_info(
        std::format("fetching the state of {}, at round {}", status.name, status.head->round));
    snapshot_download_ = std::make_unique<SnapshotDownload>(
        context_, chunk_server_, source_peer, from_leader, std::move(snapshot_download_));
  } else if (failed) {
    snapshot_download_.reset();
  }
}

// A peer also yields to a leader that is reachable only by its neighbors.
void Node::elect_leader() {
  const std::optional<Head> head =
      commit_log_ && !snapshot_download_ ? std::optional(commit_log_->head()) : std::nullopt;
  const bool is_finished =
      head && applied_head_.round == context_.config.get_round_count() && !has_drifted_;
  if (head != status_.head) is_status_changed_ = true;
  // Send a heartbeat immediately if this peer's eligibility to lead or its finished state has
  // changed.
  if (head.has_value() != status_.head.has_value() || is_finished != status_.is_finished)
    next_heartbeat_time_ = 0;
  status_.is_finished = is_finished;
  context_.members.at(context_.self).status.head = status_.head = head;

  std::optional<ElectionPriority> leader;
  bool has_higher_priority_leader = false;
  for (const auto& [peer, member] : context_.members) {
    const PeerStatus& status = member.status;
    if (status.role == Role::kTrainer && status.head && (!leader || status.priority < *leader)) {
      leader = status.priority;
    }
    has_higher_priority_leader =
        has_higher_priority_leader ||
        (peer != context_.self && status.head && status.leader &&
         *status.leader < status_.priority && !context_.is_suspended(member));
  }
  if (leader != status_.leader) {
    status_.leader = leader;
    assignment_serials_.clear();
    plan_serial_ = 0;
    reduction_.reset();
    next_heartbeat_time_ = 0;
  }
  if (!is_leader(context_.self) || has_higher_priority_leader ||
      context_.now < earliest_leader_time_) {
    leader_.reset();
  } else if (!leader_) {
    leader_.emplace(context_, *commit_log_);
  }
}

void Node::send_heartbeat() {
  const bool is_heartbeat_due = context_.now >= next_heartbeat_time_;
  if (!is_heartbeat_due && !is_status_changed_) return;
  is_status_changed_ = false;
  ++status_.serial;
  work_queue_.fill_status(status_);
  if (is_heartbeat_due) {
    next_heartbeat_time_ = context_.now + kHeartbeatInterval;
    const int64_t round = status_.head ? status_.head->round : round_at_last_heartbeat_;
    status_.rounds_per_heartbeat =
        std::max<int64_t>(0, round - std::exchange(round_at_last_heartbeat_, round));
    PeerStatus heartbeat = status_;
    heartbeat.assignment_progress.clear();
    const auto shared = std::make_shared<const Message>(std::move(heartbeat));
    for (const auto& [peer, member] : context_.members) {
      if (peer != context_.self && !is_leader(peer)) context_.send(peer, shared);
    }
  }
  context_.members.at(context_.self).status = status_;
  if (status_.leader && !is_leader(context_.self)) context_.send(status_.leader->peer, status_);
}

bool Node::has_drifted(const Commit& commit) const {
  if (commit.weight_sample.size() != weight_sample_.size()) return false;
  double squared_difference = 0, squared_norm = 0;
  for (size_t i = 0; i < weight_sample_.size(); ++i) {
    squared_difference += std::pow(1.0 * weight_sample_[i] - commit.weight_sample[i], 2);
    squared_norm += std::pow(commit.weight_sample[i], 2);
  }
  return std::sqrt(squared_difference) >
         context_.config.options.max_drift * std::sqrt(squared_norm);
}

std::optional<Task> Node::take_task(Time now) {
  set_time(now);
  task_start_time_ = now;
  if (snapshot_download_ && snapshot_download_->is_complete()) {
    is_installing_ = true;
    return InstallSnapshot{snapshot_download_->manifest.head, *snapshot_download_->chunks};
  }
  if (snapshot_download_ || !commit_log_) return std::nullopt;
  if (snapshot_server_.needs_snapshot(applied_head_.round)) return CreateSnapshot();
  if (const auto entry = commit_log_->find_entry(applied_head_.round + 1)) {
    if (has_drifted(entry->commit) && !is_leader(context_.self)) {
      context_.log_info("this peer's weights have drifted from the leader's");
      has_drifted_ = true;
    }
    is_status_changed_ = true;
    return ApplyTask{entry->commit, entry->head, *entry->sums,
                     work_queue_.finish_round(entry->commit)};
  }
  return status_.role == Role::kTrainer ? work_queue_.take_task(applied_head_.round) : std::nullopt;
}

void Node::finish_task(const Task& task, TaskResult result, Time now) {
  set_time(now);
  is_status_changed_ = true;
  if (const auto* compute = std::get_if<ComputeTask>(&task)) {
    work_queue_.finish_task(*compute, now - task_start_time_, result.preferred_batch_size);
  } else if (const auto* encode = std::get_if<EncodeTask>(&task)) {
    work_queue_.finish_task(*encode, std::move(result));
  } else if (std::holds_alternative<CreateSnapshot>(task)) {
    snapshot_server_.add_snapshot(applied_head_, std::move(result.chunks));
  } else if (const auto* apply = std::get_if<ApplyTask>(&task)) {
    applied_head_ = apply->head;
    weight_sample_ = std::move(result.weight_sample);
    commit_log_->retain_after(applied_head_.round);
    last_update_time_ = now;
  } else {
    finish_install(std::move(result));
  }
}

void Node::finish_install(TaskResult result) {
  is_installing_ = false;
  const std::unique_ptr<SnapshotDownload> download = std::move(snapshot_download_);
  if (result.is_rejected) {
    context_.suspend_peer(download->source_peer(), "its snapshot is incompatible",
                          8 * context_.timeout());
    return;
  }
  commit_log_ = std::move(download->commit_log);
  applied_head_ = download->manifest.head;
  weight_sample_ = std::move(result.weight_sample);
  round_at_last_heartbeat_ = commit_log_->head().round;
  // Its election priority is below that of the peers that served the snapshot.
  status_.priority.join_round = applied_head_.round + 1;
  last_update_time_ = context_.now;
  next_heartbeat_time_ = 0;
  work_queue_.clear();
  snapshot_server_.clear();
}

bool Node::is_done() const {
  if (status_.role == Role::kAuxiliary) {
    return has_seen_finished_peer_ && std::ranges::all_of(context_.members, [](const auto& entry) {
             return entry.second.status.role == Role::kAuxiliary;
           });
  }
  if (!status_.is_finished || snapshot_download_ || status_.head != applied_head_ ||
      commit_log_->is_behind())
    return false;
  const Time idle_seconds =
      context_.now - std::max(last_update_time_, chunk_server_.last_served_time());
  return idle_seconds > 4 * context_.timeout() ||
         std::ranges::all_of(context_.members, [&](const auto& entry) {
           const PeerStatus& status = entry.second.status;
           return status.role == Role::kAuxiliary ||
                  (status.is_finished && status.head == applied_head_);
         });
}

}  // namespace tandem::swarm
