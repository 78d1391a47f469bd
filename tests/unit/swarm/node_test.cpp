// Injects one fault at a time and checks the recovery.
#include <gmock/gmock.h>

#include <cmath>

#include "unit/swarm/simulation.h"

namespace tandem::swarm::simulation {
namespace {

using testing::Contains;
using testing::HasSubstr;

class Swarm : public testing::Test {
 protected:
  Simulator& start_swarm(const std::vector<PeerSpec>& peers, Settings settings = {}) {
    settings.options.min_trainer_count = std::ranges::count(peers, Role::kTrainer, &PeerSpec::role);
    simulator_.emplace(settings, 7);
    for (const PeerSpec& peer : peers) simulator_->add_peer(peer);
    advance_rounds(3);
    return *simulator_;
  }

  // Returns the seconds until every live trainer is `round_count` rounds beyond the current best
  // head.
  Time advance_rounds(int64_t round_count) {
    const int64_t target_round = simulator_->get_round_range().second + round_count;
    const auto seconds = simulator_->run_until(
        [&] { return simulator_->get_round_range().first >= target_round; }, 100);
    EXPECT_TRUE(seconds) << "no progress";
    return seconds.value_or(100);
  }

  void TearDown() override {
    EXPECT_THAT(simulator_->violations, testing::IsEmpty());
    EXPECT_TRUE(simulator_->is_consistent());
  }

  std::optional<Simulator> simulator_;
};

auto make_chunk_corrupter(const std::function<Blob(const ChunkResponse&)>& corrupt) {
  return [corrupt](PeerId /*to*/, Message& message) {
    if (auto* response = std::get_if<ChunkResponse>(&message)) response->blob = corrupt(*response);
    return true;
  };
}

TEST_F(Swarm, AssignmentIsProportionalToThroughputAndSlowPeerDoesNotBlock) {
  Simulator& simulator = start_swarm(
      {{.samples_per_second = 30}, {.samples_per_second = 10}, {.samples_per_second = 0.1}},
      {.samples_per_round = 200, .chunk_count = 10, .chunk_size = 20, .tick_seconds = 0.005});
  EXPECT_LT(advance_rounds(10), 10 * 1.3 * 200 / 40);
  EXPECT_NEAR(1.0 * simulator.get_view(0).sample_count / simulator.get_view(1).sample_count, 3,
              0.5);
}

TEST_F(Swarm, OverlapHidesAveragingLatency) {
  Settings settings{.samples_per_round = 120, .chunk_count = 6, .chunk_size = 20, .latency = 0.2};
  start_swarm({{}, {}, {}}, settings);
  const Time baseline_seconds = advance_rounds(20);
  settings.options.overlap = true;
  start_swarm({{}, {}, {}}, settings);
  EXPECT_LT(advance_rounds(20), 0.85 * baseline_seconds);
}

TEST_F(Swarm, TheLeaderIsReplacedWhenKilledOrFrozen) {
  Simulator& simulator = start_swarm({{}, {}, {}, {}});
  simulator.kill(0);
  EXPECT_LT(advance_rounds(1), 3);
  for (size_t process = 1; process < 4; ++process) {
    simulator.freeze(process, 30);
    const int64_t target_round = simulator.get_round_range().second + 2;
    EXPECT_TRUE(simulator.run_until(
        [&] { return simulator.get_round_range().second >= target_round; }, 12));
    advance_rounds(2);
  }
}

TEST_F(Swarm, HealedPartitionAdoptsTheForkWithMoreSamples) {
  Simulator& simulator = start_swarm(
      {{.samples_per_second = 5}, {.samples_per_second = 40}, {.samples_per_second = 40}});
  simulator.set_partition(0, 1);
  simulator.run_for(40);
  ASSERT_FALSE(simulator.is_consistent());
  simulator.heal_network();
  advance_rounds(2);
  EXPECT_EQ(simulator.get_view(0).install_count, 1);
  EXPECT_EQ(simulator.get_view(1).install_count, 1);  // when it joined
}

TEST_F(Swarm, MutuallyUnreachablePeersDoNotFork) {
  Simulator& simulator = start_swarm({{}, {}, {}});
  simulator.cut_link(0, 2);
  simulator.run_for(30);
  advance_rounds(10);
}

TEST_F(Swarm, JoiningPeerUsesSeveralSnapshotServersAndCatchesUpWithShortRounds) {
  Simulator& simulator = start_swarm(
      {{.samples_per_second = 1e3}, {.samples_per_second = 1e3}, {.samples_per_second = 1e3}},
      {.max_log_bytes = 0, .tick_seconds = 0.01, .latency = 0.01, .snapshot_chunk_count = 5000});
  simulator.run_for(2);
  const Time baseline_seconds = advance_rounds(100);
  const size_t joiner = simulator.add_peer({.samples_per_second = 1e3});
  EXPECT_LT(advance_rounds(100), 1.3 * baseline_seconds);
  EXPECT_GT(simulator.get_view(joiner).snapshot_sources.size(), 1);
  EXPECT_EQ(simulator.get_view(joiner).install_count, 1);
  EXPECT_GT(simulator.get_view(joiner).sample_count, 0);
}

TEST_F(Swarm, JoiningPeersAreBalancedOverSnapshotServers) {
  Simulator& simulator = start_swarm(std::vector<PeerSpec>(10), {.snapshot_chunk_count = 200});
  for (int i = 0; i < 6; ++i) simulator.add_peer({});
  advance_rounds(2);
  std::set<size_t> snapshot_sources;
  for (size_t joiner = 10; joiner < 16; ++joiner)
    snapshot_sources.merge(simulator.get_view(joiner).snapshot_sources);
  EXPECT_GT(snapshot_sources.size(), 5);
}

TEST_F(Swarm, MonitorRecoversWhenItsSnapshotServersFail) {
  Simulator& simulator = start_swarm({{}, {}, {}, {}, {}, {}}, {.snapshot_chunk_count = 2000});
  const size_t monitor = simulator.add_peer({.role = Role::kMonitor, .is_outbound_only = true});
  ASSERT_TRUE(simulator.run_until(
      [&] { return !simulator.get_view(monitor).snapshot_sources.empty(); }, 10));
  simulator.run_for(0.3);
  ASSERT_FALSE(simulator.get_view(monitor).head);
  for (const size_t snapshot_source : simulator.get_view(monitor).snapshot_sources)
    simulator.kill(snapshot_source);
  EXPECT_TRUE(
      simulator.run_until([&] { return simulator.get_view(monitor).install_count == 1; }, 60));
}

TEST_F(Swarm, SnapshotServerThatSendsCorruptChunksIsSkipped) {
  bool sends_corrupt_chunks = false;
  Simulator& simulator = start_swarm(
      {{}, {.intercept_message = make_chunk_corrupter([&](const ChunkResponse& response) {
              return sends_corrupt_chunks && response.blob.size() < 12 ? Blob("wrong")
                                                                       : response.blob;
            })}},
      {.snapshot_chunk_count = 100});
  sends_corrupt_chunks = true;
  const size_t joiner = simulator.add_peer({});
  advance_rounds(3);
  EXPECT_EQ(simulator.get_view(joiner).install_count, 1);
}

TEST_F(Swarm, ClientsTrainThroughAnAuxiliaryPeer) {
  int64_t chunk_count = 0;
  const auto count = [&](PeerId /*to*/, const Message& message) {
    chunk_count += std::holds_alternative<ChunkResponse>(message) ? 1 : 0;
    return true;
  };
  start_swarm({{.is_outbound_only = true},
               {.is_outbound_only = true},
               {.role = Role::kAuxiliary, .intercept_message = count}});
  EXPECT_GE(chunk_count, 2 * 2 * Settings().chunk_count);
}

TEST_F(Swarm, NonFiniteGradientIsDropped) {
  Simulator& simulator = start_swarm({{}, {}, {.has_non_finite_gradient = true}});
  const Head head = *simulator.get_view(0).head;
  EXPECT_LT(head.sample_count, head.round * Settings().samples_per_round);
  EXPECT_GT(head.sample_count, 0);
}

TEST_F(Swarm, OutlierGradientIsClippedOrRejected) {
  start_swarm({{}, {}, {.gradient_scale = 1e9, .reported_norm_scale = 1e9}});
  ASSERT_THAT(simulator_->violations, testing::IsEmpty());
  Simulator& simulator = start_swarm({{}, {}, {.gradient_scale = 1e9}});
  EXPECT_THAT(simulator.get_view(0).log_lines,
              Contains(HasSubstr("p2 is suspended: its gradient")));
}

TEST_F(Swarm, MalformedChunksAreRejected) {
  const std::vector<float> nans(Settings().chunk_size, NAN);
  for (const Blob& blob : {Blob("short"), Chunk{0, 4, Codec::kNone}.encode(nans.data())}) {
    for (const Role role : {Role::kTrainer, Role::kAuxiliary}) {
      Simulator& simulator =
          start_swarm({{}, {}, {.role = role, .intercept_message = make_chunk_corrupter([&](auto&) {
                                                return blob;
                                              })}});
      EXPECT_THAT(simulator.get_view(0).log_lines, Contains(HasSubstr("p2 is suspended")));
      EXPECT_THAT(simulator.violations, testing::IsEmpty());
    }
  }
}

TEST_F(Swarm, DriftingPeerIsResynchronized) {
  Simulator& simulator = start_swarm({{}, {}, {.drift = 0.01}});
  advance_rounds(10);
  EXPECT_EQ(simulator.get_view(1).install_count, 1);
  EXPECT_GT(simulator.get_view(2).install_count, 1);
}

// As a partition heals, those on the losing side may choose each other.
TEST(SnapshotDownload, DoesNotWaitForAServerThatIsItselfJoining) {
  struct NullOutbox : Outbox {
    void send(PeerId /*to*/, std::shared_ptr<const Message> /*message*/) override {}
    void log_info(const std::string& /*line*/) override {}
  } outbox;
  constexpr PeerId kSelf = 1, kSourcePeer = 3, kNeighbor = 5;
  NodeContext context({.sample_count = 100, .samples_per_round = 1}, kSelf, outbox);
  context.members[kSourcePeer].status.head = context.members[kNeighbor].status.head = Head();
  context.members[kNeighbor].status.priority.is_outbound_only = false;
  ChunkServer chunk_server(context);
  SnapshotDownload download(context, chunk_server, kSourcePeer, /*is_single_source=*/false,
                            nullptr);
  download.advance();
  EXPECT_FALSE(download.has_failed());
  context.members[kNeighbor].status.head.reset();
  download.advance();
  EXPECT_TRUE(download.has_failed());
}

TEST_F(Swarm, AnyCheckpointRestartsTheSwarm) {
  Simulator& simulator = start_swarm({{}, {}, {.role = Role::kMonitor, .is_outbound_only = true}});
  const int64_t checkpoint_round = simulator.get_view(2).head->round;
  for (size_t process = 0; process < 3; ++process) simulator.kill(process);
  simulator.add_peer({});
  simulator.run_for(20);
  EXPECT_EQ(simulator.get_round_range().second, -1);
  simulator.add_peer({}, 2);
  EXPECT_EQ(simulator.get_round_range().second, checkpoint_round);
  advance_rounds(2);
}

TEST_F(Swarm, NoPeerExitsBeforeAllHaveTheLastRound) {
  Simulator& simulator = start_swarm({{}, {}}, {.round_count = 4, .snapshot_chunk_count = 1000});
  const size_t late = simulator.add_peer({});
  ASSERT_TRUE(simulator.run_until([&] { return simulator.get_view(0).is_done; }, 30));
  simulator.run_for(1);
  EXPECT_EQ(simulator.get_view(late).head, simulator.get_view(0).head);
}

}  // namespace
}  // namespace tandem::swarm::simulation
