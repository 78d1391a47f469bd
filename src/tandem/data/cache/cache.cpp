#include "tandem/data/cache/cache.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <optional>

#include "tandem/core/error.h"
#include "tandem/data/cache/tokenize.h"
#include "tandem/data/readers/records.h"
#include "tandem/io/hash.h"

namespace tandem::data {
namespace {

namespace fs = std::filesystem;

// A hash of the files' `stat` metadata. Any edit changes a file's ctime, which, unlike its mtime,
// no program can set.
struct FileMetadata {
  std::string hash;
  // Whether another edit would get a later ctime, even with a coarse timestamp resolution.
  bool is_stable = true;
};

FileMetadata read_file_metadata(std::span<const Source> sources) {
  constexpr int kMinStableSeconds = 3;
  const std::time_t now = std::time(nullptr);
  FileMetadata metadata;
  io::Hash hash;
  for (const Source& source : sources) {
    struct stat file_stat = {};
    ::fstat(io::File(source.path, O_RDONLY).descriptor(), &file_stat);
    hash.add(std::format("{} {} {} {} {}.{} {}.{}\n", fs::absolute(source.path).string(),
                         file_stat.st_dev, file_stat.st_ino, file_stat.st_size,
                         file_stat.st_mtim.tv_sec, file_stat.st_mtim.tv_nsec,
                         file_stat.st_ctim.tv_sec, file_stat.st_ctim.tv_nsec));
    metadata.is_stable &= file_stat.st_ctim.tv_sec + kMinStableSeconds < now;
  }
  metadata.hash = hash.to_hex();
  return metadata;
}

// Hashes the files' raw bytes. Uses `read` rather than `mmap`, in case a file is truncated
// concurrently.
std::string hash_content(std::span<const Source> sources) {
  io::Hash combined_hash;
  std::string block(1 << 16, '\0');
  for (const Source& source : sources) {
    io::Hash file_hash;
    std::ifstream file(source.path, std::ios::binary);
    do {
      file.read(block.data(), std::ssize(block));
      file_hash.add(std::string_view(block).substr(0, file.gcount()));
    } while (file);
    if (!file.eof()) throw std::runtime_error("cannot read " + source.path.string());
    combined_hash.add(file_hash.to_hex());
  }
  return combined_hash.to_hex();
}

std::string compute_store_name(const std::string& content_hash, std::span<const Source> sources,
                               const DataOptions& options, const TokenizerCallbacks& tokenizer) {
  io::Hash hash;
  hash.add(std::format("{} {} {} {} {} {}", kStoreVersion, content_hash, tokenizer.fingerprint,
                       tokenizer.eos_token_id, tokenizer.vocab_size,
                       options.parse_special_tokens == true));
  const auto add_setting = [&](const auto& kind, const std::string& setting) {
    hash.add(std::format("\n{} {} {}", kind, setting.size(), setting));
  };
  for (const Source& source : sources) {
    add_setting(static_cast<int>(source.format),
                source.format == Format::kText ? options.separator : options.field);
  }
  if (reads_records(options.objective)) {
    add_setting(static_cast<int>(options.story), get_objective_name(options.objective));
    for (const Field& field : get_record_fields(options)) add_setting(field.option, field.name);
  }
  if (!options.is_legacy()) {
    add_setting(kDataVersion,
                std::format("{} {} {}", options.parse_special_tokens.has_value(),
                            options.input_field.has_value(), options.target_field.value_or("")));
    for (const std::string& name : options.ignore_fields) add_setting("data.ignore_fields", name);
  }
  if (options.image.token_count > 0)
    add_setting(options.image.token_count, std::to_string(options.image.vocab_size));
  return hash.to_hex() + ".tokens";
}

void validate_same_store_name(const std::string& name, const Source& first_source,
                              const distributed::ProcessGroup& group) {
  const std::vector<std::string> names = distributed::all_gather_checked(group, name);
  const auto mismatch =
      std::ranges::find_if(names, [&](const auto& rank_name) { return rank_name != names[0]; });
  if (mismatch == names.end()) return;
  throw UserError(
      "ranks 0 and {} differ in their tokenizer, or in {} or a file after it; use the same files "
      "on every host",
      mismatch - names.begin(), first_source.name());
}

}  // namespace

std::shared_ptr<const TokenStore> get_or_build_store(std::span<const Source> sources,
                                                     const DataOptions& options,
                                                     const TokenizerCallbacks& tokenizer,
                                                     const distributed::ProcessGroup& group) {
  const io::Path cache_directory = io::get_cache_directory("tokens");
  const FileMetadata metadata = read_file_metadata(sources);
  const auto check_unchanged = [&] {
    if (read_file_metadata(sources).hash == metadata.hash) return;
    throw UserError("{}{} changed while being read; run again once nothing writes to the data",
                    sources[0].name(), sources.size() > 1 ? " or a file after it" : "");
  };

  // Caching the content hash by the metadata hash avoids reading a large corpus at every start.
  const io::Path content_hash_path = cache_directory / (metadata.hash + ".content");
  std::string content_hash = fs::exists(content_hash_path) ? io::read_file(content_hash_path) : "";
  if (content_hash.size() != metadata.hash.size()) {
    content_hash = hash_content(sources);
    check_unchanged();
    if (metadata.is_stable) io::write_file(content_hash_path, content_hash);
  }

  const io::Path path =
      cache_directory / compute_store_name(content_hash, sources, options, tokenizer);
  validate_same_store_name(path.filename(), sources[0], group);

  std::shared_ptr<const TokenStore> store;
  const auto build_store = [&](bool is_writer) {
    std::optional<TokenStoreWriter> writer;
    if (is_writer) {
      if (fs::exists(path)) spdlog::warn("{} is corrupt; rebuilding it", path.string());
      writer.emplace(path, std::max<int64_t>(tokenizer.vocab_size, options.image.vocab_size));
    }
    const int64_t empty_document_count =
        tokenize(sources, options, tokenizer, group, writer ? &*writer : nullptr);
    check_unchanged();
    // Barrier: the store also has tokens from the other ranks' files, so their checks must pass
    // too.
    distributed::all_gather_checked(group, "");
    if (!writer) return;
    writer->finish(empty_document_count);
    store = TokenStore::open(path);
    if (!store) throw std::runtime_error(path.string() + " failed validation after it was written");
  };

  // A rank blocks on a lock only while no rank of its group holds one, so two groups that each
  // locked some of the caches cannot deadlock.
  for (;;) {
    if (!store) store = TokenStore::open(path);
    std::optional<io::File> lock;
    if (!store) lock.emplace(path.native() + ".lock", O_RDWR | O_CREAT);
    const bool is_locked = lock && lock->lock(/*wait=*/false);
    if (is_locked) store = TokenStore::open(path);
    if (store) lock.reset();

    const auto states = distributed::all_gather_checked(group, store       ? "has"
                                                               : is_locked ? "writes"
                                                                           : "lacks");
    if (std::ranges::count(states, "has") == group.size()) return store;
    if (std::ranges::contains(states, "writes")) {
      build_store(is_locked && !store);
    } else if (lock) {
      spdlog::info("Waiting for another process to tokenize the same data");
      lock->lock(/*wait=*/true);
    }
    lock.reset();
    distributed::all_gather_checked(group, "");
  }
}

}  // namespace tandem::data
