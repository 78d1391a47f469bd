#include "tandem/swarm/protocol/snapshot_transfer.h"

#include <algorithm>

namespace tandem::swarm {
namespace {

constexpr size_t kMaxSnapshotServers = 4, kMaxSnapshots = 2;
// Hashing blocks the node, so it is spread over several calls of `advance`.
constexpr int kMaxHashesPerAdvance = 32;

}  // namespace

void SnapshotServer::receive(PeerId from, const SnapshotRequest& message) {
  const auto [request, is_new] = requests_.try_emplace(from, Request{message.round, context_.now});
  if (request->second.round != message.round) request->second = {message.round, context_.now};
  request->second.last_seen_time = context_.now;
}

// A request that has timed out accepts an earlier round, unless that snapshot is older than the
// request and another can be created.
const SnapshotServer::Snapshot* SnapshotServer::find_snapshot(const Request& request) const {
  for (const Snapshot& snapshot : snapshots_) {
    if (snapshot.manifest.head.round >= request.round) return &snapshot;
  }
  const bool accepts_earlier_round = has_timed_out(request) && !snapshots_.empty() &&
                                     (snapshots_.size() == kMaxSnapshots ||
                                      snapshots_.back().last_used_time >= request.start_time);
  return accepts_earlier_round ? &snapshots_.back() : nullptr;
}

bool SnapshotServer::needs_snapshot(int64_t applied_round) const {
  return snapshots_.size() < kMaxSnapshots &&
         std::ranges::any_of(
             requests_,
             [&](const auto& entry) {
               const Request& request = entry.second;
               return !find_snapshot(request) &&
                      (applied_round >= request.round || has_timed_out(request));
             });
}

void SnapshotServer::add_snapshot(const Head& head, ChunkedBuffer chunks) {
  snapshots_.push_back(
      {{head}, std::make_shared<const ChunkedBuffer>(std::move(chunks)), 0, context_.now});
}

void SnapshotServer::advance() {
  for (Snapshot& snapshot : snapshots_) {
    if (snapshot.key != 0) continue;
    std::vector<Digest>& hashes = snapshot.manifest.hashes;
    for (int i = 0; i < kMaxHashesPerAdvance && hashes.size() < snapshot.chunks->size(); ++i) {
      hashes.push_back(compute_sha256((*snapshot.chunks)[hashes.size()].bytes()));
    }
    snapshot.last_used_time = context_.now;
    if (hashes.size() < snapshot.chunks->size()) continue;
    snapshot.key = snapshot.manifest.compute_key();
    chunk_server_.register_buffer(snapshot.key, snapshot.chunks);
  }
  std::erase_if(requests_, [&](const auto& entry) {
    const Snapshot* snapshot = find_snapshot(entry.second);
    if (snapshot == nullptr || snapshot->key == 0) {
      return context_.now - entry.second.last_seen_time > context_.timeout();
    }
    context_.send(entry.first, snapshot->manifest);
    return true;
  });
  std::erase_if(snapshots_, [&](const Snapshot& snapshot) {
    const Time last_used_time =
        std::max(snapshot.last_used_time, chunk_server_.get_last_request_time(snapshot.key));
    return context_.now - last_used_time > 2 * context_.timeout();
  });
}

SnapshotDownload::SnapshotDownload(NodeContext& context, ChunkServer& chunk_server,
                                   PeerId source_peer, bool is_single_source,
                                   std::unique_ptr<SnapshotDownload> previous_attempt)
    : context_(context),
      chunk_server_(chunk_server),
      source_peer_(source_peer),
      start_time_(context.now) {
  if (previous_attempt) {
    manifest = std::move(previous_attempt->manifest);
    chunks = previous_attempt->chunks;
  }
  const PeerStatus& source_status = context.members.at(source_peer).status;
  // Servers are chosen at random to balance the load. Outbound-only peers would also load a relay.
  std::map<uint64_t, PeerId> candidates[2];
  for (const auto& [peer, member] : context.members) {
    const PeerStatus& status = member.status;
    const bool is_eligible = !is_single_source && peer != context.self && status.head &&
                             status.leader == source_status.leader;
    if (peer != source_peer && (!is_eligible || context.is_suspended(member))) continue;
    candidates[status.priority.is_outbound_only ? 1 : 0]
              [peer == source_peer ? 0 : context.next_random()] = peer;
  }
  for (const auto& [order, peer] : candidates[candidates[0].empty() ? 1 : 0]) {
    if (servers_.size() < kMaxSnapshotServers) servers_.push_back(peer);
  }
  // Servers can split the transfer only if they snapshot the same round, so it must be ahead of all
  // of them.
  round_ = source_status.head->round + 2 * source_status.rounds_per_heartbeat;
}

void SnapshotDownload::receive(PeerId from, const Manifest& received_manifest) {
  if (!std::ranges::contains(servers_, from) || received_manifest.hashes.empty()) return;
  const BufferKey key = received_manifest.compute_key();
  if (!download_) {
    if (received_manifest.head.round > context_.config.get_round_count()) return;
    auto new_chunks = std::make_shared<ChunkedBuffer>(received_manifest.hashes.size());
    download_.emplace(context_, key, std::ssize(*new_chunks));
    for (size_t i = 0; i < new_chunks->size(); ++i) {
      if (chunks && i < chunks->size() && (*chunks)[i] &&
          manifest.hashes[i] == received_manifest.hashes[i]) {
        (*new_chunks)[i] = (*chunks)[i];
        download_->mark_received(i);
      } else {
        ++missing_chunk_count_;
      }
    }
    manifest = received_manifest;
    chunks = new_chunks;
    chunk_server_.register_buffer(key, chunks);
    commit_log = std::make_unique<CommitLog>(context_, chunk_server_, manifest.head);
  }
  if (key == download_->key()) {
    download_->add_source(from, 0, std::ssize(*chunks),
                          compute_window_size(2 * kMaxSnapshotServers));
  }
  std::erase(servers_, from);
}

bool SnapshotDownload::receive(PeerId from, const ChunkResponse& response) {
  if (!download_ || !download_->accepts(from, response)) return false;
  if (compute_sha256(response.blob.bytes()) != manifest.hashes[response.index]) {
    download_->drop_source(from);
    return true;
  }
  (*chunks)[response.index] = response.blob;
  download_->mark_received(response.index);
  --missing_chunk_count_;
  return true;
}

void SnapshotDownload::advance() {
  // A server with no head is itself joining, and may be waiting for this peer.
  std::erase_if(servers_, [&](PeerId server) {
    const auto member = context_.members.find(server);
    return member == context_.members.end() || !member->second.status.head;
  });
  if (context_.now >= next_request_time_ && !is_complete()) {
    next_request_time_ = context_.now + kHeartbeatInterval;
    for (const PeerId server : servers_) context_.send(server, SnapshotRequest{round_});
  }
  if (!download_) return;
  download_->advance();
  commit_log->advance();
}

bool SnapshotDownload::has_failed() const {
  if (is_complete()) return false;
  if (download_) {
    return download_->get_idle_seconds() > 2 * context_.timeout() ||
           (!download_->has_sources() && servers_.empty());
  }
  // A server creates its snapshot between two tasks, which may be long.
  return servers_.empty() || context_.now - start_time_ > 8 * context_.timeout();
}

}  // namespace tandem::swarm
