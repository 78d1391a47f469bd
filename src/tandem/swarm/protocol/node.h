// A peer's protocol state machine. It has no socket, clock or thread: the caller passes in messages
// and the time, and it produces messages and tasks.
#pragma once

#include "tandem/swarm/protocol/leader.h"
#include "tandem/swarm/protocol/local_work_queue.h"
#include "tandem/swarm/protocol/reduction.h"
#include "tandem/swarm/protocol/snapshot_transfer.h"

namespace tandem::swarm {

class Node {
 public:
  struct Config {
    PeerId id;
    std::string name;
    Role role = Role::kTrainer;
    bool is_outbound_only = false;
    double bandwidth = 100;
    // The head and the weight sample of its initial weights, if it has any.
    std::optional<Head> head;
    std::vector<float> weight_sample;
    // It waits this long before it leads, since other peers may have later rounds.
    Time election_delay = 0;
  };
  Node(SwarmConfig config, Config node_config, Outbox& outbox, Time now);

  // These take effect at the next `advance`.
  void receive(PeerId from, const Message& message, Time now);
  void send_status(PeerId peer);
  void remove_peer(PeerId peer);

  // Call after each batch of events, and many times per second.
  void advance(Time now);
  // Whether `advance` should be called again immediately.
  bool has_pending_messages() const { return !context_.loopback_messages.empty(); }

  // Returns one task at a time. Each must be completed with `finish_task`.
  std::optional<Task> take_task(Time now);
  void finish_task(const Task& task, TaskResult result, Time now);

  // Whether the weights include the last round, and every known peer has it too or has timed out.
  // For an auxiliary peer, whether the others have finished the run and left.
  bool is_done() const;
  const std::map<PeerId, Member>& members() const { return context_.members; }

 private:
  void set_time(Time now);
  void handle_message(PeerId from, const PeerStatus& status);
  void handle_message(PeerId from, const WorkAssignment& assignment);
  void handle_message(PeerId from, const ReducePlan& plan);
  void handle_message(PeerId from, const ReduceReport& report);
  void handle_message(PeerId from, const CommitsRequest& request);
  void handle_message(PeerId from, const CommitsResponse& commits);
  void handle_message(PeerId from, const SnapshotRequest& request);
  void handle_message(PeerId from, const Manifest& manifest);
  void handle_message(PeerId from, const ChunkRequest& request);
  void handle_message(PeerId from, const ChunkResponse& response);

  // Returns the commit log of the snapshot download if there is one, else this peer's. May be null.
  CommitLog* get_active_log() const {
    return snapshot_download_ ? snapshot_download_->commit_log.get() : commit_log_.get();
  }
  bool is_leader(PeerId peer) const { return status_.leader && status_.leader->peer == peer; }
  void sync_state();
  void elect_leader();
  void send_heartbeat();
  void finish_install(TaskResult result);
  bool has_drifted(const Commit& commit) const;

  NodeContext context_;
  ChunkServer chunk_server_{context_};
  LocalWorkQueue work_queue_{context_, chunk_server_};
  SnapshotServer snapshot_server_{context_, chunk_server_};
  std::unique_ptr<CommitLog> commit_log_;
  std::unique_ptr<SnapshotDownload> snapshot_download_;
  std::optional<Leader> leader_;
  std::optional<Reduction> reduction_;
  std::shared_ptr<const ChunkedBuffer> reduced_sums_[2];  // this plan's sums, and the last one's

  PeerStatus status_;
  Head applied_head_;
  std::vector<float> weight_sample_;
  bool is_status_changed_ = true, has_drifted_ = false, is_installing_ = false,
       has_seen_finished_peer_ = false;
  // The last serial numbers received from the current leader.
  std::map<int64_t, int64_t> assignment_serials_;
  int64_t plan_serial_ = 0, round_at_last_heartbeat_ = 0;
  Time earliest_leader_time_, next_heartbeat_time_ = 0, task_start_time_ = 0, last_update_time_ = 0;
};

}  // namespace tandem::swarm
