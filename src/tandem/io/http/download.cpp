#include "tandem/io/http/download.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <chrono>
#include <format>
#include <mutex>
#include <set>
#include <utility>

#include "tandem/core/strings.h"

namespace tandem::io {
namespace {

namespace fs = std::filesystem;

// Logs the start of a large download, and then a line every few seconds.
class DownloadProgress {
 public:
  explicit DownloadProgress(std::string name) : name_(std::move(name)) {}

  void start(int64_t size) {
    if (std::exchange(size_, size) == size || size < 1 << 20) return;
    spdlog::info("Downloading {} ({})", name_, format_bytes(size));
  }

  void update(int64_t downloaded_bytes) {
    if (size_ == 0 || Clock::now() - last_log_time_ < std::chrono::seconds(5)) return;
    last_log_time_ = Clock::now();
    spdlog::info("Downloading {}: {:.0f}%", name_, 100.0 * downloaded_bytes / size_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  std::string name_;
  int64_t size_ = 0;
  Clock::time_point last_log_time_ = Clock::now();
};

class PartialFile {
 public:
  PartialFile(const Path& path, std::string name)
      : progress(std::move(name)),
        path_(path),
        file_(path, O_WRONLY | O_CREAT),
        size_(static_cast<int64_t>(fs::file_size(path))) {}

  int64_t size() const { return size_; }
  void truncate(int64_t size) { fs::resize_file(path_, size_ = size); }
  void sync() { file_.sync(); }

  void write(int64_t offset, std::string_view bytes) {
    if (offset < size_) truncate(offset);
    ::lseek(file_.descriptor(), offset, SEEK_SET);
    file_.write(bytes);
    progress.update(size_ = offset + std::ssize(bytes));
  }

  DownloadProgress progress;

 private:
  Path path_;
  File file_;
  int64_t size_;
};

// The size of the complete file, even if the response contains only a range of it.
int64_t get_total_size(const HttpResponse& response) {
  const std::string range = response.get_header("content-range");
  return parse_leading_integer(range.empty() ? response.get_header("content-length")
                                             : range.substr(range.find('/') + 1))
      .value_or(0);
}

struct FileChanged : std::exception {};
struct FileUnchanged : std::exception {};

// The header of a conditional request for this version of the file; empty if it has no validator.
std::string make_condition(const HttpResponse& response) {
  if (const std::string etag = response.get_header("etag"); !etag.empty())
    return "If-None-Match: " + etag;
  const std::string modified = response.get_header("last-modified");
  // Within the second of its last change, a file can change again under the same date.
  return modified.empty() || modified == response.get_header("date")
             ? ""
             : "If-Modified-Since: " + modified;
}

// Downloads to `path`, unless that has the server's current version. The caller holds its lock.
void download_locked(HttpRequest request, const std::string& name, const Path& path) {
  // `version_path` records the version of the remote file that `partial_path` is a prefix of.
  const Path partial_path = path.native() + ".partial", version_path = path.native() + ".version";
  const Path condition_path = path.native() + ".condition";
  const bool is_cached = fs::exists(path);
  const std::string cached_condition =
      is_cached && fs::exists(condition_path) ? read_file(condition_path) : "";
  if (!cached_condition.empty()) request.headers.push_back(cached_condition);
  if (is_cached) request.max_retries = 1;

  PartialFile partial_file(partial_path, name);
  std::optional<std::string> condition;
  request.on_body = [&](const HttpResponse& response) {
    condition = make_condition(response);
    // Not every server responds to a conditional request with 304.
    if (!condition->empty() && condition == cached_condition &&
        std::cmp_equal(get_total_size(response), fs::file_size(path))) {
      throw FileUnchanged();
    }
    const std::string version =
        std::format("{} {} {}", get_total_size(response), response.get_header("etag"),
                    response.get_header("last-modified"));
    if (!fs::exists(version_path) || read_file(version_path) != version) {
      if (response.status == 206 && partial_file.size() > 0) throw FileChanged();
      partial_file.truncate(0);
      write_file(version_path, version);
    }
    partial_file.progress.start(get_total_size(response));
  };
  HttpClient http;
  // 416 (Range Not Satisfiable) is also used here to report a changed file.
  const auto get = [&]() -> long {
    try {
      const auto write = [&](int64_t offset, std::string_view bytes) {
        partial_file.write(offset, bytes);
      };
      return http.get(request, write, partial_file.size()).status;
    } catch (const FileChanged&) {
      return 416;
    } catch (const FileUnchanged&) {
      return 304;
    }
  };
  long status = get();
  if (status == 416) {
    partial_file.truncate(0);
    status = get();
  }
  const bool is_unchanged = status == 304 && !cached_condition.empty();
  if (!is_unchanged && status / 100 != 2) {
    throw HttpError(std::format("the server responded with HTTP status {}; check the URL", status));
  }
  // An identical copy is not replaced, since another process may be reading it.
  if (is_unchanged || (is_cached && MappedFile(path).bytes() == MappedFile(partial_path).bytes())) {
    fs::remove(partial_path);
  } else {
    partial_file.sync();
    rename_durably(partial_path, path);
  }
  if (!is_unchanged) write_file(condition_path, condition.value_or(""));
  fs::remove(version_path);
}

}  // namespace

File lock_download(const Path& path, const std::string& name) {
  File lock(path, O_RDWR | O_CREAT);
  if (!lock.lock(/*wait=*/false)) {
    spdlog::info("Waiting for another process that is downloading {}", name);
    lock.lock(/*wait=*/true);
  }
  return lock;
}

std::optional<HttpResponse> download_immutable(HttpClient& http, const HttpRequest& request,
                                               const std::string& name, std::optional<int64_t> size,
                                               const Path& partial_path) {
  PartialFile partial_file(partial_path, name);
  if (partial_file.size() > size.value_or(0)) partial_file.truncate(0);
  const auto discard = [&] {
    fs::remove(partial_path);
    throw HttpError(std::format("the server announced {} bytes and sent {}; try again",
                                format_integer(*size), format_integer(partial_file.size())));
  };
  if (partial_file.size() != size) {
    partial_file.progress.start(size.value_or(0));
    const auto write = [&](int64_t offset, std::string_view bytes) {
      partial_file.write(offset, bytes);
      if (size && partial_file.size() > *size) discard();
    };
    if (HttpResponse response = http.get(request, write, partial_file.size()); !response.ok())
      return response;
    if (size && partial_file.size() != *size) discard();
  }
  partial_file.sync();
  return std::nullopt;
}

void download_once(HttpRequest request, const std::string& name, const Path& path) {
  if (fs::exists(path)) return;
  make_directories(path.parent_path());
  const File lock = lock_download(path.native() + ".lock", name);
  if (!fs::exists(path)) download_locked(std::move(request), name, path);
}

void download_if_changed(HttpRequest request, const std::string& name, const Path& path) {
  static std::mutex mutex;
  static std::set<Path> validated_paths;
  make_directories(path.parent_path());
  const File lock = lock_download(path.native() + ".lock", name);
  const bool is_cached = fs::exists(path);
  if (const std::scoped_lock guard(mutex); is_cached && validated_paths.contains(path)) return;
  const std::stop_token stop = request.stop;
  try {
    download_locked(std::move(request), name, path);
  } catch (const HttpError& error) {
    if (!is_cached || stop.stop_requested()) throw;
    spdlog::warn("Using the cached copy of {}, which may be out of date ({})", name, error.what());
  }
  const std::scoped_lock guard(mutex);
  validated_paths.insert(path);
}

void download_blocks(const std::function<std::string_view()>& next_block, const std::string& name,
                     int64_t size, const Path& partial_path, const Path& path) try {
  PartialFile partial_file(partial_path, name);
  partial_file.truncate(0);
  partial_file.progress.start(size);
  for (auto bytes = next_block(); !bytes.empty(); bytes = next_block())
    partial_file.write(partial_file.size(), bytes);
  partial_file.sync();
  rename_durably(partial_path, path);
} catch (...) {
  ::unlink(partial_path.c_str());
  throw;
}

}  // namespace tandem::io
