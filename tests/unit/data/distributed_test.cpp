#include <fcntl.h>

#include <array>
#include <barrier>
#include <cstring>
#include <mutex>
#include <random>
#include <thread>

#include "tandem/data/cache/pipeline.h"
#include "tandem/io/file.h"
#include "unit/data/fixture.h"

namespace tandem::data {
namespace {

namespace fs = std::filesystem;
using ::testing::Each;
using ::testing::HasSubstr;

struct Rank {
  fs::path cache;
  DataOptions options;
  TokenizerCallbacks tokenizer;
  // Set by `run_job`.
  int64_t gather_count = 0;
  size_t max_message_size = 0;
  std::string outcome;
};

// Ranks are threads, and each exchange is a collective of all of them.
class ThreadTransport final : public distributed::Transport {
 public:
  struct Shared {
    std::barrier<> barrier;
    std::vector<std::vector<distributed::Message>> sends;  // by sender
  };

  ThreadTransport(Shared& shared, int index, std::function<void(size_t)> on_send)
      : shared_(shared), index_(index), on_send_(std::move(on_send)) {}

  int rank() const override { return index_; }
  int size() const override { return static_cast<int>(shared_.sends.size()); }
  int local_size() const override { return size(); }
  int local_rank() const override { return index_; }

  std::unique_ptr<distributed::Work> batch_isend_irecv(
      int /*tag*/, const std::vector<distributed::Message>& sends,
      const std::vector<distributed::Message>& receives) override {
    EXPECT_EQ(std::this_thread::get_id(), thread_id_);
    on_send_(sends.at(0).bytes);
    shared_.sends[index_] = sends;
    shared_.barrier.arrive_and_wait();
    for (const distributed::Message& receive : receives) {
      const auto send =
          std::ranges::find(shared_.sends[receive.peer], index_, &distributed::Message::peer);
      std::memcpy(receive.data, send->data, receive.bytes);
    }
    shared_.barrier.arrive_and_wait();
    return std::make_unique<CompletedWork>();
  }

 private:
  struct CompletedWork final : distributed::Work {
    bool is_completed() override { return true; }
    void wait() override {}
  };

  Shared& shared_;
  int index_;
  std::function<void(size_t)> on_send_;
  std::thread::id thread_id_ = std::this_thread::get_id();
};

// Each rank reads its cache directory from the environment before its first all-gather.
void run_job(std::vector<Rank>& ranks) {
  static std::mutex environment_mutex;
  const int size = static_cast<int>(ranks.size());
  ThreadTransport::Shared shared{std::barrier(size),
                                 std::vector<std::vector<distributed::Message>>(size)};
  const auto run = [&](int index) {
    Rank& rank = ranks[index];
    std::unique_lock lock(environment_mutex);
    ::setenv("TANDEM_CACHE", rank.cache.c_str(), /*overwrite=*/1);
    ThreadTransport transport(shared, index, [&](size_t message_size) {
      if (rank.gather_count++ == 0) lock.unlock();
      rank.max_message_size = std::max(rank.max_message_size, message_size);
    });
    try {
      rank.outcome =
          prepare_data(rank.options, rank.tokenizer, distributed::DeviceMesh(&transport, 1).world)
              .train.format_summary();
    } catch (const UserError& error) {
      rank.outcome = std::string("user error: ") + error.what();
    } catch (const std::exception& error) {
      rank.outcome = std::string("internal error: ") + error.what();
    }
  };
  std::vector<std::jthread> threads(size);
  for (int index = 0; index < size; ++index) threads[index] = std::jthread(run, index);
  threads.clear();
  for (const Rank& rank : ranks) EXPECT_EQ(rank.gather_count, ranks[0].gather_count);
}

class DistributedTokenization : public DataTest {
 protected:
  DistributedTokenization() { options.length = 512; }

  // Writes records for about `batch_count` text batches, some of them empty.
  void write_records(double batch_count, const std::string& last_line = "") {
    std::mt19937 random(1);
    std::string lines;
    while (static_cast<double>(lines.size()) < batch_count * kTextBatchSize) {
      const std::string text(random() % 8 == 0 ? 0 : random() % 9000, 'a' + random() % 26);
      lines += std::format(R"({{"text": "{0}", "input": "", "target": "{0}"}})", text) + "\n";
    }
    options.train = {directory.write("a.jsonl", lines + last_line)};
  }

  // Ranks with the same letter share a cache.
  std::vector<Rank> make_ranks(std::string_view caches) const {
    std::vector<Rank> ranks;
    for (const char name : caches)
      ranks.push_back({hosts.path() / std::string(1, name), options, tokenizer});
    return ranks;
  }

  std::string prepare_single_process() const {
    ::setenv("TANDEM_CACHE", cache_directory.path().c_str(), /*overwrite=*/1);
    return prepare_data(options, tokenizer).train.format_summary();
  }

  static std::map<std::string, std::string> hash_stores(const fs::path& cache) {
    std::map<std::string, std::string> hashes;
    for (const auto& entry : fs::directory_iterator(cache / "tokens")) {
      if (entry.path().extension() == ".lock" || entry.path().extension() == ".content") continue;
      hashes[entry.path().filename()] = io::Hash().add(io::read_file(entry)).to_hex();
    }
    return hashes;
  }

  void expect_matches_single_process(const std::vector<Rank>& ranks) const {
    const std::string summary = prepare_single_process();
    for (const Rank& rank : ranks) {
      EXPECT_EQ(rank.outcome, summary);
      EXPECT_EQ(hash_stores(rank.cache), hash_stores(cache_directory.path()));
    }
  }

  testing::TempDirectory hosts;
};

TEST_F(DistributedTokenization, EveryCacheMatchesSingleProcessAndTextIsEncodedOnce) {
  double batch_count = 0.01;
  for (const char* caches : {"aaa", "abc", "abab", "ab"}) {
    for (const auto& host : {cache_directory.path(), hosts.path()}) fs::remove_all(host);
    options.objective = batch_count > 5 ? Objective::kPairs : Objective::kCausal;
    write_records(batch_count);
    batch_count += 3.3;
    encoded_bytes = 0;
    auto ranks = make_ranks(caches);
    run_job(ranks);
    const int64_t distributed_bytes = encoded_bytes.exchange(0);
    expect_matches_single_process(ranks);
    EXPECT_EQ(distributed_bytes, encoded_bytes);
    for (const Rank& rank : ranks) EXPECT_LT(rank.max_message_size, 5 * kTextBatchSize);
  }
}

TEST_F(DistributedTokenization, RanksWithCachedStoreParticipateInRebuildingCorruptStore) {
  std::string text;
  for (int word = 0; text.size() < 6 * kTextBatchSize; ++word) text += std::format("{} ", word);
  options.train = {directory.write("a.txt", text)};
  auto first = make_ranks("ab");
  run_job(first);
  io::write_file(hosts.path() / "b/tokens" / hash_stores(first[1].cache).begin()->first, "corrupt");

  auto ranks = make_ranks("abc");
  std::array<std::atomic<size_t>, 3> rank_bytes{};
  for (size_t i = 0; i < ranks.size(); ++i) {
    ranks[i].tokenizer.encode = [&, i](std::string_view part, std::vector<int32_t>& ids) {
      rank_bytes[i] += part.size();
      tokenizer.encode(part, ids);
    };
  }
  run_job(ranks);
  expect_matches_single_process(ranks);
  for (const auto& byte_count : rank_bytes)
    EXPECT_NEAR(byte_count, text.size() / 3.0, kTextBatchSize);

  encoded_bytes = 0;
  auto warm_ranks = make_ranks("cba");
  run_job(warm_ranks);
  EXPECT_EQ(encoded_bytes, 0);
}

TEST_F(DistributedTokenization, ValidationSetsAreTokenizedCollectively) {
  write_records(0.1);
  options.validation = {{"v", {directory.write("v.txt", "hello")}}};
  auto ranks = make_ranks("aaa");
  run_job(ranks);
  expect_matches_single_process(ranks);
  EXPECT_EQ(hash_stores(cache_directory.path()).size(), 2);
}

TEST_F(DistributedTokenization, InvalidRecordThrowsSameErrorOnEveryRank) {
  for (const double batch_count : {0.0, 2.5, 4.5, 6.5}) {
    write_records(batch_count, "{broken\n");
    auto ranks = make_ranks("aab");
    run_job(ranks);
    try {
      ADD_FAILURE() << prepare_single_process();
    } catch (const UserError& error) {
      for (const Rank& rank : ranks) {
        EXPECT_THAT(rank.outcome,
                    ::testing::StartsWith(std::string("user error: ") + error.what()));
        EXPECT_TRUE(hash_stores(rank.cache).empty());
      }
    }
  }
}

TEST_F(DistributedTokenization, ErrorOnOneRankPropagatesToAll) {
  write_records(8);
  const auto get_outcomes = [&](const std::function<void(Rank&)>& modify_rank) {
    auto ranks = make_ranks("abc");
    modify_rank(ranks[1]);
    run_job(ranks);
    return std::array{ranks[0].outcome, ranks[1].outcome, ranks[2].outcome};
  };
  EXPECT_THAT(get_outcomes([](Rank& rank) { rank.options.train = {"lost.txt"}; }),
              Each(HasSubstr("user error: data.train: 'lost.txt' does not exist")));
  EXPECT_THAT(
      get_outcomes([&](Rank& rank) { rank.options.train = {directory.write("b.txt", "b")}; }),
      Each(HasSubstr("user error: ranks 0 and 1 differ")));
  EXPECT_THAT(
      get_outcomes([](Rank& rank) {
        rank.tokenizer.encode = [](auto, auto&) { throw std::runtime_error("broken"); };
      }),
      ::testing::ElementsAre("internal error: broken (seen by rank 1)", "internal error: broken",
                             "internal error: broken (seen by rank 1)"));
}

TEST_F(DistributedTokenization, GroupHoldsNoLockWhileWaitingForAnother) {
  write_records(1);
  prepare_single_process();
  const std::string name = hash_stores(cache_directory.path()).begin()->first;
  auto ranks = make_ranks("abb");
  const fs::path a = ranks[0].cache / "tokens" / name, b = ranks[1].cache / "tokens" / name;
  io::make_directories(b.parent_path());
  std::jthread job_thread;
  {
    // Simulates another job that holds b's lock, waits for a's, and then exits.
    io::File lock(b.native() + ".lock", O_RDWR | O_CREAT);
    lock.lock(/*wait=*/true);
    job_thread = std::jthread([&] { run_job(ranks); });
    while (!fs::exists(a)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    io::File(a.native() + ".lock", O_RDWR).lock(/*wait=*/true);
    EXPECT_FALSE(fs::exists(b));
  }
  job_thread.join();
  expect_matches_single_process(ranks);
}

TEST_F(DistributedTokenization, ConcurrentJobsOnSameDataDoNotDeadlock) {
  write_records(0.2);
  for (int iteration = 0; iteration < 10; ++iteration) {
    fs::remove_all(hosts.path());
    std::array jobs = {make_ranks("abc"), make_ranks("cba"), make_ranks("bbaa")};
    {
      std::vector<std::jthread> threads;
      threads.reserve(jobs.size());
      for (auto& ranks : jobs) threads.emplace_back([&] { run_job(ranks); });
    }
    for (const auto& ranks : jobs) expect_matches_single_process(ranks);
  }
}

}  // namespace
}  // namespace tandem::data
