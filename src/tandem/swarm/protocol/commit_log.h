#pragma once

#include <deque>

#include "tandem/swarm/protocol/chunk_transfer.h"

namespace tandem::swarm {

// A committed round with all chunks of its sum.
struct LogEntry {
  Commit commit;
  Head head;
  std::shared_ptr<const ChunkedBuffer> sums;
  Time arrival_time;
};

// Downloads the sum of one round, from the reducers or from any peer that has it.
class RoundDownload {
 public:
  RoundDownload(NodeContext& context, ChunkServer& chunk_server, BufferKey key, const Head& parent);

  // After this call, only chunks that match `hashes` are kept.
  void set_expected_hashes(const std::vector<Digest>& hashes);
  bool receive(PeerId from, const ChunkResponse& response);
  bool is_complete() const { return received_count_ == std::ssize(*sums); }

  const Head parent;
  const std::shared_ptr<ChunkedBuffer> sums;
  std::vector<Digest> hashes;  // of the received or expected chunks
  ChunkDownload download;

 private:
  const ChunkLayout& layout_;
  std::vector<bool> has_chunk_;
  int64_t received_count_ = 0;
  bool has_expected_hashes_ = false;
};

// Returns the other peer with the best head, if that is better than `baseline`; or 0.
PeerId find_best_peer(const NodeContext& context, const std::optional<Head>& baseline);

// One chain of rounds: the most recent ones that this peer has, and later ones that it is
// downloading.
class CommitLog {
 public:
  CommitLog(NodeContext& context, ChunkServer& chunk_server, const Head& start)
      : context_(context), chunk_server_(chunk_server), head_(start) {}

  // The last round that is completely downloaded.
  const Head& head() const { return head_; }
  // The last round whose Commit is known.
  const Head& tip() const { return pending_.empty() ? head_ : pending_.back().head; }
  // Whether `head` is on this chain, as far as the retained entries show.
  bool contains(const Head& head) const;
  // Null if `round` is no longer retained.
  std::shared_ptr<const LogEntry> find_entry(int64_t round) const;
  // Retains the rounds after `round`, regardless of their size.
  void retain_after(int64_t round) { retain_after_round_ = round; }

  // Starts downloading the sums of `plan` before their Commit exists. Null unless `plan.parent` is
  // the tip.
  std::shared_ptr<RoundDownload> prefetch_round(const ReducePlan& plan);
  void receive(PeerId from, const CommitsResponse& commits);
  void receive(PeerId from, const CommitsRequest& request);
  void receive(PeerId from, const ChunkResponse& response);
  void advance();

  // Returns a peer with a better head that this chain does not lead to, or 0.
  PeerId find_fork_peer() const;
  // Whether some peer is known to have later rounds.
  bool is_behind() const { return !pending_.empty() || request_peer_ != 0; }

 private:
  struct PendingCommit {
    Commit commit;
    Head head;
    PeerId source_peer;  // the peer that sent the commit
    std::shared_ptr<RoundDownload> round_download;
    Time sources_added_time = 0;
  };

  void advance_download(PendingCommit& pending);
  void trim_log();
  void request_commits();

  NodeContext& context_;
  ChunkServer& chunk_server_;
  Head head_;
  std::deque<std::shared_ptr<const LogEntry>> log_;
  int64_t log_bytes_ = 0, retain_after_round_ = head_.round;
  std::deque<PendingCommit> pending_;
  std::shared_ptr<RoundDownload> prefetched_;

  // The state of the last CommitsRequest.
  PeerId request_peer_ = 0;
  Head request_head_;
  Time next_request_time_ = 0, response_deadline_ = 0;
  bool is_request_rejected_ = false;
};

}  // namespace tandem::swarm
