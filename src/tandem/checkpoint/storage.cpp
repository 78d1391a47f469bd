#include "tandem/checkpoint/storage.h"

#include <fcntl.h>

#include <algorithm>
#include <format>

#include "tandem/checkpoint/manifest.h"
#include "tandem/core/error.h"
#include "tandem/io/storage/bucket.h"

namespace tandem::checkpoint {
namespace {

namespace fs = std::filesystem;

Strings list_file_names(const io::Path& directory) {
  Strings names;
  if (!fs::is_directory(directory)) return names;
  for (const auto& entry : fs::directory_iterator(directory))
    names.push_back(entry.path().filename());
  return names;
}

// Stages on the target directory's file system, even if the target is a mount point or a symlink.
class LocalStagingDirectory final : public StagingDirectory {
 public:
  LocalStagingDirectory(io::Path target_path, io::Path staging_path, bool is_owner)
      : target_path_(std::move(target_path)),
        staging_path_(std::move(staging_path)),
        is_owner_(is_owner) {}
  ~LocalStagingDirectory() override {
    std::error_code ignored;
    if (is_owner_) fs::remove_all(staging_path_, ignored);
  }

  const io::Path& directory() const override { return staging_path_; }
  void add_file(const std::string& /*file*/) override {}

  void commit(const std::string& marker_file) override {
    if (staging_path_.parent_path() != target_path_)
      return io::rename_durably(staging_path_, target_path_);
    // Remove stale weight files, which could be loaded instead of the new ones.
    for (const std::string& name : list_file_names(target_path_)) {
      if (is_weights_file(name) && !fs::exists(staging_path_ / name))
        fs::remove(target_path_ / name);
    }
    for (const std::string& name : list_file_names(staging_path_)) {
      if (name != marker_file) io::rename_durably(staging_path_ / name, target_path_ / name);
    }
    io::rename_durably(staging_path_ / marker_file, target_path_ / marker_file);
  }

 private:
  io::Path target_path_, staging_path_;
  bool is_owner_;
};

// Whether `directory` contains a checkpoint and no file of the user's.
bool contains_only_checkpoint(const io::Path& directory) {
  const nlohmann::json manifest = read_manifest(io::Repository(directory));
  return manifest.contains("files") &&
         std::ranges::all_of(list_file_names(directory), [&](const std::string& name) {
           return name == kStateFile || manifest["files"].contains(name);
         });
}

class LocalStorage final : public Storage {
 public:
  explicit LocalStorage(io::Path path) : original_path_(std::move(path)), path_(original_path_) {}

  bool is_remote() const override { return false; }
  std::string get_location(const io::Path& entry) const override {
    const bool is_renamed = directory_ && !directory_->refers_to(original_path_);
    const io::Path root = is_renamed ? io::resolve_descriptor_path(path_) : original_path_;
    return entry.empty() ? root : root / entry;
  }
  const io::Path& local_directory() const override { return path_; }

  bool contains(const io::Path& entry) const override {
    const fs::file_status status = fs::symlink_status(path_ / entry);
    return fs::exists(status) && !(fs::is_directory(status) && fs::is_empty(path_ / entry));
  }
  Strings list_directories(const io::Path& entry,
                           const std::string& /*marker_file*/) const override {
    return list_file_names(path_ / entry);
  }
  io::Path fetch(const io::Path& entry, const std::string& /*marker_file*/) const override {
    return get_location(entry);
  }

  void lock() override {
    lock_.emplace(path_, get_location(""));
    open_directory(lock_->get_descriptor_path());
  }
  void begin_writing() override {
    if (!directory_) open_directory(path_);
    verify_lock();
  }
  void upload(const std::string& /*file*/) override { verify_lock(); }

  std::unique_ptr<StagingDirectory> create_staging_directory(
      const io::Path& entry, const std::string& /*marker_file*/,
      const distributed::ProcessGroup& world) override {
    verify_lock();
    const io::Path target_path = path_ / entry;
    io::Path staging_path = target_path / kStagingDirectoryName;
    if (world.broadcast(world.is_root() && fs::exists(target_path) ? "there" : "").empty()) {
      // All checkpoints use the same staging path, so that each save removes the leftovers of an
      // interrupted one.
      staging_path = entry.has_parent_path() ? target_path.parent_path() / ".partial"
                                             : io::Path(target_path) += kStagingDirectoryName;
    }
    if (world.is_root()) {
      fs::remove_all(staging_path);
      io::make_directories(staging_path);
      if (entry.has_parent_path()) io::File(path_, O_RDONLY).sync();  // the parent's own entry
    }
    world.barrier();
    return std::make_unique<LocalStagingDirectory>(target_path, staging_path, world.is_root());
  }

  void rename(const io::Path& from, const io::Path& to) override {
    io::make_directories((path_ / to).parent_path());
    io::rename_durably(path_ / from, path_ / to);
  }

  void remove(const io::Path& entry, const std::string& /*marker_file*/) override {
    const io::Path removal_path = (path_ / entry).parent_path() / ".removing";
    fs::remove_all(removal_path);
    fs::rename(io::resolve_descriptor_path(path_ / entry),
               io::resolve_descriptor_path(removal_path));
    fs::remove_all(removal_path);
  }

  void create_link(const io::Path& entry, const io::Path& target) override {
    std::error_code ignored;
    if (fs::is_directory(fs::symlink_status(path_ / entry)) && contains(entry)) {
      contains_only_checkpoint(path_ / entry)
          ? remove(entry, kStateFile)
          : rename(entry, find_unused_entry(entry.string() + ".old-"));
    }
    fs::remove(path_ / entry, ignored);
    fs::create_directory_symlink(target, path_ / entry, ignored);
  }

 private:
  void open_directory(const io::Path& path) {
    path_ = directory_.emplace(path, O_RDONLY | O_DIRECTORY).get_descriptor_path();
  }

  void verify_lock() const {
    if (!lock_ || lock_->is_held()) return;
    throw std::runtime_error(
        std::format("the output directory {} or its {} was deleted, so this run stops",
                    original_path_.string(), io::kRunLockFile));
  }

  io::Path original_path_;  // as the user named it
  io::Path path_;           // through the descriptor of `directory_`, once that is open
  std::optional<io::File> directory_;
  std::optional<DirectoryLock> lock_;
};

}  // namespace

DirectoryLock::DirectoryLock(const io::Path& directory, const std::string& name)
    : directory_(directory, O_RDONLY | O_DIRECTORY),
      file_(get_descriptor_path() / io::kRunLockFile, O_RDWR | O_CREAT) {
  if (!file_.lock(/*wait=*/false) || !is_held()) {
    throw UserError("another run is using {}; stop it, or choose another output", name);
  }
}

DirectoryLock::~DirectoryLock() {
  std::error_code ignored;
  if (is_held() && !io::is_run_directory(get_descriptor_path())) {
    fs::remove(get_descriptor_path() / io::kRunLockFile, ignored);
  }
}

bool DirectoryLock::is_held() const {
  return file_.refers_to(get_descriptor_path() / io::kRunLockFile);
}

io::Path Storage::find_unused_entry(const std::string& prefix) const {
  for (int number = 1;; ++number) {
    if (io::Path entry = std::format("{}{}", prefix, number); !contains(entry)) return entry;
  }
}

std::unique_ptr<Storage> open_storage(const std::string& path_or_url, int rank) {
  if (io::is_bucket_url(path_or_url)) return open_object_storage(path_or_url, rank);
  return std::make_unique<LocalStorage>(path_or_url);
}

bool is_weights_file(const std::string& name) {
  return name == "model.safetensors" || name == "model.safetensors.index.json" ||
         (name.starts_with("model-") && name.contains("-of-") && name.ends_with(".safetensors"));
}

}  // namespace tandem::checkpoint
