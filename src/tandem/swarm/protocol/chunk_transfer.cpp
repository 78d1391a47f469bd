#include "tandem/swarm/protocol/chunk_transfer.h"

#include <algorithm>

namespace tandem::swarm {
namespace {

constexpr int64_t kMaxWindowSize = 16;
// A well-behaved peer has one window of requests in flight for each of a few buffers.
constexpr size_t kMaxPendingChunkRequests = 16 * kMaxWindowSize;

}  // namespace

int64_t compute_window_size(size_t source_count) {
  return std::clamp<int64_t>(3 * kMaxWindowSize / std::max<size_t>(1, source_count), 2,
                             kMaxWindowSize);
}

bool ChunkServer::try_send_chunk(PeerId to, BufferKey key, int32_t index) {
  const auto found = buffers_.find(key);
  const auto buffer = found == buffers_.end() ? nullptr : found->second.lock();
  if (!buffer || index < 0 || index >= std::ssize(*buffer) || !(*buffer)[index]) return false;
  last_request_times_[key] = last_served_time_ = context_.now;
  context_.send(to, ChunkResponse{key, index, (*buffer)[index]});
  return true;
}

void ChunkServer::receive(PeerId from, const ChunkRequest& request) {
  if (std::ssize(request.indices) > kMaxWindowSize) return;
  for (const int32_t index : request.indices) {
    if (try_send_chunk(from, request.key, index)) continue;
    auto& pending = pending_requests_[from];
    if (pending.size() < kMaxPendingChunkRequests)
      pending[{request.key, index}] = context_.now + context_.timeout();
  }
}

void ChunkServer::advance() {
  for (auto peer = pending_requests_.begin(); peer != pending_requests_.end();) {
    std::erase_if(peer->second, [&](const auto& entry) {
      const auto& [chunk, deadline] = entry;
      return deadline < context_.now || try_send_chunk(peer->first, chunk.first, chunk.second);
    });
    peer = peer->second.empty() ? pending_requests_.erase(peer) : std::next(peer);
  }
  // `advance` runs many times per buffer, so checking one at random is enough to remove the expired
  // ones.
  const auto candidate = buffers_.lower_bound(context_.next_random());
  if (candidate != buffers_.end() && candidate->second.expired()) {
    last_request_times_.erase(candidate->first);
    buffers_.erase(candidate);
  }
}

Time ChunkServer::get_last_request_time(BufferKey key) const {
  const auto found = last_request_times_.find(key);
  return found == last_request_times_.end() ? 0 : found->second;
}

void ChunkDownload::add_source(PeerId peer, int32_t begin, int32_t end, int64_t window) {
  SourceState& source = sources_[peer];
  source.begin = source.next = begin;
  source.end = end;
  source.window = window;
}

void ChunkDownload::drop_source(PeerId peer) {
  const auto found = sources_.find(peer);
  if (found == sources_.end()) return;
  cancel_requests(found->second);
  sources_.erase(found);
}

bool ChunkDownload::accepts(PeerId from, const ChunkResponse& response) const {
  const auto source = sources_.find(from);
  return response.key == key_ && source != sources_.end() &&
         response.index >= source->second.begin && response.index < source->second.end &&
         states_[response.index] != State::kReceived;
}

void ChunkDownload::mark_received(int32_t index) {
  states_[index] = State::kReceived;
  last_progress_time_ = context_->now;
  const auto requested = requested_from_.extract(index);
  if (!requested) return;
  SourceState& source = sources_.at(requested.mapped());
  std::erase(source.requested, index);
  source.deadline = context_->now + source.timeout;
}

void ChunkDownload::mark_missing(int32_t index) {
  states_[index] = State::kMissing;
  requested_from_.erase(index);
  for (auto& [peer, source] : sources_) source.next = std::clamp(index, source.begin, source.next);
}

void ChunkDownload::cancel_requests(SourceState& source) {
  for (const int32_t index : std::exchange(source.requested, {})) mark_missing(index);
}

void ChunkDownload::request_chunks(PeerId peer, SourceState& source) {
  // Requesting half a window at a time saves messages.
  if (2 * source.requested.size() > source.window) return;
  if (source.requested.empty()) source.deadline = context_->now + source.timeout;
  ChunkRequest request{key_};
  for (; source.next < source.end && source.requested.size() < source.window; ++source.next) {
    if (states_[source.next] != State::kMissing) continue;
    states_[source.next] = State::kRequested;
    requested_from_[source.next] = peer;
    source.requested.push_back(source.next);
    request.indices.push_back(source.next);
  }
  if (!request.indices.empty()) context_->send(peer, std::move(request));
}

void ChunkDownload::advance() {
  std::vector<PeerId> timed_out, disconnected;
  for (auto& [peer, source] : sources_) {
    if (source.requested.empty() && source.next == source.end) continue;
    if (!context_->members.contains(peer)) {
      disconnected.push_back(peer);
    } else if (!source.requested.empty() && source.deadline < context_->now) {
      timed_out.push_back(peer);
      cancel_requests(source);
      source.timeout = std::min(2 * source.timeout, context_->timeout());
    }
  }
  for (const PeerId peer : disconnected) drop_source(peer);
  // The other sources get the first chance at the chunks of a source that timed out.
  for (auto& [peer, source] : sources_) {
    if (!std::ranges::contains(timed_out, peer)) request_chunks(peer, source);
  }
  for (const PeerId peer : timed_out) request_chunks(peer, sources_.at(peer));
}

}  // namespace tandem::swarm
