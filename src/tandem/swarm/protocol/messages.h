// The messages of the swarm protocol. Any message may be lost, duplicated or reordered.
#pragma once

#include <optional>
#include <variant>

#include "tandem/swarm/protocol/bytes.h"
#include "tandem/swarm/protocol/sample_set.h"
#include "tandem/train/config/swarm_options.h"

namespace tandem::swarm {

using PeerId = uint64_t;     // identifies a process; never 0
using BufferKey = uint64_t;  // identifies a ChunkedBuffer; never 0
using Role = train::SwarmOptions::Role;

constexpr size_t kMaxPeers = 4096;

// Letters, digits and `._@+-`, at most 64, so that a name is safe wherever it is shown.
bool is_valid_peer_name(std::string_view name);

// The last commit of a chain. Peers follow the greatest head.
struct Head {
  int64_t round = 0;         // the number of committed rounds
  int64_t sample_count = 0;  // the samples included in those rounds
  Digest digest{};

  auto operator<=>(const Head&) const = default;
  auto fields() { return std::tie(round, sample_count, digest); }
  bool is_valid() const;
};

// Among the eligible peers, the one with the smallest value is the leader.
struct ElectionPriority {
  bool is_outbound_only = true;
  int64_t join_round = 0;  // the round at which it received its state
  PeerId peer = 0;

  auto operator<=>(const ElectionPriority&) const = default;
  auto fields() { return std::tie(is_outbound_only, join_round, peer); }
};

// The token counts and the loss sums of a set of samples.
struct BatchStats {
  int64_t token_count = 0, target_count = 0, label_count = 0, loss_sample_count = 0;
  std::vector<double> loss_sums;

  BatchStats& operator+=(const BatchStats& other);
  auto fields() {
    return std::tie(token_count, target_count, label_count, loss_sample_count, loss_sums);
  }
  bool is_valid() const;
};

// A peer's summand of a round's sum, encoded and ready for download.
struct Contribution {
  BufferKey key = 0;  // 0 if it was not finite, and is dropped
  double norm = 0;
  BatchStats stats;
  int64_t round = 0;

  auto fields() { return std::tie(key, norm, stats, round); }
  bool is_valid() const { return norm >= 0; }
};

// A trainer's progress on the samples that were assigned to it for a round.
struct AssignmentProgress {
  int64_t round = 0;
  SampleSet assigned, completed;
  std::optional<Contribution> contribution;  // of the `completed` samples

  auto fields() { return std::tie(round, assigned, completed, contribution); }
};

// The heartbeat. The leader also receives one after every change, and only the leader receives
// `assignment_progress`.
struct PeerStatus {
  int64_t serial = 0;
  std::string name;
  Role role = Role::kTrainer;
  double bandwidth = 1;
  ElectionPriority priority;
  std::optional<ElectionPriority> leader;
  std::optional<Head> head;          // empty while it downloads a snapshot
  bool is_finished = false;          // whether its weights include the last round
  int64_t rounds_per_heartbeat = 0;  // in the last heartbeat interval
  double samples_per_second = 0;     // 0 if unknown
  int64_t preferred_batch_size = 1;  // samples per ComputeTask
  std::vector<AssignmentProgress> assignment_progress;

  auto fields() {
    return std::tie(serial, name, role, bandwidth, priority, leader, head, is_finished,
                    rounds_per_heartbeat, samples_per_second, preferred_batch_size,
                    assignment_progress);
  }
  bool is_valid() const;
};

// All samples of `round` that are assigned to a trainer so far. The trainer discards its work if
// that includes any other sample.
struct WorkAssignment {
  int64_t serial = 0, round = 0;
  SampleSet samples;
  int64_t expected_sample_count = 1;  // its estimated total for the round

  auto fields() { return std::tie(serial, round, samples, expected_sample_count); }
};

// One attempt at averaging: each reducer sums a range of the chunks, and serves the sums under
// `key`.
struct ReducePlan {
  struct ReduceInput {
    PeerId peer = 0;
    BufferKey key = 0;
    float factor = 1;
    auto fields() { return std::tie(peer, key, factor); }
  };
  struct Reducer {
    PeerId peer = 0;
    int32_t begin = 0, end = 0;
    auto fields() { return std::tie(peer, begin, end); }
  };

  int64_t serial = 0;
  BufferKey key = 0;
  Head parent;
  std::vector<ReduceInput> inputs;
  std::vector<Reducer> reducers;

  auto fields() { return std::tie(serial, key, parent, inputs, reducers); }
  bool is_valid() const { return inputs.size() <= kMaxPeers; }
};

// A reducer's progress, sent to the leader.
struct ReduceReport {
  BufferKey key = 0;
  int64_t received_chunk_count = 0;
  // The squared norm of each input within the reducer's range; empty until all are received.
  std::vector<double> squared_norms;
  PeerId slowest_peer = 0;  // the peer with the fewest received chunks
  PeerId faulty_peer = 0;   // a peer that sent an invalid chunk

  auto fields() {
    return std::tie(key, received_chunk_count, squared_norms, slowest_peer, faulty_peer);
  }
};

// A round as every peer applies it. Its digest is the next Head's.
struct Commit {
  struct Contributor {
    std::string name;
    BufferKey key = 0;  // of its Contribution; 0 if that was dropped
    int64_t sample_count = 0;
    float factor = 1;
    auto fields() { return std::tie(name, key, sample_count, factor); }
    bool is_valid() const;
  };

  Head parent;
  BufferKey key = 0;
  std::vector<Contributor> contributors;
  BatchStats stats;                  // of the included contributions
  std::vector<Digest> hashes;        // of the sum's chunks
  std::vector<float> weight_sample;  // a sample of the leader's weights at `parent`

  Head compute_head() const;
  auto fields() { return std::tie(parent, key, contributors, stats, hashes, weight_sample); }
};

struct CommitsRequest {
  Head after;
  auto fields() { return std::tie(after); }
};

// The first few commits that follow `after`. Empty if the sender's commit log does not contain that
// head.
struct CommitsResponse {
  Head after;
  std::vector<Commit> commits;
  auto fields() { return std::tie(after, commits); }
};

// Requests a snapshot of the state after `round`, or after the earliest later round that is
// available.
struct SnapshotRequest {
  int64_t round = 0;
  auto fields() { return std::tie(round); }
};

struct Manifest {
  Head head;
  std::vector<Digest> hashes;

  // Peers with identical snapshots serve them under the same key.
  BufferKey compute_key() const;
  auto fields() { return std::tie(head, hashes); }
};

struct ChunkRequest {
  BufferKey key = 0;
  std::vector<int32_t> indices;
  auto fields() { return std::tie(key, indices); }
};

struct ChunkResponse {
  BufferKey key = 0;
  int32_t index = 0;
  Blob blob;
  auto fields() { return std::tie(key, index, blob); }
};

using Message =
    std::variant<PeerStatus, WorkAssignment, ReducePlan, ReduceReport, CommitsRequest,
                 CommitsResponse, SnapshotRequest, Manifest, ChunkRequest, ChunkResponse>;

// Appends to `out`.
void encode_message(const Message& message, std::string& out);
// Throws ParseError.
Message decode_message(Blob bytes);

}  // namespace tandem::swarm
