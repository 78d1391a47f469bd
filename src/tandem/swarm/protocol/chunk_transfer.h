// Transfers chunked buffers between peers. The receiver requests each chunk, and retries after a
// timeout.
#pragma once

#include "tandem/swarm/protocol/context.h"

namespace tandem::swarm {

// Serves this peer's buffers, each for as long as its owner keeps it alive.
class ChunkServer {
 public:
  explicit ChunkServer(NodeContext& context) : context_(context) {}

  void register_buffer(BufferKey key, const std::shared_ptr<const ChunkedBuffer>& buffer) {
    buffers_[key] = buffer;
  }
  // Responds immediately, or once the chunks are available.
  void receive(PeerId from, const ChunkRequest& request);
  void advance();
  // Returns when a chunk of the buffer `key` was last served, or 0.
  Time get_last_request_time(BufferKey key) const;
  Time last_served_time() const { return last_served_time_; }

 private:
  bool try_send_chunk(PeerId to, BufferKey key, int32_t index);

  NodeContext& context_;
  std::map<BufferKey, std::weak_ptr<const ChunkedBuffer>> buffers_;
  std::map<BufferKey, Time> last_request_times_;
  std::map<PeerId, std::map<std::pair<BufferKey, int32_t>, Time>> pending_requests_;  // deadlines
  Time last_served_time_ = 0;
};

// Downloads the chunks of one buffer, with a window of requests in flight per source.
class ChunkDownload {
 public:
  ChunkDownload(NodeContext& context, BufferKey key, int64_t chunk_count)
      : context_(&context), key_(key), states_(chunk_count, State::kMissing) {}

  // `window` is the maximum number of chunks in flight from `peer`.
  void add_source(PeerId peer, int32_t begin, int32_t end, int64_t window);
  void drop_source(PeerId peer);
  bool has_sources() const { return !sources_.empty(); }

  bool accepts(PeerId from, const ChunkResponse& response) const;
  void mark_received(int32_t index);
  void mark_missing(int32_t index);
  void advance();

  BufferKey key() const { return key_; }
  // Returns the seconds since the last received chunk, or since the start.
  Time get_idle_seconds() const { return context_->now - last_progress_time_; }

 private:
  enum class State : uint8_t { kMissing, kRequested, kReceived };
  struct SourceState {
    int32_t begin, end, next;
    size_t window;
    std::vector<int32_t> requested;
    Time deadline = 0, timeout = 2 * kHeartbeatInterval;
  };

  void cancel_requests(SourceState& source);
  void request_chunks(PeerId peer, SourceState& source);

  NodeContext* context_;
  BufferKey key_;
  std::vector<State> states_;
  std::map<PeerId, SourceState> sources_;
  std::map<int32_t, PeerId> requested_from_;
  Time last_progress_time_ = context_->now;
};

// Returns the window of each of `source_count` sources, such that together they saturate a
// high-latency link.
int64_t compute_window_size(size_t source_count);

}  // namespace tandem::swarm
