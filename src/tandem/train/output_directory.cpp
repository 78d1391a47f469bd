#include "tandem/train/output_directory.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <random>

#include "tandem/core/error.h"
#include "tandem/logging/files.h"

namespace tandem::train {
namespace {

// Copies of a run often lose the hidden lock file.
bool contains_run(const checkpoint::Storage& storage) {
  if (!storage.is_remote()) return io::is_run_directory(storage.local_directory());
  return storage.contains(io::kRunLockFile) ||
         !storage.list_directories("checkpoints", "state.json").empty();
}

// Other programs would load such a directory as that model, and not as the one that the run trains.
void validate_contains_no_model(const checkpoint::Storage& storage) {
  for (const char* file : {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                           "pytorch_model.bin.index.json", "adapter_config.json"}) {
    if (!storage.contains(file)) continue;
    throw UserError("output is {}, which contains a model ({}); choose another directory",
                    storage.get_location(""), file);
  }
}

}  // namespace

OutputDirectory::OutputDirectory(const std::string& location,
                                 const distributed::ProcessGroup& world)
    : world_(world), storage_(checkpoint::open_storage(location, world.rank())) {
  const io::Path path = storage_->local_directory();
  if (storage_->is_remote()) io::make_directories(path);
  if (world.is_root() && exists(path)) {
    if (!is_directory(path)) throw UserError("output is {}, which is a file", path.string());
    storage_->lock();
    is_locked_ = true;
    if (!contains_run(*storage_)) {
      if (const Strings files = list_run_files(); !files.empty()) {
        throw UserError("output is {}, where a run would overwrite {}; choose another directory",
                        storage_->get_location(""), storage_->get_location(files[0]));
      }
      validate_contains_no_model(*storage_);
    }
  }
  validate_shared_access(is_locked_);
}

// The checkpoints are listed last, so that a partially moved run still resumes.
Strings OutputDirectory::list_run_files() const {
  const auto names = io::get_run_entry_names();
  Strings files(names.begin(), names.end());
  std::erase_if(files, [&](const std::string& file) { return !storage_->contains(file); });
  return files;
}

void OutputDirectory::create(const std::string& recipe, bool restart) {
  const bool is_new = world_.is_root() && !is_locked_;
  if (is_new) {
    io::make_directories(storage_->local_directory());
    storage_->lock();
    if (!list_run_files().empty()) {
      throw UserError("another run has just used {}; run the command again",
                      storage_->get_location(""));
    }
  }
  validate_shared_access(is_new);
  storage_->begin_writing();
  if (!world_.is_root()) return;
  if (const Strings files = restart ? list_run_files() : Strings(); !files.empty()) {
    const io::Path backup_directory = storage_->find_unused_entry("previous-");
    for (const std::string& file : files) storage_->rename(file, backup_directory / file);
    spdlog::info("moved the previous run to {}", storage_->get_location(backup_directory));
  }
  storage_->download(logging::kLogFiles);
  io::write_file(storage_->local_directory() / logging::kRecipeFile, recipe);
  storage_->upload(logging::kRecipeFile);
}

// Checks that every rank sees the directory. Only rank 0 passes `exists` as true. The marker file
// has a random name, so that no network file system has cached it as absent.
void OutputDirectory::validate_shared_access(bool exists) const {
  if (world_.size() == 1 || storage_->is_remote()) return;
  const std::string marker_name = exists ? std::format(".tandem-{:x}", std::random_device()()) : "";
  if (exists) io::write_file(storage_->local_directory() / marker_name, "");
  const std::string name = world_.broadcast(marker_name);
  if (name.empty()) return;
  const int64_t failing_rank = world_.all_reduce_max(storage_->contains(name) ? 0 : world_.rank());
  if (exists) std::filesystem::remove(storage_->local_directory() / name);
  if (failing_rank == 0) return;
  throw UserError(
      "rank {} does not see the directory {} that rank 0 does; put the output on a disk that all "
      "hosts share, or in a bucket (s3:// or gs://)",
      failing_rank, storage_->get_location(""));
}

}  // namespace tandem::train
