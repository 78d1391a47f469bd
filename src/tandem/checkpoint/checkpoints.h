// A run's checkpoints. Each is a Hugging Face model or a PEFT adapter, plus the optimizer state and
// state.json. None depends on the run's parallel layout.
#pragma once

#include <future>
#include <optional>

#include "tandem/checkpoint/lora_base.h"
#include "tandem/optim/optimizer.h"

namespace tandem::checkpoint {

struct CheckpointOptions {
  int64_t every = 500;
  int64_t keep_last = 3;
  int64_t keep_every = 0;
  bool keep_best = true;
  io::CheckpointChoice export_choice = io::CheckpointChoice::kAuto;

  void register_options(Options& options);
};

struct Checkpoint {
  io::Path directory;    // a local path
  nlohmann::json state;  // as passed to `save`
};

// Returns the run's latest valid checkpoint, as found by rank 0. Later corrupt ones are logged and
// renamed, never removed. Throws UserError if there are checkpoints and all are corrupt.
std::optional<Checkpoint> find_latest_checkpoint(Storage& storage,
                                                 const distributed::ProcessGroup& world);

// Returns the verified checkpoint of `step`, or nullopt if it is absent. Collective: all ranks must
// call.
std::optional<Checkpoint> find_checkpoint_at_step(const Storage& storage, int64_t step,
                                                  const distributed::ProcessGroup& world);

// Opens the latest checkpoint in `storage`, or `storage` itself if it is a checkpoint directory.
// Modifies nothing. Throws UserError if the checkpoint is corrupt.
Checkpoint open_checkpoint(const Storage& storage);

// Loads only the optimizer state. The weights are loaded like those of any model directory.
void restore_optimizer(const Checkpoint& checkpoint, optim::Stateful& optimizer);

// Each rank writes a shard of the tensors. Collective: all ranks must make the same calls.
class CheckpointWriter {
 public:
  CheckpointWriter(Storage& storage, const distributed::DeviceMesh& mesh,
                   const CheckpointOptions& options, models::Model& model,
                   const optim::Stateful& optimizer, const tokenizer::Tokenizer& tokenizer,
                   LoraBase lora_base);

  struct SaveRequest {
    int64_t step;
    nlohmann::json state;
    std::optional<int64_t> best_step;
    // Whether to return after copying the buffers, rather than after they are written to disk.
    bool is_async;
  };
  // Saves a checkpoint, unless that step is already stored, and then applies the retention policy.
  void save(const SaveRequest& request);

  // Both rethrow the background writer's exception; `poll` does not block on it.
  void wait();
  void poll();

 private:
  struct SaveJob {
    SaveRequest request;
    ModelFiles model;
    optim::Stateful::State optimizer_state;
    std::shared_ptr<StagingDirectory> staging;
  };

  Checksums write(const SaveJob& job) const;
  void commit(const SaveRequest& request, StagingDirectory& staging,
              const Checksums& local_checksums) const;
  void apply_retention_policy(std::optional<int64_t> best_step) const;

  Storage& storage_;
  distributed::DeviceMesh mesh_;
  CheckpointOptions options_;
  models::Model& model_;
  const optim::Stateful& optimizer_;
  const tokenizer::Tokenizer& tokenizer_;
  LoraBase lora_base_;
  // Its result is the remaining work, which must run on the main thread.
  std::future<std::function<void()>> background_write_;
};

}  // namespace tandem::checkpoint
