#include "tandem/io/storage/object_store.h"

#include "tandem/core/error.h"

#if TANDEM_ARROW
#include <arrow/buffer.h>
#include <arrow/filesystem/filesystem.h>
#include <arrow/io/interfaces.h>
#include <arrow/util/key_value_metadata.h>

#include <chrono>
#include <mutex>
#include <vector>

#include "tandem/core/strings.h"
#include "tandem/io/storage/bucket_client.h"
#endif

namespace tandem::io {

#if TANDEM_ARROW
namespace {

// S3 accepts 10,000 parts, which Arrow makes 10 MiB each, and copies up to 5 GB server-side.
constexpr int64_t kMaxS3Upload = int64_t{10'000} * (10 << 20), kMaxS3Copy = 5'000'000'000;
// Parts are uploaded to S3 in the background, and nothing else limits how many are buffered.
constexpr int kBlocksInFlight = 4;

using OutputStreamPtr = std::shared_ptr<arrow::io::OutputStream>;

// Destroying an open stream would commit the partial object, and on GCS so would aborting it.
void abandon_upload(OutputStreamPtr stream, bool is_s3) {
  if (is_s3 && stream->Abort().ok()) return;
  static std::mutex mutex;
  static auto* const leaked_streams = new std::vector<OutputStreamPtr>;
  const std::scoped_lock lock(mutex);
  leaked_streams->push_back(std::move(stream));
}

ObjectStore::Entry make_entry(const arrow::fs::FileInfo& info) {
  // S3 reports seconds for a single object, and some servers report a finer resolution in a
  // listing.
  const auto time = std::chrono::floor<std::chrono::seconds>(info.mtime());
  return {info.size(), time.time_since_epoch().count()};
}

class ArrowStore final : public ObjectStore, public std::enable_shared_from_this<ArrowStore> {
 public:
  explicit ArrowStore(BucketUrl url) : url_(std::move(url)) {}

  Listing list(const std::string& prefix, bool recursive) override {
    arrow::fs::FileSelector selector;
    selector.base_dir = get_path(prefix);
    selector.recursive = recursive;
    selector.allow_not_found = true;
    Listing listing;
    for (const auto& info : unwrap_result(get_client().GetFileInfo(selector), "list", prefix)) {
      if (info.IsFile())
        listing.emplace(info.path().substr(get_path("").size() + 1), make_entry(info));
    }
    if (listing.empty()) require_bucket();
    return listing;
  }

  std::optional<Entry> find(const std::string& key, const std::stop_token& stop) override {
    const RetryCancellationScope cancellation_scope(stop);
    const auto info = unwrap_result(get_client().GetFileInfo(get_path(key)), "find", key);
    if (info.IsFile()) return make_entry(info);
    if (!info.IsDirectory()) require_bucket();
    return std::nullopt;
  }

  std::optional<Content> open(const std::string& key, const std::stop_token& stop) override {
    const RetryCancellationScope cancellation_scope(stop);
    const auto opened = get_client().OpenInputFile(get_path(key));
    if (check_not_found(opened.status(), "read", key)) return std::nullopt;
    const auto& file = *opened;
    const int64_t size = unwrap_result(file->GetSize(), "read", key);
    const std::string version = read_version(*file, key);
    const auto next_block = [self = shared_from_this(), file, key, version, stop,
                             block = std::make_shared<std::shared_ptr<arrow::Buffer>>()] {
      block->reset();
      *block = self->read_block(*file, key, stop);
      // Each request to S3 gets the newest version. GCS serves all from the one that was opened.
      if ((*block)->size() == 0 && self->is_s3()) {
        const auto current = self->open(key, stop);
        if (!current || current->version != version) self->throw_object_changed(key);
      }
      return std::string_view(**block);
    };
    return Content{size, version, next_block};
  }

  void put(const std::string& key, int64_t size, const BlockReader& next_block) override {
    if (is_s3() && size > kMaxS3Upload) {
      throw UserError("cannot write {}: it has {}, and the limit is {}; write to a disk instead",
                      url_.format_name(key), format_bytes(size), format_bytes(kMaxS3Upload));
    }
    OutputStreamPtr stream =
        unwrap_result(get_client().OpenOutputStream(get_path(key)), "write", key);
    try {
      int block_count = 0;
      for (auto bytes = next_block(); !bytes.empty(); bytes = next_block()) {
        check_status(stream->Write(bytes), "write", key);
        if (++block_count % kBlocksInFlight == 0) check_status(stream->Flush(), "write", key);
      }
      check_status(stream->Flush(), "write", key);
    } catch (...) {
      abandon_upload(std::move(stream), is_s3());
      throw;
    }
    check_status(stream->Close(), "write", key);
  }

  bool copy(const std::string& from, const std::string& to) override {
    const auto content = open(from, {});
    if (!content) return false;
    if (is_s3() && content->size > kMaxS3Copy) {
      put(to, content->size, content->next_block);
    } else {
      check_status(get_client().CopyFile(get_path(from), get_path(to)), "write", to);
    }
    return true;
  }

  void remove(const std::string& key) override {
    check_not_found(get_client().DeleteFile(get_path(key)), "delete", key);
  }

  void remove_prefix(const std::string& prefix) override {
    if (is_s3()) {
      check_not_found(get_client().DeleteDir(get_path(prefix)), "delete", prefix);
    } else {
      for (const auto& [key, entry] : list(prefix, /*recursive=*/true)) remove(key);
    }
  }

 private:
  bool is_s3() const { return url_.scheme == "s3"; }

  std::string get_path(const std::string& key) const {
    return key.empty() ? url_.bucket : url_.bucket + "/" + key;
  }

  arrow::fs::FileSystem& get_client() {
    const std::scoped_lock lock(mutex_);
    if (!client_) client_ = make_client(url_);
    return *client_;
  }

  std::shared_ptr<arrow::Buffer> read_block(arrow::io::RandomAccessFile& file,
                                            const std::string& key, const std::stop_token& stop) {
    const RetryCancellationScope cancellation_scope(stop);
    return unwrap_result(file.Read(kObjectBlockSize), "read", key);
  }

  std::string read_version(arrow::io::RandomAccessFile& file, const std::string& key) {
    return unwrap_result(
        unwrap_result(file.ReadMetadata(), "read", key)->Get(is_s3() ? "ETag" : "generation"),
        "read", key);
  }

  [[noreturn]] void throw_object_changed(const std::string& key) const {
    throw UserError("{} changed while being read; run again once nothing writes to it",
                    url_.format_name(key));
  }

  // An account may have access to a bucket's objects but not to its metadata, so a failure of this
  // request is ignored.
  void require_bucket() {
    const auto info = get_client().GetFileInfo(url_.bucket);
    if (info.ok() && info->type() == arrow::fs::FileType::NotFound) {
      throw UserError("there is no bucket {}; check its name, or create it", url_.format_name(""));
    }
  }

  void check_status(const arrow::Status& status, std::string_view action, const std::string& key) {
    if (check_not_found(status, action, key)) throw_bucket_error(status, action, url_, key);
  }

  // Returns whether `status` reports a missing object. Throws for any other failure.
  bool check_not_found(const arrow::Status& status, std::string_view action,
                       const std::string& key) {
    if (status.ok()) return false;
    if (!is_missing(status)) throw_bucket_error(status, action, url_, key);
    require_bucket();
    return true;
  }

  template <typename T>
  T unwrap_result(arrow::Result<T> result, std::string_view action, const std::string& key) {
    check_status(result.status(), action, key);
    return std::move(result).ValueUnsafe();
  }

  const BucketUrl url_;
  std::mutex mutex_;
  std::shared_ptr<arrow::fs::FileSystem> client_;
};

}  // namespace

std::shared_ptr<ObjectStore> ObjectStore::make(const BucketUrl& url) {
  return std::make_shared<ArrowStore>(url);
}
#else
std::shared_ptr<ObjectStore> ObjectStore::make(const BucketUrl& url) {
  throw UserError("{}: this build does not support buckets; build it with TANDEM_ARROW=ON",
                  url.format_name(url.path));
}
#endif

}  // namespace tandem::io
