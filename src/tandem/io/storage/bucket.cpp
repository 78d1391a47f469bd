#include "tandem/io/storage/bucket.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/decompressing_reader.h"
#include "tandem/io/http/download.h"
#include "tandem/io/progress_counter.h"
#include "tandem/io/storage/object_store.h"

namespace tandem::io {
namespace {

constexpr int64_t kMaxReadSize = int64_t{256} << 20;

}  // namespace

Bucket::Bucket(const std::string& url) {
  const BucketUrl bucket_url(url);
  url_ = bucket_url.format_name(bucket_url.path);
  prefix_ = bucket_url.path;
  store_ = ObjectStore::make(bucket_url);
}

std::string Bucket::get_full_key(const std::string& key) const {
  std::string path = prefix_.empty() ? key : prefix_ + "/" + key;
  return path.erase(path.find_last_not_of('/') + 1);
}

std::map<std::string, int64_t> Bucket::list(const std::string& prefix) const {
  const std::string full_prefix = get_full_key(prefix);
  std::map<std::string, int64_t> sizes;
  for (const auto& [key, entry] : store_->list(full_prefix, /*recursive=*/true)) {
    sizes.emplace(key.substr(full_prefix.empty() ? 0 : full_prefix.size() + 1), entry.size);
  }
  return sizes;
}

void Bucket::upload(const Path& file, const std::string& key) const {
  DecompressingReader input(file, Compression::kNone);
  const auto size = static_cast<int64_t>(std::filesystem::file_size(file));
  std::string block;
  store_->put(get_full_key(key), size, [&, remaining_bytes = size]() mutable -> std::string_view {
    const auto block_size = static_cast<size_t>(std::min(remaining_bytes, kObjectBlockSize));
    block.clear();
    if (input.append_to(block, block_size) != block_size) {
      throw std::runtime_error(file.string() + " was truncated while being uploaded");
    }
    remaining_bytes -= std::ssize(block);
    report_progress();
    return block;
  });
}

void Bucket::write(const std::string& key, std::string_view bytes) const {
  store_->put(get_full_key(key), std::ssize(bytes), [&] {
    const std::string_view block = bytes.substr(0, kObjectBlockSize);
    bytes.remove_prefix(block.size());
    return block;
  });
}

void Bucket::copy(const std::string& from, const std::string& to) const {
  if (!store_->copy(get_full_key(from), get_full_key(to))) {
    throw UserError("cannot copy {}/{}: there is no such object", url_, from);
  }
}

void Bucket::download(const std::string& key, const Path& file) const {
  const auto content = store_->open(get_full_key(key), {});
  if (!content) throw UserError("cannot download {}/{}: there is no such object", url_, key);
  if (file.has_parent_path()) make_directories(file.parent_path());
  download_blocks(content->next_block, url_ + "/" + key, content->size,
                  std::format("{}.{}.partial", file.string(), ::gettid()), file);
}

std::optional<std::string> Bucket::read(const std::string& key) const {
  const auto content = store_->open(get_full_key(key), {});
  if (!content) return std::nullopt;
  if (content->size > kMaxReadSize) {
    throw UserError("{}/{} is over {}, the limit for a file of its kind; is it the right file?",
                    url_, key, format_bytes(kMaxReadSize));
  }
  std::string bytes;
  for (auto block = content->next_block(); !block.empty(); block = content->next_block())
    bytes += block;
  return bytes;
}

void Bucket::remove(const std::string& key) const { store_->remove(get_full_key(key)); }

void Bucket::remove_prefix(const std::string& prefix) const {
  store_->remove_prefix(get_full_key(prefix));
}

}  // namespace tandem::io
