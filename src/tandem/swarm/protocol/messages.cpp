#include "tandem/swarm/protocol/messages.h"

#include <algorithm>

#include "tandem/swarm/protocol/wire.h"

namespace tandem::swarm {
namespace {

// Far above real use, and low enough that sums over all peers and rounds cannot overflow.
bool is_valid_count(int64_t count) { return count >= 0 && count < int64_t{1} << 46; }

}  // namespace

bool is_valid_peer_name(std::string_view name) {
  return !name.empty() && name.size() <= 64 && std::ranges::all_of(name, [](unsigned char c) {
    return (c < 128 && std::isalnum(c) != 0) || std::string_view("._@+-").find(c) < 5;
  });
}

bool Head::is_valid() const { return is_valid_count(round) && is_valid_count(sample_count); }

BatchStats& BatchStats::operator+=(const BatchStats& other) {
  token_count += other.token_count;
  target_count += other.target_count;
  label_count += other.label_count;
  loss_sample_count += other.loss_sample_count;
  loss_sums.resize(std::max(loss_sums.size(), other.loss_sums.size()));
  for (size_t i = 0; i < other.loss_sums.size(); ++i) loss_sums[i] += other.loss_sums[i];
  return *this;
}

bool BatchStats::is_valid() const {
  return std::ranges::all_of(std::array{token_count, target_count, label_count, loss_sample_count},
                             is_valid_count) &&
         loss_sums.size() <= 64 &&
         std::ranges::all_of(loss_sums, [](double sum) { return std::abs(sum) < 1e300; });
}

bool PeerStatus::is_valid() const {
  return is_valid_peer_name(name) && role <= Role::kMonitor && bandwidth > 0 && bandwidth <= 1e7 &&
         is_valid_count(rounds_per_heartbeat) &&
         (samples_per_second == 0 || (samples_per_second >= 1e-6 && samples_per_second <= 1e12)) &&
         preferred_batch_size > 0 && is_valid_count(preferred_batch_size);
}

bool Commit::Contributor::is_valid() const {
  return is_valid_peer_name(name) && is_valid_count(sample_count);
}

Head Commit::compute_head() const {
  Head head{parent.round + 1, parent.sample_count, compute_sha256(wire::encode(*this))};
  for (const Contributor& contributor : contributors)
    head.sample_count += contributor.key != 0 ? contributor.sample_count : 0;
  return head;
}

BufferKey Manifest::compute_key() const {
  return truncate_digest(compute_sha256(wire::encode(*this)));
}

void encode_message(const Message& message, std::string& out) { wire::write(message, out); }

Message decode_message(Blob bytes) { return wire::decode<Message>(std::move(bytes)); }

}  // namespace tandem::swarm
