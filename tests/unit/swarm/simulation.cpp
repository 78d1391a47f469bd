#include "unit/swarm/simulation.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>

#include "tandem/swarm/protocol/wire.h"

namespace tandem::swarm::simulation {

class Simulator::Process final : public Outbox {
 public:
  Process(Simulator& simulator, size_t index, PeerSpec peer, std::optional<Head> head,
          std::vector<float> initial_weights)
      : id(simulator.random() | 1),
        peer(std::move(peer)),
        head(head),
        weights(std::move(initial_weights)),
        simulator_(simulator),
        index_(index) {
    const Settings& settings = simulator.settings_;
    config_ = {
        .sample_count = settings.round_count * settings.samples_per_round,
        .samples_per_round = settings.samples_per_round,
        .get_layout = [&simulator](int64_t) -> const ChunkLayout& { return simulator.layout_; },
        .options = settings.options,
        .max_log_bytes = settings.max_log_bytes};
    node.emplace(config_,
                 Node::Config{.id = id,
                              .name = std::format("p{}", index),
                              .role = this->peer.role,
                              .is_outbound_only = this->peer.is_outbound_only,
                              .bandwidth = this->peer.bandwidth,
                              .head = head,
                              .weight_sample = weights,
                              .election_delay = index == 0 ? 0.0 : 3.0},
                 *this, simulator.now_);
  }

  void send(PeerId to, std::shared_ptr<const Message> message) override {
    if (peer.intercept_message) {
      Message changed = *message;
      if (!peer.intercept_message(to, changed)) return;
      message = std::make_shared<const Message>(std::move(changed));
    }
    if (simulator_.process_indices_.contains(to))
      simulator_.post_message(index_, simulator_.process_indices_[to], std::move(message));
  }
  void log_info(const std::string& line) override {
    if (simulator_.size() <= 16) log_lines.push_back(line);
  }

  void run_tick() {
    const Time now = simulator_.now_;
    const auto later = std::ranges::stable_partition(
        inbox, [&](const InFlightMessage& in_flight) { return in_flight.delivery_time <= now; });
    const std::vector<InFlightMessage> deliverable(inbox.begin(), later.begin());
    inbox.erase(inbox.begin(), later.begin());
    for (const InFlightMessage& in_flight : deliverable) {
      const PeerId from = simulator_.processes_[in_flight.from]->id;
      if (!in_flight.message) {
        node->remove_peer(from);
        continue;
      }
      const auto* response = std::get_if<ChunkResponse>(in_flight.message.get());
      if (response != nullptr && response->key == snapshot_key_)
        snapshot_sources.insert(in_flight.from);
      if (const auto* manifest = std::get_if<Manifest>(in_flight.message.get())) {
        snapshot_key_ = manifest->compute_key();
      }
      node->receive(from, *in_flight.message, now);
    }
    node->advance(now);
    while (true) {
      if (task_ && task_end_time_ > now) break;
      if (task_)
        node->finish_task(*task_, std::visit([&](auto& t) { return execute_task(t); }, *task_),
                          now);
      const bool finished = std::exchange(task_, node->take_task(now)).has_value();
      const auto* compute = task_ ? std::get_if<ComputeTask>(&*task_) : nullptr;
      task_end_time_ =
          now + (compute != nullptr ? compute->samples.size() / peer.samples_per_second : 0);
      if (finished && (!task_ || compute != nullptr)) node->advance(now);
      if (!task_) break;
    }
  }

  const PeerId id;
  const PeerSpec peer;
  std::optional<Head> head;
  std::vector<float> weights;
  std::optional<Node> node;  // empty once it is killed
  std::vector<InFlightMessage> inbox;
  Time frozen_until = 0;
  int partition = 0;
  int64_t install_count = 0, sample_count = 0;
  std::set<size_t> snapshot_sources;
  std::vector<std::string> log_lines;

 private:
  void require(bool condition, std::string_view description) const {
    if (!condition)
      simulator_.violations.push_back(
          std::format("p{} at {:.2f}: {}", index_, simulator_.now_, description));
  }
  size_t get_value_count() const {
    return simulator_.settings_.chunk_count * simulator_.settings_.chunk_size;
  }

  TaskResult execute_task(const ComputeTask& task) {
    if (task.round == kCalibrationRound) return {};
    const int64_t lag = task.round - config_.get_first_pass(head->round + 1) + 1;
    require(lag == 1 || (lag == 2 && simulator_.settings_.options.overlap),
            "computes on wrong weights");
    std::vector<float>& gradient = gradients_[task.round];
    if (task.resets_work) gradient.assign(get_value_count(), 0);
    const int64_t first = config_.count_samples_after(task.round - 1);
    for (const int64_t sample : task.samples.to_vector()) gradient.at(sample - first) += 1;
    sample_count += task.samples.size();
    return {.preferred_batch_size = 2};
  }

  TaskResult execute_task(const EncodeTask& task) {
    require(task.round == head->round + 1, "encodes too early");
    if (peer.has_non_finite_gradient) return {};
    std::vector<float> gradient = gradients_.at(config_.get_first_pass(task.round));
    const auto count = static_cast<int64_t>(std::reduce(gradient.begin(), gradient.end()));
    for (float& value : gradient) value *= peer.gradient_scale;
    TaskResult result{.norm = std::sqrt(count) * peer.reported_norm_scale,
                      .stats = {.target_count = count}};
    for (const Chunk& chunk : simulator_.layout_) {
      result.chunks.push_back(chunk.encode(&gradient[chunk.offset]));
    }
    return result;
  }

  TaskResult execute_task(const ApplyTask& task) {
    require(task.commit.parent == head, "applies a round of another fork");
    std::vector<float> sum(get_value_count());
    for (size_t i = 0; i < task.sums.size(); ++i) {
      simulator_.layout_[i].decode(task.sums[i], &sum[simulator_.layout_[i].offset]);
    }
    int64_t total_sample_count = 0;
    bool bounded = false;
    for (const Commit::Contributor& contributor : task.commit.contributors) {
      total_sample_count += contributor.sample_count;
      bounded = bounded || (contributor.key != 0 && contributor.factor < 1);
    }
    require(total_sample_count == simulator_.settings_.samples_per_round,
            "the contributions do not cover the round");
    const int64_t included_count = std::ranges::count(sum, 1.0F),
                  excluded_count = std::ranges::count(sum, 0.0F);
    require(bounded || (included_count == task.head.sample_count - head->sample_count &&
                        included_count + excluded_count == std::ssize(sum)),
            "a sample is missing or counts twice");
    const double max_magnitude = simulator_.settings_.options.norm_bound * total_sample_count;
    require(std::ranges::all_of(sum, [&](float x) { return std::abs(x) <= max_magnitude; }),
            "unbounded");

    // The key simulates the rounding differences between forks.
    for (size_t i = 0; i < sum.size(); ++i) weights[i] = 0.5F * weights[i] + sum[i];
    weights[0] += task.commit.key % 1024 / 1024.0F + peer.drift;
    head = task.head;
    gradients_.erase(head->round + 1 - config_.get_pass_count());
    record_history(task.commit.parent.digest);
    return {.weight_sample = weights};
  }

  void record_history(const Digest& parent) {
    const auto known = simulator_.history_.try_emplace(head->digest, Round{parent, weights}).first;
    const bool has_no_drift = std::ranges::none_of(
        simulator_.processes_, [](const auto& process) { return process->peer.drift != 0; });
    require(known->second.weights == weights || !has_no_drift,
            "different weights under the same digest");
  }

  TaskResult execute_task(const CreateSnapshot& /*task*/) const {
    ChunkedBuffer chunks{Blob(wire::encode(weights))};
    while (std::ssize(chunks) < simulator_.settings_.snapshot_chunk_count) {
      chunks.emplace_back(std::format("{} {}", chunks.size(), head->round));
    }
    return {.chunks = chunks};
  }

  TaskResult execute_task(const InstallSnapshot& task) {
    weights = wire::decode<std::vector<float>>(task.chunks[0]);
    for (size_t i = 1; i < task.chunks.size(); ++i) {
      require(task.chunks[i].bytes() == std::format("{} {}", i, task.head.round), "mixed state");
    }
    head = task.head;
    gradients_.clear();
    ++install_count;
    record_history({});
    return {.weight_sample = weights};
  }

  Simulator& simulator_;
  size_t index_;
  SwarmConfig config_{};
  std::map<int64_t, std::vector<float>> gradients_;
  std::optional<Task> task_;
  Time task_end_time_ = 0;
  BufferKey snapshot_key_ = 0;
};

Simulator::Simulator(Settings settings, uint64_t seed) : random(seed), settings_(settings) {
  for (int64_t i = 0; i < settings.chunk_count; ++i) {
    layout_.push_back({i * settings.chunk_size, settings.chunk_size, Codec::kNone});
  }
}

Simulator::~Simulator() = default;

size_t Simulator::add_peer(const PeerSpec& peer, std::optional<size_t> from) {
  std::optional<Head> head = size() == 0 ? std::optional(Head()) : std::nullopt;
  std::vector<float> weights(settings_.chunk_count * settings_.chunk_size, 1);
  if (from && processes_[*from]->head) {
    head = processes_[*from]->head;
    weights = processes_[*from]->weights;
  }
  processes_.push_back(std::make_unique<Process>(*this, size(), peer, head, weights));
  process_indices_[processes_.back()->id] = size() - 1;
  next_status_exchange_time_ = std::min(next_status_exchange_time_, now_ + settings_.latency);
  return size() - 1;
}

void Simulator::kill(size_t process) {
  processes_[process]->node.reset();
  for (size_t other = 0; other < size(); ++other) post_message(process, other, nullptr);
}

void Simulator::freeze(size_t process, Time duration) {
  processes_[process]->frozen_until = now_ + duration;
}

void Simulator::set_partition(size_t process, int partition) {
  processes_[process]->partition = partition;
}

void Simulator::heal_network() {
  cut_links_.clear();
  message_loss_rate = 0;
  for (const auto& process : processes_) process->partition = 0;
}

bool Simulator::can_reach(size_t a, size_t b) const {
  return a != b && processes_[b]->node && processes_[a]->partition == processes_[b]->partition &&
         (cut_links_.empty() || !cut_links_.contains(std::minmax(a, b)));
}

void Simulator::post_message(size_t from, size_t to, std::shared_ptr<const Message> message) {
  std::uniform_real_distribution<> uniform;
  if (!can_reach(from, to) || (message_loss_rate > 0 && uniform(random) < message_loss_rate))
    return;
  // A frozen peer's connections close, and what was sent to it is lost.
  if (processes_[to]->frozen_until > now_ + 4) return;
  // A disconnect is delivered after all messages of the connection.
  const Time delay = settings_.latency * (message ? uniform(random) : 1.01);
  processes_[to]->inbox.push_back({now_ + delay, from, std::move(message)});
}

// Does what NodeRunner does for connected peers that have not exchanged a status yet.
void Simulator::exchange_statuses() {
  next_status_exchange_time_ = now_ + kHeartbeatInterval;
  const auto live_count =
      std::ranges::count_if(processes_, [](const auto& p) { return !!p->node; });
  for (size_t a = 0; a < size(); ++a) {
    Process& process = *processes_[a];
    if (!process.node || process.frozen_until > now_ ||
        std::ssize(process.node->members()) > live_count)
      continue;
    for (size_t b = 0; b < size(); ++b) {
      const PeerId other = processes_[b]->id;
      if (can_reach(a, b) && !process.node->members().contains(other))
        process.node->send_status(other);
    }
  }
}

void Simulator::run_tick() {
  now_ += settings_.tick_seconds;
  if (now_ >= next_status_exchange_time_) exchange_statuses();
  for (const auto& process : processes_) {
    if (process->node && process->frozen_until <= now_) process->run_tick();
  }
}

void Simulator::run_for(Time duration) {
  run_until([] { return false; }, duration);
}

std::optional<Time> Simulator::run_until(const std::function<bool()>& condition, Time timeout) {
  for (const Time start_time = now_; now_ - start_time < timeout; run_tick()) {
    if (condition()) return now_ - start_time;
  }
  return std::nullopt;
}

Simulator::ProcessView Simulator::get_view(size_t process) const {
  const Process& p = *processes_[process];
  return {p.peer,          !!p.node,       p.node && p.node->is_done(), p.head,     p.weights,
          p.install_count, p.sample_count, p.snapshot_sources,          p.log_lines};
}

std::pair<int64_t, int64_t> Simulator::get_round_range() const {
  int64_t min_round = INT64_MAX, max_round = -1;
  for (const auto& process : processes_) {
    if (!process->node || process->peer.role != Role::kTrainer) continue;
    const int64_t round = process->head ? process->head->round : -1;
    min_round = std::min(min_round, round);
    max_round = std::max(max_round, round);
  }
  return {min_round, max_round};
}

bool Simulator::is_consistent() const {
  std::set<Head> heads;
  for (const auto& process : processes_) {
    if (!process->node || process->peer.role == Role::kAuxiliary) continue;
    if (!process->head) return false;
    heads.insert(*process->head);
  }
  return std::ranges::all_of(heads, [&](const Head& head) {
    Digest digest = heads.rbegin()->digest;
    for (int64_t round = heads.rbegin()->round; round > head.round; --round) {
      digest = history_.at(digest).parent;
    }
    return digest == head.digest;
  });
}

}  // namespace tandem::swarm::simulation
