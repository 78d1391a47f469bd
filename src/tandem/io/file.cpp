#include "tandem/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::io {
namespace {

constexpr std::string_view kDescriptorDirectory = "/proc/self/fd/";

[[noreturn]] void throw_file_error(std::string_view action, const Path& path, int code = errno) {
  const std::system_error error(
      code, std::generic_category(),
      std::format("cannot {} {}", action, resolve_descriptor_path(path).string()));
  for (const int user_error_code :
       {ENOENT, ENOTDIR, EISDIR, EEXIST, EACCES, EPERM, EROFS, ENAMETOOLONG}) {
    if (code == user_error_code) throw UserError("{}", error.what());
  }
  throw std::system_error(error);
}

void sync_directory(const Path& path) { File(path.empty() ? "." : path, O_RDONLY).sync(); }

// A parser callback could check the depth, but it makes parsing quadratic in the number of objects.
bool exceeds_nesting_depth(std::string_view json, int64_t limit) {
  int64_t depth = 0;
  bool is_in_string = false;
  for (size_t i = 0; i < json.size() && depth <= limit; ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') is_in_string = !is_in_string;
    if (!is_in_string && (c == '[' || c == '{')) ++depth;
    if (!is_in_string && (c == ']' || c == '}')) --depth;
  }
  return depth > limit;
}

}  // namespace

File::File(Path path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw_file_error("open", path_);
}

File File::create(const Path& path) { return File(path, O_WRONLY | O_CREAT | O_TRUNC); }

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (written < 0) throw_file_error("write", path_);
    bytes.remove_prefix(written);
  }
}

void File::sync() {
  if (::fsync(descriptor_) != 0) throw_file_error("sync", path_);
}

bool File::lock(bool wait) {
  if (TEMP_FAILURE_RETRY(::flock(descriptor_, LOCK_EX | (wait ? 0 : LOCK_NB))) == 0) return true;
  if (errno != EWOULDBLOCK) throw_file_error("lock", path_);
  return false;
}

Path File::get_descriptor_path() const {
  return std::format("{}{}", kDescriptorDirectory, descriptor_);
}

bool File::refers_to(const Path& path) const {
  struct stat descriptor_status = {}, path_status = {};
  return ::fstat(descriptor_, &descriptor_status) == 0 && ::stat(path.c_str(), &path_status) == 0 &&
         descriptor_status.st_dev == path_status.st_dev &&
         descriptor_status.st_ino == path_status.st_ino;
}

Path resolve_descriptor_path(const Path& path) {
  const std::string& text = path.native();
  if (!text.starts_with(kDescriptorDirectory)) return path;
  const size_t end = std::min(text.size(), text.find('/', kDescriptorDirectory.size()));
  std::error_code error;
  Path target = std::filesystem::read_symlink(text.substr(0, end), error);
  return error ? path : target += text.substr(end);
}

MappedFile::MappedFile(const Path& path) {
  const File file(path, O_RDONLY);
  if (std::filesystem::is_directory(path)) throw_file_error("read", path, EISDIR);
  const size_t size = std::filesystem::file_size(path);
  if (size == 0) return;
  void* data = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) throw_file_error("map", path);
  bytes_ = {static_cast<const char*>(data), size};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

std::string read_file(const Path& path, int64_t max_bytes) {
  const File file(path, O_RDONLY);
  std::string text;
  char block[1 << 16];
  while (const ssize_t count = TEMP_FAILURE_RETRY(::read(file.descriptor(), block, sizeof block))) {
    if (count < 0) throw_file_error("read", path);
    text.append(block, count);
    if (std::ssize(text) > max_bytes) {
      throw UserError("{} is over {}, the limit for a file of its kind; is it the right file?",
                      path.string(), format_bytes(max_bytes));
    }
  }
  return text;
}

nlohmann::json parse_json(std::string_view text, const std::string& source) {
  constexpr int kMaxDepth = 64;
  if (exceeds_nesting_depth(text, kMaxDepth)) {
    throw UserError("{} nests deeper than {} levels", source, kMaxDepth);
  }
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    throw UserError("{} is not valid JSON: {}", source, error.what());
  }
}

nlohmann::json read_json(const Path& path) { return parse_json(read_file(path), path.string()); }

void write_file(const Path& path, std::string_view bytes) {
  const Path partial_path = std::format("{}.{}.partial", path.string(), ::gettid());
  try {
    File file = File::create(partial_path);
    file.write(bytes);
    file.sync();
    rename_durably(partial_path, path);
  } catch (...) {
    ::unlink(partial_path.c_str());
    throw;
  }
}

void rename_durably(const Path& from, const Path& to) {
  if (std::filesystem::is_directory(from)) sync_directory(from);
  if (::rename(resolve_descriptor_path(from).c_str(), resolve_descriptor_path(to).c_str()) != 0) {
    throw_file_error("create", to);
  }
  sync_directory(to.parent_path());
}

void make_directories(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) throw_file_error("create the directory", path, error.value());
}

std::optional<std::string> get_env(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Path expand_home(const std::string& path) {
  const auto home = get_env("HOME");
  return home && (path == "~" || path.starts_with("~/")) ? *home + path.substr(1) : path;
}

Path get_user_cache_directory() {
  if (const auto directory = get_env("XDG_CACHE_HOME")) return *directory;
  return Path(get_env("HOME").value_or(".")) / ".cache";
}

std::set<Path> list_files_with_extension(const std::vector<Path>& directories,
                                         const std::string& extension) {
  std::set<Path> files;
  for (const Path& directory : directories) {
    if (!is_directory(directory)) continue;
    for (const auto& entry : std::filesystem::directory_iterator(directory)) {
      if (entry.path().extension() == extension) files.insert(entry.path());
    }
  }
  return files;
}

}  // namespace tandem::io
