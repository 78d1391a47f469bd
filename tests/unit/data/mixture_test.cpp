// Mixtures, and streamed remote files.
#include <cmath>
#include <future>
#include <set>

#include "tandem/io/http/http.h"
#include "unit/data/segments.h"
#include "unit/io/mock_server.h"

namespace tandem::data {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;
using testing::throws_user_error;

// Each set or shard repeats one letter, so a sequence identifies its source.
class Mixing : public ExampleTest {
 protected:
  Mixing() {
    set_objective(Objective::kCausal);
    options.length = 4;
  }

  void add_set(char letter, double weight, int64_t size) {
    const std::string name(1, letter);
    options.mixture[name] = {directory.write(name + ".txt", std::string(size, letter))};
    options.weights[name] = weight;
  }

  SequenceIterator make_iterator(uint64_t seed = 0) const {
    return {prepare_data(options, tokenizer).train.dataset, RandomKey(seed), options.shuffle};
  }

  static std::string get_source_letters(SequenceIterator& iterator, int64_t begin, int64_t count) {
    std::string letters;
    for (int64_t i = begin; i < begin + count; ++i)
      letters += static_cast<char>(iterator.get_sequence(i).inputs[0]);
    return letters;
  }
};

TEST_F(Mixing, AnyRangeOfSequencesMatchesTheWeights) {
  for (uint64_t seed = 0; seed < 7; ++seed) {
    const RandomKey key(seed);
    double total = 0;
    for (uint64_t i = 0; i <= seed; ++i) {
      add_set(static_cast<char>('a' + i), std::exp(5 * key.uniform(i)), 9);
      total += std::exp(5 * key.uniform(i));
    }
    SequenceIterator iterator = make_iterator();
    const std::string letters =
        get_source_letters(iterator, static_cast<int64_t>(key.uniform_int(9, 1ULL << 50)), 2000);
    for (uint64_t i = 0; i < 100; ++i) {
      const std::string window = letters.substr(key.uniform_int(10 + i, 1000), 1 + i * i / 10);
      for (const auto& [name, weight] : options.weights) {
        ASSERT_NEAR(std::ranges::count(window, name[0]), window.size() * weight / total,
                    std::ceil(std::log2(seed + 1)) + 1e-6);
      }
    }
  }
}

TEST_F(Mixing, EachSetHasIndependentEpochs) {
  add_set('z', 3, 400);
  options.mixture["a"] = {directory.write("a.txt", "abcdefghijklmnopqrst")};
  options.weights["a"] = 1;
  const PreparedSet set = prepare_data(options, tokenizer).train;
  EXPECT_EQ(set.format_summary(),
            "2 mixed sets, 105 sequences in an epoch\n"
            "  a, 25% of the sequences: 1 file, 1 document, 20 targets, 5 sequences\n"
            "  z, 75% of the sequences: 1 file, 1 document, 400 targets, 100 sequences");
  EXPECT_EQ(set.dataset.with_sequence_length(10).get_sequence_count(), 42);

  SequenceIterator iterator = make_iterator();
  std::set<std::string> orders;
  for (int64_t epoch = 0; epoch < 5; ++epoch) {
    std::string order = get_source_letters(iterator, 20 * epoch, 20);
    std::erase(order, 'z');
    orders.insert(order);
    std::ranges::sort(order);
    EXPECT_EQ(order, "aeimq");
  }
  EXPECT_GT(orders.size(), 2);
  EXPECT_EQ(iterator.get_cursor(100), "");
}

TEST_F(Mixing, EachSetHasAHoldoutAndNeedsAWeight) {
  options.holdout.reset();
  add_set('a', 1, 100);
  add_set('b', 1, 100);
  EXPECT_THAT(prepare_data(options, tokenizer).validation,
              ElementsAre(Key("holdout_a"), Key("holdout_b")));
  options.weights["b"] = 0;
  EXPECT_THAT([&] { make_iterator(); }, throws_user_error("data.weights.b is 0"));
  options.weights.erase("b");
  EXPECT_THAT([&] { make_iterator(); }, throws_user_error("data.mixture.b has no weight"));
  options.weights["c"] = 1;
  EXPECT_THAT([&] { make_iterator(); }, throws_user_error("no set 'c'"));
  options.train = {"a.txt"};
  EXPECT_THAT([&] { make_iterator(); }, throws_user_error("keep one"));
}

#if TANDEM_CURL
class RemoteShards : public Mixing {
 protected:
  // Shard `a` has 2 sequences, `b` has 3, and so on: 27 in total.
  static constexpr int64_t kSequenceCount = 27;

  RemoteShards() {
    for (char letter = 'a'; letter <= 'f'; ++letter) {
      files[letter] = std::string(static_cast<size_t>(4 * (letter - 'a' + 2)), letter);
      options.train.push_back(std::format("{}/{}.txt", server.url(), letter));
    }
  }

  void clear_cache() {
    for (const auto& entry : std::filesystem::directory_iterator(cache_directory.path()))
      remove_all(entry);
    // The server responds in order, so after this it has seen any canceled download.
    io::HttpClient().head({.url = server.url() + "/a.txt"});
    server.take_requests();
  }

  // Returns the shards downloaded since the last call.
  std::set<char> take_downloads() {
    std::set<char> letters;
    for (const testing::Request& request : server.take_requests()) {
      if (request.method == "GET") letters.insert(request.path[1]);
    }
    return letters;
  }

  static std::string remove_consecutive_duplicates(std::string text) {
    text.erase(std::ranges::unique(text).begin(), text.end());
    return text;
  }

  std::map<char, std::string> files;
  std::function<void(char)> on_download = [](char) {};
  testing::MockServer server{[this](const testing::Request& request) {
    // A canceled download may close the connection before it sends its request.
    if (request.path.empty()) return testing::Response{.status = 400};
    on_download(request.path[1]);
    return testing::Response{.body = files.at(request.path[1])};
  }};
};

TEST_F(RemoteShards, EpochVisitsEachShardOnceRegardlessOfCacheState) {
  SequenceIterator cold = make_iterator();
  const std::string first = get_source_letters(cold, 0, kSequenceCount),
                    second = get_source_letters(cold, kSequenceCount, kSequenceCount);
  EXPECT_NE(first, second);
  for (const std::string& epoch : {first, second}) {
    EXPECT_EQ(remove_consecutive_duplicates(epoch).size(), 6);
    for (const auto& [letter, text] : files) {
      EXPECT_EQ(std::ranges::count(epoch, letter), text.size() / 4);
    }
  }
  take_downloads();
  const PreparedSet warm = prepare_data(options, tokenizer).train;
  EXPECT_FALSE(warm.dataset.has_known_size());
  EXPECT_EQ(warm.dataset.get_sequence_count(), kSequenceCount);
  SequenceIterator iterator(warm.dataset, RandomKey(), /*shuffle=*/true);
  EXPECT_EQ(get_source_letters(iterator, kSequenceCount, kSequenceCount), second);
  EXPECT_EQ(get_source_letters(iterator, 0, kSequenceCount), first);
  EXPECT_THAT(take_downloads(), ElementsAre());
}

TEST_F(RemoteShards, FirstSequenceWaitsForOneShardAndPrefetchesTheNext) {
  options.shuffle = false;
  std::promise<void> requested, released;
  on_download = [&](char letter) {
    if (letter != 'b') return;
    requested.set_value();
    released.get_future().wait();
  };
  SequenceIterator iterator = make_iterator();
  EXPECT_THAT(take_downloads(), ElementsAre());
  EXPECT_EQ(get_source_letters(iterator, 0, 1), "a");
  requested.get_future().wait();
  EXPECT_EQ(get_source_letters(iterator, 1, 1), "a");
  EXPECT_THAT(take_downloads(), ElementsAre('a', 'b'));
  released.set_value();
  EXPECT_EQ(get_source_letters(iterator, 2, 4), "bbbc");
}

TEST_F(RemoteShards, DestroyingIteratorCancelsPrefetch) {
  std::promise<void> requested;
  testing::MockServer stalling_server([&](const testing::Request&) {
    requested.set_value();
    return testing::Response{.body = "bbbb", .max_body_bytes = 1, .stall = true};
  });
  options.train[1] = stalling_server.url() + "/b.txt";
  options.shuffle = false;
  {
    SequenceIterator iterator = make_iterator();
    iterator.get_sequence(0);
    requested.get_future().wait();
  }
  EXPECT_EQ(stalling_server.take_requests().size(), 1);
}

TEST_F(RemoteShards, CursorSkipsEarlierShardsAndChangesNoSequence) {
  add_set('z', 1, 40);
  options.mixture["remote"] = std::exchange(options.train, {});
  options.weights["remote"] = 2;
  std::string letters;
  Strings cursors;
  {
    SequenceIterator iterator = make_iterator();
    for (int64_t i = 0; i < 90; ++i) {
      cursors.push_back(iterator.get_cursor(i));
      letters += get_source_letters(iterator, i, 1);
    }
  }
  for (int64_t next = 0; next < 88; next += 7) {
    clear_cache();
    {
      SequenceIterator iterator = make_iterator();
      iterator.restore_cursor(cursors[next]);
      EXPECT_EQ(get_source_letters(iterator, next, 2), letters.substr(next, 2));
    }
    std::string upcoming = letters.substr(next);
    std::erase(upcoming, 'z');
    upcoming = remove_consecutive_duplicates(upcoming).substr(0, 3);
    const std::set<char> fetched = take_downloads();
    EXPECT_LE(fetched.size(), 3);
    EXPECT_TRUE(upcoming.size() < 3 ||
                std::ranges::includes(std::set(upcoming.begin(), upcoming.end()), fetched));
  }

  SequenceIterator other = make_iterator(/*seed=*/1), restored = make_iterator(/*seed=*/1);
  restored.restore_cursor(cursors[60]);
  EXPECT_EQ(get_source_letters(restored, 60, 30), get_source_letters(other, 60, 30));
}

TEST_F(RemoteShards, TheHoldoutComesFromTheLastShard) {
  options.holdout = 0.25;
  const PreparedData data = prepare_data(options, tokenizer);
  EXPECT_THAT(take_downloads(), ElementsAre('f'));
  EXPECT_EQ(data.train.format_summary(), "6 files, streamed during training");
  EXPECT_EQ(data.validation.at("holdout").dataset.get_target_count(), 7);
  EXPECT_THAT(data.train.format_summary(/*count_all=*/true), HasSubstr("100 targets"));

  options.train.insert(options.train.begin(), directory.write("z.txt", std::string(16, 'z')));
  EXPECT_THAT(format_segments(prepare_data(options, tokenizer).validation.at("holdout").dataset),
              ElementsAre("zzzz>zzzz"));
}

TEST_F(RemoteShards, EmptyShardIsSkippedAndInvalidShardThrowsOnlyWhenReached) {
  options.shuffle = false;
  files['b'] = " ";
  files['d'] = "caf\xE9 au lait";
  {
    SequenceIterator iterator = make_iterator();
    EXPECT_EQ(get_source_letters(iterator, 0, 6), "aacccc");
    EXPECT_THAT([&] { iterator.get_sequence(6); }, throws_user_error("d.txt"));
  }
  clear_cache();
  for (auto& [letter, text] : files) text = " ";
  EXPECT_THAT([&] { make_iterator().get_sequence(0); },
              throws_user_error("nothing to predict in any of its files"));
}
#endif

}  // namespace
}  // namespace tandem::data
