// Local files. Errors name the path and the system's reason: UserError for an invalid path from the
// user, and std::system_error if the device failed or is full.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace tandem::io {

using Path = std::filesystem::path;

// An open file descriptor.
class File {
 public:
  // `flags` are those of open(2).
  File(Path path, int flags);
  static File create(const Path& path);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  void write(std::string_view bytes);
  // Returns once all written data is on the device.
  void sync();
  // Acquires an exclusive lock that is released with this object or its process. Returns false if
  // it is already locked and `wait` is false.
  bool lock(bool wait);

  int descriptor() const { return descriptor_; }
  // A path to the open file or directory that stays valid if it is renamed, and never resolves to
  // another file that is created under its name. Only this process can use it.
  Path get_descriptor_path() const;
  // Whether `path` names this file.
  bool refers_to(const Path& path) const;

 private:
  Path path_;
  int descriptor_;
};

// Replaces a leading File::get_descriptor_path() with the file's present name.
Path resolve_descriptor_path(const Path& path);

// A read-only memory mapping of a complete file.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

// Reads a settings file. Throws UserError if it exceeds `max_bytes`.
std::string read_file(const Path& path, int64_t max_bytes = int64_t{256} << 20);

// Parses JSON; `source` names it in messages. Rejects nesting deeper than 64.
nlohmann::json parse_json(std::string_view text, const std::string& source);
nlohmann::json read_json(const Path& path);

// Replaces `path` atomically and durably.
void write_file(const Path& path, std::string_view bytes);

// Renames a file or directory, and makes both its entries and the new name durable. The files
// themselves must have been synced.
void rename_durably(const Path& from, const Path& to);

void make_directories(const Path& path);

// The value of an environment variable; nullopt if it is unset or empty.
std::optional<std::string> get_env(const char* name);

// Replaces a leading `~` with the home directory.
Path expand_home(const std::string& path);

// $XDG_CACHE_HOME, or ~/.cache.
Path get_user_cache_directory();

// The entries of those `directories` that exist, whose names have `extension`, such as ".yaml".
std::set<Path> list_files_with_extension(const std::vector<Path>& directories,
                                         const std::string& extension);

}  // namespace tandem::io
