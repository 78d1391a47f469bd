#include "tandem/train/rank_consistency.h"

#include "tandem/core/error.h"

namespace tandem::train {

void validate_instruction_sets(const Recipe& recipe, const runtime::DeviceConfig& device_config,
                               const distributed::DeviceMesh& mesh) {
  if (mesh.world.size() == 1) return;
  if (device_config.device.is_cuda()) return;
  // Each rank computes the replicated (unsharded) weights independently, and the results must be
  // bit-identical.
  const std::string local_instruction_set = runtime::get_instruction_set(),
                    root_instruction_set = mesh.tensor.broadcast(local_instruction_set);
  if (const int64_t rank = mesh.world.all_reduce_max(
          local_instruction_set == root_instruction_set ? 0 : mesh.world.rank());
      rank > 0) {
    recipe.throw_config_error(
        std::format("rank {} uses a different instruction set than rank 0 of its tensor-parallel "
                    "group; all ranks in a group (parallel.tensor) need the same one",
                    rank));
  }
}

void validate_rank_consistency(RunFingerprint run_fingerprint, const data::PreparedData& data,
                               const distributed::ProcessGroup& world) {
  for (const auto& [name, set] : data.validation) {
    run_fingerprint["the validation set " + name] = set.dataset.get_fingerprint();
  }
  RunFingerprint root_fingerprint =
      nlohmann::json::parse(world.broadcast(nlohmann::json(run_fingerprint).dump()));
  // An entry that only one of the two has differs too.
  for (const auto& [name, value] : run_fingerprint) root_fingerprint.emplace(name, "unset");
  for (const auto& [name, value] : root_fingerprint) run_fingerprint.emplace(name, "unset");
  std::string difference;
  for (const auto& [name, value] : root_fingerprint) {
    if (run_fingerprint[name] == value) continue;
    difference = std::format("{} is {} on rank {}, but {} on rank 0", name, run_fingerprint[name],
                             world.rank(), value);
  }
  for (const std::string& rank_difference : world.all_gather(difference)) {
    if (!rank_difference.empty())
      throw UserError("{}; use the same files and settings on every host", rank_difference);
  }
}

}  // namespace tandem::train
