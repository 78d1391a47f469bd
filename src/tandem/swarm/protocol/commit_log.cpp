#include "tandem/swarm/protocol/commit_log.h"

#include <algorithm>
#include <ranges>

namespace tandem::swarm {
namespace {

constexpr size_t kMaxCommitsPerResponse = 32, kMaxHashesPerResponse = 1 << 15,
                 kMaxPendingCommits = 1024, kMaxLogEntries = 4096;
// Concurrent downloads let a lagging peer catch up when rounds are short.
constexpr size_t kMaxConcurrentDownloads = 8;

int64_t count_buffer_bytes(const ChunkedBuffer& buffer) {
  int64_t bytes = 0;
  for (const Blob& blob : buffer) bytes += blob.size();
  return bytes;
}

}  // namespace

RoundDownload::RoundDownload(NodeContext& context, ChunkServer& chunk_server, BufferKey key,
                             const Head& parent)
    : parent(parent),
      sums(std::make_shared<ChunkedBuffer>(context.config.get_layout(parent.round + 1).size())),
      hashes(sums->size()),
      download(context, key, std::ssize(*sums)),
      layout_(context.config.get_layout(parent.round + 1)),
      has_chunk_(sums->size()) {
  chunk_server.register_buffer(key, sums);
}

void RoundDownload::set_expected_hashes(const std::vector<Digest>& expected) {
  for (size_t i = 0; i < hashes.size(); ++i) {
    if (!has_chunk_[i] || hashes[i] == expected[i]) continue;
    has_chunk_[i] = false;
    (*sums)[i] = Blob();
    --received_count_;
    download.mark_missing(i);
  }
  hashes = expected;
  has_expected_hashes_ = true;
}

bool RoundDownload::receive(PeerId from, const ChunkResponse& response) {
  if (!download.accepts(from, response)) return false;
  const Digest hash = compute_sha256(response.blob.bytes());
  if (response.blob.size() != layout_[response.index].get_encoded_size() ||
      (has_expected_hashes_ && hash != hashes[response.index])) {
    download.drop_source(from);
    return true;
  }
  hashes[response.index] = hash;
  (*sums)[response.index] = response.blob;
  has_chunk_[response.index] = true;
  ++received_count_;
  download.mark_received(response.index);
  return true;
}

std::shared_ptr<const LogEntry> CommitLog::find_entry(int64_t round) const {
  const int64_t index = std::ssize(log_) - 1 - (head_.round - round);
  return index >= 0 && index < std::ssize(log_) ? log_[index] : nullptr;
}

bool CommitLog::contains(const Head& head) const {
  const int64_t ahead = head.round - head_.round;
  if (ahead > 0) return ahead <= std::ssize(pending_) && pending_[ahead - 1].head == head;
  const auto next = find_entry(head.round + 1);
  return head == (next ? next->commit.parent : head_);
}

std::shared_ptr<RoundDownload> CommitLog::prefetch_round(const ReducePlan& plan) {
  if (plan.parent != tip()) return nullptr;
  prefetched_ = std::make_shared<RoundDownload>(context_, chunk_server_, plan.key, plan.parent);
  for (const ReducePlan::Reducer& reducer : plan.reducers) {
    prefetched_->download.add_source(reducer.peer, reducer.begin, reducer.end,
                                     compute_window_size(plan.reducers.size()));
  }
  return prefetched_;
}

void CommitLog::receive(PeerId from, const CommitsResponse& commits) {
  if (from == request_peer_ && commits.after == request_head_) {
    is_request_rejected_ = commits.commits.empty();
  }
  for (const Commit& commit : commits.commits) {
    if (commit.parent != tip() || pending_.size() == kMaxPendingCommits) continue;
    const int64_t round = commit.parent.round + 1;
    if (round > context_.config.get_round_count()) return;
    if (commit.hashes.size() != context_.config.get_layout(round).size()) return;
    PendingCommit& pending =
        pending_.emplace_back(PendingCommit{commit, commit.compute_head(), from});
    const auto prefetched = std::exchange(prefetched_, nullptr);
    if (prefetched && prefetched->download.key() == commit.key) {
      pending.round_download = prefetched;
      pending.round_download->set_expected_hashes(commit.hashes);
      pending.sources_added_time = context_.now;
    }
  }
}

void CommitLog::receive(PeerId from, const CommitsRequest& request) {
  CommitsResponse response{request.after};
  if (contains(request.after)) {
    // The requester is not behind this peer, which the next heartbeat will show it.
    if (request.after.round >= head_.round) return;
    size_t hash_count = 0;
    for (int64_t round = request.after.round + 1; round <= head_.round; ++round) {
      hash_count += response.commits.emplace_back(find_entry(round)->commit).hashes.size();
      if (response.commits.size() == kMaxCommitsPerResponse || hash_count > kMaxHashesPerResponse)
        break;
    }
  }
  context_.send(from, std::move(response));
}

void CommitLog::receive(PeerId from, const ChunkResponse& response) {
  if (prefetched_ && prefetched_->receive(from, response)) return;
  for (const PendingCommit& pending : pending_ | std::views::take(kMaxConcurrentDownloads)) {
    if (pending.round_download && pending.round_download->receive(from, response)) return;
  }
}

// Downloads from the reducers first. If they fail, or the plan was missed, downloads from any peer
// that has the round.
void CommitLog::advance_download(PendingCommit& pending) {
  const bool is_new = !pending.round_download;
  if (is_new) {
    pending.round_download = std::make_shared<RoundDownload>(
        context_, chunk_server_, pending.commit.key, pending.commit.parent);
    pending.round_download->set_expected_hashes(pending.commit.hashes);
  }
  ChunkDownload& download = pending.round_download->download;
  if (is_new || std::min(download.get_idle_seconds(), context_.now - pending.sources_added_time) >
                    kHeartbeatInterval) {
    pending.sources_added_time = context_.now;
    std::vector<PeerId> candidates;
    for (const auto& [peer, member] : context_.members) {
      const auto& head = member.status.head;
      if (head && head->round >= pending.head.round && contains(*head)) candidates.push_back(peer);
    }
    const PeerId chosen = candidates.empty()
                              ? pending.source_peer
                              : candidates[context_.next_random() / 2 % candidates.size()];
    for (const PeerId peer : {chosen, pending.source_peer}) {
      download.add_source(peer, 0, std::ssize(pending.commit.hashes),
                          compute_window_size(kMaxConcurrentDownloads));
    }
  }
  download.advance();
}

void CommitLog::advance() {
  while (!pending_.empty() && pending_.front().round_download &&
         pending_.front().round_download->is_complete()) {
    PendingCommit& completed = pending_.front();
    head_ = completed.head;
    log_bytes_ += count_buffer_bytes(*completed.round_download->sums);
    log_.push_back(std::make_shared<LogEntry>(LogEntry{
        std::move(completed.commit), head_, completed.round_download->sums, context_.now}));
    pending_.pop_front();
  }
  trim_log();
  for (PendingCommit& pending : pending_ | std::views::take(kMaxConcurrentDownloads))
    advance_download(pending);
  if (prefetched_) prefetched_->download.advance();

  if (!pending_.empty()) {
    // Discard the pending rounds if no live peer can supply the first.
    const ChunkDownload& download = pending_.front().round_download->download;
    if (!download.has_sources() || download.get_idle_seconds() > 2 * context_.timeout()) {
      context_.suspend_peer(pending_.front().source_peer, "it does not send its rounds",
                            context_.timeout());
      pending_.clear();
      prefetched_.reset();
    }
  }
  request_commits();
}

void CommitLog::trim_log() {
  while (log_.size() > 2 && log_.front()->head.round <= retain_after_round_ &&
         context_.now - log_[1]->arrival_time > 4 * kHeartbeatInterval &&
         (log_bytes_ > context_.config.max_log_bytes || log_.size() > kMaxLogEntries)) {
    log_bytes_ -= count_buffer_bytes(*log_.front()->sums);
    log_.pop_front();
  }
}

PeerId find_best_peer(const NodeContext& context, const std::optional<Head>& baseline) {
  PeerId best = 0;
  const std::optional<Head>* best_head = &baseline;
  for (const auto& [peer, member] : context.members) {
    if (member.status.head <= *best_head || peer == context.self || context.is_suspended(member))
      continue;
    best = peer;
    best_head = &member.status.head;
  }
  return best;
}

void CommitLog::request_commits() {
  const auto requested_member = context_.members.find(request_peer_);
  const bool is_request_current = requested_member != context_.members.end() &&
                                  request_head_ == tip() &&
                                  requested_member->second.status.head > tip() &&
                                  !context_.is_suspended(requested_member->second);
  if (!is_request_current) {
    request_peer_ = find_best_peer(context_, tip());
    request_head_ = tip();
    is_request_rejected_ = false;
    next_request_time_ = context_.now;
    response_deadline_ = context_.now + context_.timeout();
  }
  if (request_peer_ == 0 || is_request_rejected_ || context_.now < next_request_time_) return;
  if (context_.now > response_deadline_) {
    context_.suspend_peer(request_peer_, "it does not respond", context_.timeout());
    return;
  }
  next_request_time_ = context_.now + kHeartbeatInterval;
  context_.send(request_peer_, CommitsRequest{request_head_});
}

PeerId CommitLog::find_fork_peer() const { return is_request_rejected_ ? request_peer_ : 0; }

}  // namespace tandem::swarm
