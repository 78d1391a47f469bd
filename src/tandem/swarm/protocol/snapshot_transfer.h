// Transfers a snapshot of the shared state to a peer that joins, lags or has drifted.
#pragma once

#include "tandem/swarm/protocol/commit_log.h"

namespace tandem::swarm {

// Keeps a snapshot for as long as other peers download it.
class SnapshotServer {
 public:
  SnapshotServer(NodeContext& context, ChunkServer& chunk_server)
      : context_(context), chunk_server_(chunk_server) {}

  void receive(PeerId from, const SnapshotRequest& message);
  // Whether to create a snapshot of the weights at `applied_round`.
  bool needs_snapshot(int64_t applied_round) const;
  void add_snapshot(const Head& head, ChunkedBuffer chunks);
  void clear() { snapshots_.clear(); }
  void advance();

 private:
  struct Request {
    int64_t round;
    Time start_time, last_seen_time;
  };
  struct Snapshot {
    Manifest manifest;
    std::shared_ptr<const ChunkedBuffer> chunks;
    BufferKey key = 0;  // 0 until all chunks are hashed
    Time last_used_time;
  };

  bool has_timed_out(const Request& request) const {
    return context_.now - request.start_time > 3 * kHeartbeatInterval;
  }
  const Snapshot* find_snapshot(const Request& request) const;

  NodeContext& context_;
  ChunkServer& chunk_server_;
  std::map<PeerId, Request> requests_;
  std::deque<Snapshot> snapshots_;
};

// Downloads a snapshot from several peers, and concurrently the rounds that follow it.
class SnapshotDownload {
 public:
  // `source_peer` is the peer whose chain to join. With `is_single_source`, only that peer serves
  // the snapshot. Chunks of `previous_attempt` are reused if their hashes match.
  SnapshotDownload(NodeContext& context, ChunkServer& chunk_server, PeerId source_peer,
                   bool is_single_source, std::unique_ptr<SnapshotDownload> previous_attempt);

  void receive(PeerId from, const Manifest& manifest);
  bool receive(PeerId from, const ChunkResponse& response);
  void advance();

  bool has_failed() const;
  bool is_complete() const { return commit_log && missing_chunk_count_ == 0; }
  PeerId source_peer() const { return source_peer_; }

  // Set once a manifest is received.
  std::unique_ptr<CommitLog> commit_log;
  Manifest manifest;
  std::shared_ptr<ChunkedBuffer> chunks;

 private:
  NodeContext& context_;
  ChunkServer& chunk_server_;
  PeerId source_peer_;
  std::vector<PeerId> servers_;
  int64_t round_;
  Time start_time_, next_request_time_ = 0;
  std::optional<ChunkDownload> download_;
  int64_t missing_chunk_count_ = 0;
};

}  // namespace tandem::swarm
