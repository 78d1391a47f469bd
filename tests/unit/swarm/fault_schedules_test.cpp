// Seeded schedules of faults, against the real state machine.
#include <gmock/gmock.h>

#include <cmath>
#include <format>
#include <iostream>

#include "unit/swarm/simulation.h"

namespace tandem::swarm::simulation {
namespace {

class FaultSchedule {
 public:
  FaultSchedule(uint64_t seed, int64_t peer_count)
      : peer_count_(peer_count), simulator_(make_settings(seed, peer_count), seed) {}

  // Returns a description of the failure, or an empty string.
  std::string run() {
    simulator_.add_peer({.samples_per_second = 20});
    while (std::cmp_less(simulator_.size(), peer_count_)) simulator_.add_peer(make_random_peer());
    for (int64_t events = 2 + sample_integer(7); events > 0; --events) {
      simulator_.run_for(sample_uniform() * 5);
      inject_fault();
    }
    simulator_.run_for(sample_uniform() * 12);
    simulator_.heal_network();

    // The surviving peers must advance two rounds beyond the best head, and all must be on one
    // chain.
    const int64_t target_round = simulator_.get_round_range().second + 2;
    const auto has_converged = [&] {
      return simulator_.get_round_range().first >= target_round && simulator_.is_consistent();
    };
    if (!simulator_.run_until(has_converged, 120)) {
      return std::format("rounds {} to {}, short of {} or on several forks",
                         simulator_.get_round_range().first, simulator_.get_round_range().second,
                         target_round);
    }
    return simulator_.violations.empty() ? "" : simulator_.violations[0];
  }

 private:
  static Settings make_settings(uint64_t seed, int64_t peer_count) {
    const int64_t sample_count = 8 + (seed % 3 + 1) * peer_count;
    return {.samples_per_round = sample_count,
            .chunk_count = 4,
            .chunk_size = sample_count / 4 + 1,
            .options = {.codec = seed % 6 == 0 ? Codec::kPowerSgd : Codec::kNone,
                        .overlap = seed % 2 == 1},
            .max_log_bytes = seed % 5 == 0 ? 0 : 64 * sample_count,
            .tick_seconds = 0.1,
            .latency = seed % 4 == 0 ? 0.4 : 0.1};
  }

  double sample_uniform() { return std::uniform_real_distribution()(simulator_.random); }
  int64_t sample_integer(int64_t bound) { return simulator_.random() % bound; }

  PeerSpec make_random_peer() {
    const int64_t kind = sample_integer(20);
    PeerSpec peer{.is_outbound_only = kind % 3 == 1,
                  .samples_per_second = std::pow(30, sample_uniform()),
                  .bandwidth = 10 * std::pow(100, sample_uniform())};
    if (kind == 0) peer.role = Role::kAuxiliary;
    if (kind == 1) peer.role = Role::kMonitor;
    peer.has_non_finite_gradient = kind == 2;
    return peer;
  }

  // Early processes are chosen more often, since they lead.
  size_t choose_process() { return std::pow(sample_uniform(), 3) * simulator_.size(); }

  // If no trainer with weights is left, a checkpoint starts the swarm again.
  void kill(size_t process) {
    if (!simulator_.get_view(process).is_alive) return;
    simulator_.kill(process);
    if (simulator_.get_round_range().second < 0) simulator_.add_peer({}, 0);
  }

  void inject_fault() {
    switch (sample_integer(8)) {
      case 0:
        return kill(choose_process());
      case 1:
        for (size_t process = simulator_.size(), excluded_process = choose_process();
             process-- > 0;) {
          if (process != excluded_process && sample_integer(4) > 0) kill(process);
        }
        return;
      case 2:
        return simulator_.freeze(choose_process(), sample_uniform() * 20);
      case 3:
        simulator_.add_peer(make_random_peer(), sample_integer(2) == 0
                                                    ? std::optional(choose_process())
                                                    : std::nullopt);
        return;
      case 4:
        for (size_t process = 0; process < simulator_.size(); ++process)
          simulator_.set_partition(process, sample_integer(3));
        return;
      case 5:
        for (int64_t cut_count = 1 + peer_count_ / 4; cut_count > 0; --cut_count)
          simulator_.cut_link(choose_process(), choose_process());
        return;
      case 6:
        simulator_.message_loss_rate = sample_uniform() * 0.3;
        return;
      default:
        return simulator_.heal_network();
    }
  }

  int64_t peer_count_;
  Simulator simulator_;
};

TEST(FaultSchedules, ThousandSeedsConvergeAndIncludeEachSampleOnce) {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    int64_t peer_count = 1 + seed * 7 % 13;
    if (seed % 40 == 1) peer_count = 32;
    if (seed % 100 == 2) peer_count = 96;
    if (seed % 199 == 3) peer_count = 256;
    EXPECT_EQ(FaultSchedule(seed, peer_count).run(), "")
        << "seed " << seed << ", " << peer_count << " peers";
    ASSERT_LT(testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count(),
              5);
  }
}

// The model is small, so the protocol's control messages are counted separately.
TEST(FaultSchedules, ModelTrafficPerPeerIsIndependentOfPeerCount) {
  constexpr int64_t kChunks = 256, kChunkSize = 16, kRounds = 2;
  for (const int64_t peer_count : {4, 16, 64, 256}) {
    int64_t chunk_count = 0, heartbeat_bytes = 0;
    Simulator simulator({.round_count = kRounds,
                         .samples_per_round = 4 * peer_count,
                         .chunk_count = kChunks,
                         .chunk_size = kChunkSize,
                         .options = {.min_trainer_count = peer_count},
                         .tick_seconds = 0.1},
                        1);
    const auto count = [&](PeerId /*to*/, const Message& message) {
      const auto* response = std::get_if<ChunkResponse>(&message);
      if (response != nullptr && response->blob.size() == 4 * kChunkSize) ++chunk_count;
      if (heartbeat_bytes == 0 && std::holds_alternative<PeerStatus>(message)) {
        std::string bytes;
        encode_message(message, bytes);
        heartbeat_bytes = std::ssize(bytes);
      }
      return true;
    };
    for (int64_t i = 0; i < peer_count; ++i) simulator.add_peer({.intercept_message = count});
    ASSERT_TRUE(
        simulator.run_until([&] { return simulator.get_round_range().first == kRounds; }, 60));
    const double models_per_round = 1.0 * chunk_count / (kChunks * kRounds * peer_count);
    std::cout << std::format(
        "{:3} peers: each sends {:.2f} models per round, and {} bytes per second\n", peer_count,
        models_per_round, heartbeat_bytes * (peer_count - 1));
    EXPECT_LE(models_per_round, 2.1);
    EXPECT_THAT(simulator.violations, testing::IsEmpty());
  }
}

}  // namespace
}  // namespace tandem::swarm::simulation
