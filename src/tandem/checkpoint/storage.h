// A run's storage: a local directory or an object-store prefix. An entry is a relative path in it.
#pragma once

#include <memory>

#include "tandem/core/options.h"
#include "tandem/distributed/process_group.h"
#include "tandem/io/run_files.h"

namespace tandem::checkpoint {

// A directory that all ranks write to, and that becomes visible only when it is committed.
class StagingDirectory {
 public:
  virtual ~StagingDirectory() = default;

  // The local directory to which this rank writes its files.
  virtual const io::Path& directory() const = 0;
  // Adds a file that has been written to `directory()` and synced.
  virtual void add_file(const std::string& file) = 0;
  // For rank 0, after all other files have been added. Readers recognize a complete directory by
  // `marker_file`.
  virtual void commit(const std::string& marker_file) = 0;
};

class Storage {
 public:
  virtual ~Storage() = default;

  virtual bool is_remote() const = 0;
  // Returns the path or URL of `entry`, for messages.
  virtual std::string get_location(const io::Path& entry) const = 0;
  // The local working directory. For an object store, `upload` copies files from it.
  virtual const io::Path& local_directory() const = 0;

  // Whether `entry` is a file or a non-empty directory.
  virtual bool contains(const io::Path& entry) const = 0;
  // Returns the names of the subdirectories of `entry`. In an object store, only those that have
  // `marker_file` are listed.
  virtual Strings list_directories(const io::Path& entry, const std::string& marker_file) const = 0;
  // Returns a local path with the contents of the committed directory `entry`, valid until
  // `release_fetched`.
  virtual io::Path fetch(const io::Path& entry, const std::string& marker_file) const = 0;
  virtual void release_fetched() const {}

  // Excludes other runs for the lifetime of this object, or throws UserError. For rank 0. The local
  // directory must exist. Nothing changes in a bucket before `begin_writing`.
  virtual void lock() = 0;
  // All ranks must call this before the run's first write. From then on, this process writes to the
  // locked directory even if that is renamed, and throws if it is deleted.
  virtual void begin_writing() = 0;
  // Copies `files` from an object store to `local_directory()`.
  virtual void download(const Strings& /*files*/) {}
  virtual void upload(const std::string& /*file*/) {}
  // Collective: all ranks must call. If `entry` already exists, its files are kept, except weight
  // files.
  virtual std::unique_ptr<StagingDirectory> create_staging_directory(
      const io::Path& entry, const std::string& marker_file,
      const distributed::ProcessGroup& world) = 0;
  virtual void rename(const io::Path& from, const io::Path& to) = 0;
  // Removes directory `entry`. If interrupted, it leaves nothing that readers accept as a complete
  // checkpoint.
  virtual void remove(const io::Path& entry, const std::string& marker_file) = 0;
  // Creates a symlink, or does nothing where symlinks are unsupported. It also replaces a directory
  // that resulted from copying the run with an earlier link dereferenced.
  virtual void create_link(const io::Path& /*entry*/, const io::Path& /*target*/) {}

  // Returns `prefix` followed by the smallest positive integer for which no entry exists.
  io::Path find_unused_entry(const std::string& prefix) const;
};

// An exclusive lock on a run's local directory.
class DirectoryLock {
 public:
  // `name` identifies the run in messages.
  DirectoryLock(const io::Path& directory, const std::string& name);
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  // Removes the lock file if no run has started in the directory.
  ~DirectoryLock();

  // See File::get_descriptor_path.
  io::Path get_descriptor_path() const { return directory_.get_descriptor_path(); }
  // False once the directory or its lock file has been deleted.
  bool is_held() const;

 private:
  io::File directory_, file_;
};

// `rank` separates the working directories of ranks on the same host.
std::unique_ptr<Storage> open_storage(const std::string& path_or_url, int rank = 0);
std::unique_ptr<Storage> open_object_storage(const std::string& url, int rank);

// Whether `name` is a weight file of a model directory, or the index of such files.
bool is_weights_file(const std::string& name);

// The name of the staging directory inside a target directory that already exists.
constexpr auto kStagingDirectoryName = ".tandem-partial";

}  // namespace tandem::checkpoint
