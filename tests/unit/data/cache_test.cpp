#include <csignal>
#include <thread>

#include "tandem/io/file.h"
#include "unit/data/fixture.h"

namespace tandem::data {
namespace {

namespace fs = std::filesystem;

class Cache : public DataTest {
 protected:
  std::vector<fs::path> list_cached_files(const std::string& extension) const {
    std::vector<fs::path> paths;
    for (const auto& entry : fs::recursive_directory_iterator(cache_directory.path())) {
      if (entry.path().extension() == extension) paths.push_back(entry);
    }
    return paths;
  }

  std::string get_fingerprint(const std::string& name, std::string_view content) const {
    return open_set(name, content).dataset.get_fingerprint();
  }
};

TEST_F(Cache, MovedOrTouchedCorpusHitsTheCache) {
  const std::string first = get_fingerprint("a.txt", "hello");
  EXPECT_EQ(get_fingerprint("a.txt", "hello"), first);
  EXPECT_EQ(get_fingerprint("moved/b.txt", "hello"), first);
  EXPECT_EQ(encoded_bytes, 5);
  EXPECT_EQ(get_fingerprint("a.jsonl", R"({"text": "hello"})"), first);
}

TEST_F(Cache, DetectsEditWithUnchangedSizeAndMtime) {
  const fs::path path = directory.write("a.txt", "hello");
  const auto time = fs::last_write_time(path);
  // The cache trusts a file's metadata only once its ctime is more than 3 s old.
  std::this_thread::sleep_for(std::chrono::milliseconds(4100));
  const std::string first = open_set(path).dataset.get_fingerprint();
  ASSERT_EQ(list_cached_files(".content").size(), 1);

  directory.write("a.txt", "jello");
  fs::last_write_time(path, time);
  EXPECT_EQ(decode_dataset(open_set(path).dataset), "jello|");
  EXPECT_NE(open_set(path).dataset.get_fingerprint(), first);
}

TEST_F(Cache, DifferentTokenizerOrOptionBuildsNewStore) {
  open_set("a.txt", "a b");
  tokenizer.fingerprint = "other";
  open_set("a.txt", "a b");
  options.parse_special_tokens = true;
  open_set("a.txt", "a b");
  options.separator = " ";
  EXPECT_EQ(read_text("a.txt", "a b"), "a|b|");
  options.length = 3;
  options.isolate_documents = false;
  open_set("a.txt", "a b");
  EXPECT_EQ(list_cached_files(".tokens").size(), 4);
}

TEST_F(Cache, CorruptStoreIsRebuilt) {
  open_set("a.txt", "hello");
  const fs::path store = list_cached_files(".tokens").at(0);
  const std::string valid_bytes = io::read_file(store);
  std::string flipped = valid_bytes, newer = valid_bytes;
  flipped[2] ^= 1;
  ++newer[valid_bytes.size() - 8];
  for (const std::string& corrupt_bytes :
       {valid_bytes.substr(0, 0), valid_bytes.substr(0, 9), valid_bytes.substr(2),
        valid_bytes.substr(0, valid_bytes.size() - 1), flipped, newer}) {
    io::write_file(store, corrupt_bytes);
    EXPECT_EQ(read_text("a.txt", "hello"), "hello|");
    EXPECT_EQ(io::read_file(store), valid_bytes);
  }
}

TEST_F(Cache, PartialStoreOfKilledProcessIsIgnored) {
  const auto kill_during_build = [&] {
    tokenizer.encode = [](std::string_view, std::vector<int32_t>&) { std::raise(SIGKILL); };
    open_set("a.txt", "hello");
  };
  EXPECT_EXIT(kill_during_build(), ::testing::KilledBySignal(SIGKILL), "");
  EXPECT_FALSE(list_cached_files(".partial").empty());
  EXPECT_EQ(read_text("a.txt", "hello"), "hello|");
  EXPECT_TRUE(list_cached_files(".partial").empty());
}

TEST_F(Cache, ConcurrentBuildersTokenizeOnce) {
  const fs::path path = directory.write("a.txt", "hello");
  tokenizer.encode = [original_encode = tokenizer.encode](std::string_view text,
                                                          std::vector<int32_t>& ids) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    original_encode(text, ids);
  };
  {
    std::vector<std::jthread> builders(3);
    for (std::jthread& builder : builders) {
      builder = std::jthread([&] { EXPECT_EQ(decode_dataset(open_set(path).dataset), "hello|"); });
    }
  }
  EXPECT_EQ(encoded_bytes, 5);
}

TEST_F(Cache, AFileThatGrowsWhileBeingReadIsNotCached) {
  tokenizer.encode = [&](std::string_view, std::vector<int32_t>&) {
    directory.write("a.txt", "hello!");
  };
  EXPECT_THAT([&] { open_set("a.txt", "hello"); },
              testing::throws_user_error("changed while being read"));
  EXPECT_TRUE(list_cached_files(".tokens").empty());
  EXPECT_TRUE(list_cached_files(".partial").empty());
}

}  // namespace
}  // namespace tandem::data
