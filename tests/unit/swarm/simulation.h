// Real Nodes on a simulated network and clock. Each sample's gradient is one-hot at its index, so a
// sum shows which samples it includes, and how often.
#pragma once

#include <algorithm>
#include <random>
#include <set>

#include "tandem/swarm/protocol/node.h"

namespace tandem::swarm::simulation {

struct PeerSpec {
  Role role = Role::kTrainer;
  bool is_outbound_only = false;
  double samples_per_second = 20;
  double bandwidth = 100;

  // Injected faults.
  bool has_non_finite_gradient = false;
  double gradient_scale = 1, reported_norm_scale = 1;
  float drift = 0;  // added to a weight in each round
  // Modifies an outgoing message, or drops it by returning false.
  std::function<bool(PeerId to, Message&)> intercept_message;
};

struct Settings {
  int64_t round_count = 1'000'000, samples_per_round = 24;
  int64_t chunk_count = 6, chunk_size = 4;  // the product must be >= `samples_per_round`
  train::SwarmOptions::Shared options{.codec = Codec::kNone};
  int64_t max_log_bytes = 4096;
  Time tick_seconds = 0.05, latency = 0.05;
  int64_t snapshot_chunk_count = 8;
};

class Simulator {
 public:
  class Process;

  Simulator(Settings settings, uint64_t seed);
  ~Simulator();

  // The first process has the initial weights. `from` is a process whose checkpoint the new one
  // starts from.
  size_t add_peer(const PeerSpec& peer, std::optional<size_t> from = std::nullopt);
  void kill(size_t process);
  void freeze(size_t process, Time duration);
  // Only processes in the same partition can reach each other. All start in partition 0.
  void set_partition(size_t process, int partition);
  void cut_link(size_t a, size_t b) { cut_links_.insert(std::minmax(a, b)); }
  void heal_network();
  double message_loss_rate = 0;  // the fraction of messages that are lost

  void run_for(Time duration);
  // Returns the elapsed seconds, or nullopt if `timeout` expired first.
  std::optional<Time> run_until(const std::function<bool()>& condition, Time timeout);

  struct ProcessView {
    const PeerSpec& peer;
    bool is_alive, is_done;
    std::optional<Head> head;  // of the weights
    std::vector<float> weights;
    int64_t install_count, sample_count;
    std::set<size_t> snapshot_sources;
    std::vector<std::string> log_lines;
  };
  ProcessView get_view(size_t process) const;
  size_t size() const { return processes_.size(); }
  // Returns the minimum and maximum round of the live trainers' weights.
  std::pair<int64_t, int64_t> get_round_range() const;
  // Whether all live peers' weights are those of one chain.
  bool is_consistent() const;

  // Descriptions of the violated invariants.
  std::vector<std::string> violations;
  std::mt19937_64 random;

 private:
  struct InFlightMessage {
    Time delivery_time;
    size_t from;
    std::shared_ptr<const Message> message;  // null if the sender disconnected
  };
  struct Round {
    Digest parent;
    std::vector<float> weights;
  };

  bool can_reach(size_t a, size_t b) const;
  void post_message(size_t from, size_t to, std::shared_ptr<const Message> message);
  void exchange_statuses();
  void run_tick();

  Settings settings_;
  ChunkLayout layout_;
  Time now_ = 100, next_status_exchange_time_ = 0;
  std::vector<std::unique_ptr<Process>> processes_;
  std::map<PeerId, size_t> process_indices_;
  std::set<std::pair<size_t, size_t>> cut_links_;
  std::map<Digest, Round> history_;
};

}  // namespace tandem::swarm::simulation
