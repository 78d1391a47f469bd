// Storage in an object store, which has no atomic rename and no locks. A directory is complete once
// its marker file exists, and a lease excludes other runs.
#include <fcntl.h>

#include <format>

#include "tandem/checkpoint/bucket_lease.h"
#include "tandem/checkpoint/storage.h"
#include "tandem/io/hash.h"
#include "tandem/io/remote.h"
#include "tandem/io/storage/bucket.h"

namespace tandem::checkpoint {
namespace {

namespace fs = std::filesystem;

class ObjectStorage final : public Storage {
 public:
  ObjectStorage(const std::string& url, int rank)
      : bucket_(url),
        cache_directory_(io::get_cache_directory("runs") / io::Hash().add(bucket_.url()).to_hex()),
        local_directory_(cache_directory_ / std::format("rank-{}", rank)) {}

  bool is_remote() const override { return true; }
  std::string get_location(const io::Path& entry) const override {
    return entry.empty() ? bucket_.url() : bucket_.url() + "/" + entry.string();
  }
  const io::Path& local_directory() const override { return local_directory_; }

  bool contains(const io::Path& entry) const override { return !list_keys(entry).empty(); }

  Strings list_directories(const io::Path& entry, const std::string& marker_file) const override {
    Strings names;
    for (const io::Path& key : list_keys(entry)) {
      if (key.filename() == marker_file && key.parent_path().parent_path() == entry) {
        names.push_back(key.parent_path().filename());
      }
    }
    return names;
  }

  // The ranks of a host share one copy.
  io::Path fetch(const io::Path& entry, const std::string& marker_file) const override {
    const std::string version = bucket_.read(entry / marker_file).value_or("");
    io::Path directory =
        cache_directory_ / "fetched" / io::Hash().add(entry.string() + version).to_hex();
    io::make_directories(directory);
    io::File download_lock(io::Path(directory) += ".lock", O_RDWR | O_CREAT);
    download_lock.lock(/*wait=*/true);
    for (const io::Path& key : list_keys(entry)) {
      const io::Path file = directory / key.filename();
      if (key.parent_path() == entry && !fs::exists(file)) bucket_.download(key, file);
    }
    return directory;
  }

  void release_fetched() const override {
    std::error_code ignored_error;
    fs::remove_all(cache_directory_ / "fetched", ignored_error);
  }

  void lock() override {
    io::make_directories(local_directory_);
    lock_.emplace(local_directory_, get_location(""));
    lease_.wait_until_available();
  }

  void begin_writing() override {
    if (lock_) lease_.acquire();
  }

  void download(const Strings& files) override {
    for (const std::string& file : files) {
      fs::remove(local_directory_ / file);
      if (contains(file)) bucket_.download(file, local_directory_ / file);
    }
  }

  void upload(const std::string& file) override {
    lease_.verify_ownership();
    bucket_.upload(local_directory_ / file, file);
  }

  std::unique_ptr<StagingDirectory> create_staging_directory(
      const io::Path& entry, const std::string& marker_file,
      const distributed::ProcessGroup& world) override {
    if (world.is_root()) {
      lease_.verify_ownership();
      bucket_.remove(entry / marker_file);
      for (const io::Path& key : list_keys(entry)) {
        if (entry.has_parent_path() || is_weights_file(key.filename())) bucket_.remove(key);
      }
    }
    world.barrier();
    return std::make_unique<ObjectStagingDirectory>(*this, entry);
  }

  void rename(const io::Path& from, const io::Path& to) override {
    const auto keys = list_keys(from);
    for (const io::Path& key : keys) {
      bucket_.copy(key, key == from ? to : to / key.lexically_relative(from));
    }
    // Remove the markers first, so that a partially removed directory is not taken for a
    // checkpoint.
    for (const io::Path& key : keys) {
      if (key.filename() == "state.json") bucket_.remove(key);
    }
    for (const io::Path& key : keys) bucket_.remove(key);
  }

  void remove(const io::Path& entry, const std::string& marker_file) override {
    bucket_.remove(entry / marker_file);
    bucket_.remove_prefix(entry);
  }

 private:
  class ObjectStagingDirectory final : public StagingDirectory {
   public:
    ObjectStagingDirectory(const ObjectStorage& storage, io::Path entry)
        : storage_(storage),
          entry_(std::move(entry)),
          directory_(storage.local_directory_ / ".partial") {
      fs::remove_all(directory_);
      io::make_directories(directory_);
    }

    const io::Path& directory() const override { return directory_; }
    void add_file(const std::string& file) override {
      storage_.bucket_.upload(directory_ / file, entry_ / file);
      fs::remove(directory_ / file);
    }
    void commit(const std::string& marker_file) override {
      storage_.lease_.verify_ownership();
      add_file(marker_file);
    }

   private:
    const ObjectStorage& storage_;
    io::Path entry_, directory_;
  };

  // Returns the key of the file `entry`, or all keys under the prefix `entry`.
  std::vector<io::Path> list_keys(const io::Path& entry) const {
    std::vector<io::Path> keys;
    for (const auto& [key, size] : bucket_.list(entry)) keys.push_back(entry / key);
    // `list` treats `entry` as a prefix, so a file needs a separate read.
    if (keys.empty() && (entry.has_extension() || entry == io::kRunLockFile)) {
      if (bucket_.read(entry)) keys.push_back(entry);
    }
    return keys;
  }

  io::Bucket bucket_;
  io::Path cache_directory_, local_directory_;
  std::optional<DirectoryLock> lock_;
  BucketLease lease_{bucket_};
};

}  // namespace

std::unique_ptr<Storage> open_object_storage(const std::string& url, int rank) {
  return std::make_unique<ObjectStorage>(url, rank);
}

}  // namespace tandem::checkpoint
