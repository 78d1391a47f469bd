#include "tandem/data/cache/token_store.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

namespace tandem::data {
namespace {

// Up to this size, opening a store verifies its content hash; above it, only its layout.
constexpr int64_t kMaxVerifiedSize = int64_t{1} << 30;

template <typename T>
std::string_view as_bytes(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::string combine_hashes(const io::Hash& tokens_hash, const io::Hash& ends_hash) {
  return io::Hash().add(tokens_hash.to_hex()).add(ends_hash.to_hex()).to_hex();
}

// Hashes a prefix of a mapped file, and releases its pages so that they do not stay resident.
io::Hash hash_and_release(std::string_view bytes) {
  constexpr size_t kHashBlockSize = 4 << 20;
  io::Hash hash;
  for (size_t offset = 0; offset < bytes.size(); offset += kHashBlockSize) {
    const std::string_view block = bytes.substr(offset, kHashBlockSize);
    hash.add(block);
    ::madvise(const_cast<char*>(block.data()), block.size(), MADV_DONTNEED);
  }
  return hash;
}

}  // namespace

std::shared_ptr<const TokenStore> TokenStore::open(const io::Path& path) {
  if (!std::filesystem::exists(path)) return nullptr;
  TokenStore store(path);
  return store.read_trailer() ? std::make_shared<const TokenStore>(std::move(store)) : nullptr;
}

bool TokenStore::read_trailer() {
  const std::string_view bytes = file_.bytes();
  const int64_t size = std::ssize(bytes) - int64_t{sizeof trailer_};
  if (size < 0) return false;
  std::memcpy(&trailer_, &bytes[size], sizeof trailer_);
  const auto is_in_range = [&](int64_t count) { return count >= 0 && count <= size; };
  if (!std::ranges::equal(trailer_.format, Trailer().format) || trailer_.version != kStoreVersion ||
      (trailer_.token_size != 2 && trailer_.token_size != 4) ||
      !is_in_range(trailer_.token_count) || !is_in_range(trailer_.document_count) ||
      trailer_.get_ends_offset() + 8 * trailer_.document_count != size) {
    return false;
  }
  const auto ends = document_ends();
  if (!std::ranges::is_sorted(ends) || (!ends.empty() && ends.front() < 0) ||
      (ends.empty() ? 0 : ends.back()) != trailer_.token_count) {
    return false;
  }
  if (size > kMaxVerifiedSize) return true;
  return fingerprint() ==
         combine_hashes(
             hash_and_release(bytes.substr(0, trailer_.token_count * trailer_.token_size)),
             io::Hash().add(bytes.substr(trailer_.get_ends_offset(), 8 * trailer_.document_count)));
}

std::span<const int64_t> TokenStore::document_ends() const {
  return {reinterpret_cast<const int64_t*>(&file_.bytes()[trailer_.get_ends_offset()]),
          static_cast<size_t>(trailer_.document_count)};
}

std::string TokenStore::fingerprint() const {
  return {trailer_.fingerprint, sizeof trailer_.fingerprint};
}

void TokenStore::append_tokens(int64_t begin, int64_t count, std::vector<int32_t>& ids) const {
  const auto append = [&](const auto* stored_ids) {
    ids.insert(ids.end(), stored_ids + begin, stored_ids + begin + count);
  };
  if (trailer_.token_size == 2) {
    append(reinterpret_cast<const uint16_t*>(file_.bytes().data()));
  } else {
    append(reinterpret_cast<const int32_t*>(file_.bytes().data()));
  }
}

TokenStoreWriter::TokenStoreWriter(io::Path path, int32_t vocab_size)
    : path_(std::move(path)),
      tokens_path_(path_.native() + ".partial"),
      ends_path_(path_.native() + ".ends.partial"),
      tokens_file_(io::File::create(tokens_path_)),
      ends_file_(io::File::create(ends_path_)),
      trailer_{.token_size = vocab_size <= 1 << 16 ? 2 : 4} {}

TokenStoreWriter::~TokenStoreWriter() {
  std::error_code ignored;
  std::filesystem::remove(tokens_path_, ignored);
  std::filesystem::remove(ends_path_, ignored);
}

void TokenStoreWriter::append(std::span<const int32_t> ids, std::span<const int64_t> ends) {
  const auto write = [](const auto& values, io::File& file, io::Hash& hash) {
    file.write(as_bytes(values));
    hash.add(as_bytes(values));
  };
  if (trailer_.token_size == 2) {
    write(std::vector<uint16_t>(ids.begin(), ids.end()), tokens_file_, tokens_hash_);
  } else {
    write(std::vector<int32_t>(ids.begin(), ids.end()), tokens_file_, tokens_hash_);
  }
  std::vector<int64_t> stored_ends(ends.begin(), ends.end());
  for (int64_t& end : stored_ends) end += trailer_.token_count;
  write(stored_ends, ends_file_, ends_hash_);
  trailer_.token_count += std::ssize(ids);
  trailer_.document_count += std::ssize(ends);
}

void TokenStoreWriter::finish(int64_t empty_document_count) {
  trailer_.empty_document_count = empty_document_count;
  combine_hashes(tokens_hash_, ends_hash_).copy(trailer_.fingerprint, sizeof trailer_.fingerprint);

  const int64_t padding = trailer_.get_ends_offset() - trailer_.token_count * trailer_.token_size;
  tokens_file_.write(std::string(padding, '\0'));
  tokens_file_.write(io::MappedFile(ends_path_).bytes());
  tokens_file_.write({reinterpret_cast<const char*>(&trailer_), sizeof trailer_});
  tokens_file_.sync();
  io::rename_durably(tokens_path_, path_);
}

}  // namespace tandem::data
