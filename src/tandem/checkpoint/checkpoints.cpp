#include "tandem/checkpoint/checkpoints.h"

#include <spdlog/spdlog.h>

#include <ranges>

#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::checkpoint {
namespace {

constexpr auto kOptimizerStem = "optimizer";

// Sorted by step, regardless of file timestamps.
std::map<int64_t, io::Path> list_checkpoints(const Storage& storage) {
  std::map<int64_t, io::Path> found;
  for (const std::string& name : storage.list_directories("checkpoints", kStateFile)) {
    if (const auto step = io::parse_checkpoint_step(name)) {
      found[*step] = io::get_checkpoint_entry(*step);
    }
  }
  return found;
}

// Returns the local directory of a verified checkpoint, from which its base can be found.
io::Path fetch_with_base(const Storage& storage, const io::Path& entry) {
  io::Path directory = storage.fetch(entry, kStateFile);
  if (!storage.is_remote()) return directory;
  const std::string base = io::read_json(directory / kStateFile).value("base", "");
  if (base.empty()) return directory;
  io::make_directories((directory / base).parent_path());
  std::error_code ignored_error;
  std::filesystem::create_directory_symlink(absolute(storage.fetch(base, kBaseManifestFile)),
                                            directory / base, ignored_error);
  return directory;
}

Checkpoint open_entry(const Storage& storage, const io::Path& entry) {
  const auto [manifest, error] = verify_manifest(storage.fetch(entry, kStateFile), kStateFile);
  if (error) {
    throw UserError(
        "{} is not a complete checkpoint: {}. Name a run's directory or a checkpoints/step-N in "
        "it; to load only the weights, use model.from",
        storage.get_location(entry), *error);
  }
  Checkpoint checkpoint{fetch_with_base(storage, entry), manifest.at("state")};
  verify_base_directory(io::Repository(checkpoint.directory));
  return checkpoint;
}

// Returns the entry and state of the latest valid checkpoint, or null if there are no checkpoints.
nlohmann::json find_latest_valid(Storage& storage) {
  const auto checkpoints = list_checkpoints(storage);
  std::vector<io::Path> corrupt_entries;
  std::vector<std::string> errors;
  for (const io::Path& entry : checkpoints | std::views::values | std::views::reverse) {
    const auto [manifest, error] = verify_manifest(storage.fetch(entry, kStateFile), kStateFile);
    if (error) {
      storage.release_fetched();
      corrupt_entries.push_back(entry);
      errors.push_back(std::format("{} is corrupt: {}", storage.get_location(entry), *error));
      continue;
    }
    for (size_t i = 0; i < corrupt_entries.size(); ++i) {
      const io::Path renamed_entry =
          storage.find_unused_entry(corrupt_entries[i].string() + ".damaged-");
      storage.rename(corrupt_entries[i], renamed_entry);
      spdlog::warn("{}; kept as {}", errors[i], renamed_entry.filename().string());
    }
    verify_base_directory(io::Repository(fetch_with_base(storage, entry)));
    return {{"entry", entry.string()}, {"state", manifest.at("state")}};
  }
  if (corrupt_entries.empty()) return nullptr;
  throw UserError("{}. Restore a checkpoint from a copy, or start over with --restart",
                  join(errors, "; "));
}

}  // namespace

void CheckpointOptions::register_options(Options& options) {
  options
      .add("checkpoint.every", every,
           "Optimizer steps between checkpoints; 0 saves only at the end.")
      .at_least(0)
      .allow_change_on_resume();
  options.add("checkpoint.keep_last", keep_last, "The number of most recent checkpoints to keep.")
      .at_least(1)
      .allow_change_on_resume();
  options
      .add("checkpoint.keep_every", keep_every,
           "Also save and keep each step that is a multiple of this; 0 for none.")
      .at_least(0)
      .allow_change_on_resume();
  options
      .add("checkpoint.keep_best", keep_best,
           "Also save and keep the step with the best validation metric, linked as `best`.")
      .allow_change_on_resume();
  using enum io::CheckpointChoice;
  options
      .add_choice("checkpoint.export", export_choice,
                  {{"auto", kAuto}, {"best", kBest}, {"last", kLast}},
                  "The step to export to `model/` and `adapter/`. Auto: the best after early "
                  "stopping, else the last.")
      .allow_change_on_resume();
}

std::optional<Checkpoint> find_latest_checkpoint(Storage& storage,
                                                 const distributed::ProcessGroup& world) {
  const auto found = nlohmann::json::parse(
      world.broadcast(world.is_root() ? find_latest_valid(storage).dump() : ""));
  if (found.is_null()) return std::nullopt;
  return Checkpoint{fetch_with_base(storage, found["entry"].get<std::string>()), found["state"]};
}

std::optional<Checkpoint> find_checkpoint_at_step(const Storage& storage, int64_t step,
                                                  const distributed::ProcessGroup& world) {
  if (world.all_reduce_max(world.is_root() && list_checkpoints(storage).contains(step) ? 1 : 0) ==
      0)
    return std::nullopt;
  return open_entry(storage, io::get_checkpoint_entry(step));
}

Checkpoint open_checkpoint(const Storage& storage) {
  const auto checkpoints = list_checkpoints(storage);
  return open_entry(storage, checkpoints.empty() ? "" : checkpoints.rbegin()->second);
}

void restore_optimizer(const Checkpoint& checkpoint, optim::Stateful& optimizer) {
  TensorMap saved;
  const nlohmann::json files = io::read_json(checkpoint.directory / kStateFile).at("files");
  for (const auto& [name, unused] : files.items()) {
    if (name.starts_with(kOptimizerStem))
      saved.merge(read_safetensors(checkpoint.directory / name));
  }
  optimizer.restore([&](const std::string& name, at::IntArrayRef shape, c10::ScalarType type) {
    const auto found = saved.find(name);
    if (found == saved.end() || found->second.sizes() != shape || found->second.dtype() != type) {
      throw UserError(
          "{}: the stored {} does not fit this model and optimizer; start a new run from it with "
          "start.from and start.reset=optimizer, or start over with --restart",
          checkpoint.directory.string(), name);
    }
    return found->second;
  });
}

CheckpointWriter::CheckpointWriter(Storage& storage, const distributed::DeviceMesh& mesh,
                                   const CheckpointOptions& options, models::Model& model,
                                   const optim::Stateful& optimizer,
                                   const tokenizer::Tokenizer& tokenizer, LoraBase lora_base)
    : storage_(storage),
      mesh_(mesh),
      options_(options),
      model_(model),
      optimizer_(optimizer),
      tokenizer_(tokenizer),
      lora_base_(std::move(lora_base)) {}

void CheckpointWriter::save(const SaveRequest& request) {
  wait();
  const distributed::ProcessGroup& world = mesh_.world;
  if (world.all_reduce_max(
          world.is_root() && list_checkpoints(storage_).contains(request.step) ? 1 : 0) > 0) {
    if (world.is_root()) apply_retention_policy(request.best_step);
    return;
  }
  SaveJob job{
      request, gather_checkpoint(model_, mesh_, lora_base_.adapter_base), optimizer_.get_state(),
      storage_.create_staging_directory(io::get_checkpoint_entry(request.step), kStateFile, world)};
  if (!request.is_async) return commit(request, *job.staging, write(job));

  const auto copy_to_host = [](const at::Tensor& x) {
    return x.to(x.options().device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
  };
  for (auto* tensors : {&job.model.tensors, &job.model.adapter.tensors}) {
    for (auto& [name, tensor] : *tensors) {
      if (job.model.frozen_names.contains(name)) continue;
      tensor = LazyTensor::from_tensor(copy_to_host(tensor.compute()));
    }
  }
  for (auto& [name, tensor] : job.optimizer_state) tensor = copy_to_host(tensor);
  background_write_ = std::async(std::launch::async, [this, job = std::move(job)]() mutable {
    runtime::disable_intra_op_parallelism();
    // Moved from, so that the copies are freed when the writing ends.
    const SaveJob local_job = std::move(job);
    std::function<void()> finalize = [this, request = local_job.request,
                                      staging = local_job.staging, files = write(local_job)] {
      commit(request, *staging, files);
    };
    // Only the main thread may call collectives.
    if (mesh_.world.size() == 1) std::exchange(finalize, [] {})();
    return finalize;
  });
}

void CheckpointWriter::wait() {
  if (background_write_.valid()) background_write_.get()();
}

void CheckpointWriter::poll() {
  if (!background_write_.valid()) return;
  const bool is_busy =
      background_write_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  if (mesh_.world.all_reduce_max(is_busy ? 1 : 0) == 0) wait();
}

Checksums CheckpointWriter::write(const SaveJob& job) const {
  Checksums files = write_model(*job.staging, job.model, tokenizer_, mesh_.world, kStateFile);
  if (job.optimizer_state.empty()) return files;
  const std::string name = get_shard_file_name(kOptimizerStem, mesh_.world);
  files[name] = write_safetensors(job.staging->directory() / name, job.optimizer_state);
  job.staging->add_file(name);
  return files;
}

void CheckpointWriter::commit(const SaveRequest& request, StagingDirectory& staging,
                              const Checksums& local_checksums) const {
  nlohmann::json manifest = {{"state", request.state},
                             {"files", gather_checksums(local_checksums, mesh_.world)}};
  if (!mesh_.world.is_root()) return;
  Format format = mesh_.world.size() > 1 ? Format::kSharded : Format::kSingleFile;
  if (!lora_base_.entry.empty()) {
    format = Format::kAdapter;
    manifest["base"] = lora_base_.entry;
  }
  write_manifest(staging.directory() / kStateFile, format, std::move(manifest));
  staging.commit(kStateFile);
  apply_retention_policy(request.best_step);
}

void CheckpointWriter::apply_retention_policy(std::optional<int64_t> best_step) const {
  const auto checkpoints = list_checkpoints(storage_);
  if (best_step && checkpoints.contains(*best_step))
    storage_.create_link("best", io::get_checkpoint_entry(*best_step));
  for (const auto& [step, entry] :
       checkpoints | std::views::reverse | std::views::drop(options_.keep_last)) {
    if (step == best_step || (options_.keep_every > 0 && step % options_.keep_every == 0)) continue;
    storage_.remove(entry, kStateFile);
  }
}

}  // namespace tandem::checkpoint
