// The state that the components of a Node share: the config, the time, the members and the outbox.
#pragma once

#include <functional>
#include <map>

#include "tandem/core/integers.h"
#include "tandem/core/random.h"
#include "tandem/swarm/protocol/codec.h"
#include "tandem/swarm/protocol/messages.h"

namespace tandem::swarm {

using Time = double;  // seconds, from any origin

// The interval between heartbeats, and between retries of unacknowledged messages.
constexpr Time kHeartbeatInterval = 1;

// Identical on all peers. Rounds count from 1.
struct SwarmConfig {
  int64_t sample_count, samples_per_round;
  std::function<const ChunkLayout&(int64_t round)> get_layout;
  train::SwarmOptions::Shared options;
  // The size limit of the past rounds that are retained for lagging peers. The last two rounds, and
  // those of the last few seconds, are retained regardless of their size.
  int64_t max_log_bytes = 256 << 20;

  // PowerSGD averages each batch in two rounds. Its samples are assigned and computed under the
  // number of the first.
  int64_t get_pass_count() const { return options.codec == Codec::kPowerSgd ? 2 : 1; }
  int64_t get_first_pass(int64_t round) const { return round - (round - 1) % get_pass_count(); }
  int64_t get_round_count() const {
    return get_pass_count() * ceil_div(sample_count, samples_per_round);
  }
  // Returns the number of samples that are complete after `round`.
  int64_t count_samples_after(int64_t round) const {
    return std::min(sample_count, round / get_pass_count() * samples_per_round);
  }
  SampleSet get_round_samples(int64_t round) const {
    return SampleSet::from_range(count_samples_after(round - 1),
                                 count_samples_after(round - 1 + get_pass_count()));
  }
  // Returns the number of rounds that a trainer may work on concurrently.
  int64_t get_pipeline_depth() const { return options.overlap ? 2 : 1; }
};

struct Member {
  PeerStatus status;
  Time last_seen_time = 0;
  // Until this time, the peer gets no samples, reduces nothing, and its head is ignored.
  Time suspended_until = 0;
};

class Outbox {
 public:
  virtual ~Outbox() = default;
  virtual void send(PeerId to, std::shared_ptr<const Message> message) = 0;
  // Logs `line` for the operator of this peer.
  virtual void log_info(const std::string& line) = 0;
};

class NodeContext {
 public:
  NodeContext(SwarmConfig config, PeerId self, Outbox& outbox)
      : config(std::move(config)), self(self), outbox_(outbox), key_(self) {}

  void send(PeerId to, Message message) {
    send(to, std::make_shared<const Message>(std::move(message)));
  }
  void send(PeerId to, std::shared_ptr<const Message> message) {
    to == self ? loopback_messages.push_back(std::move(message))
               : outbox_.send(to, std::move(message));
  }
  // Sends `message` to all members, including this peer.
  void broadcast(Message message) {
    const auto shared = std::make_shared<const Message>(std::move(message));
    for (const auto& [peer, member] : members) send(peer, shared);
  }
  void log_info(const std::string& line) { outbox_.log_info(line); }

  uint64_t next_random() { return key_.bits(random_counter_++) | 1; }
  int64_t next_serial() { return ++serial_; }
  Time timeout() const { return config.options.timeout; }

  bool is_suspended(const Member& member) const { return member.suspended_until > now; }
  void suspend_peer(PeerId peer, std::string_view reason, Time duration);

  const SwarmConfig config;
  const PeerId self;
  Time now = 0;
  std::map<PeerId, Member> members;  // the live peers, including this one
  std::vector<std::shared_ptr<const Message>> loopback_messages;

 private:
  Outbox& outbox_;
  RandomKey key_;
  uint64_t random_counter_ = 0;
  int64_t serial_ = 0;
};

inline void NodeContext::suspend_peer(PeerId peer, std::string_view reason, Time duration) {
  const auto found = members.find(peer);
  if (peer == self || found == members.end()) return;
  found->second.suspended_until = now + duration;
  log_info(found->second.status.name + " is suspended: " + std::string(reason));
}

}  // namespace tandem::swarm
