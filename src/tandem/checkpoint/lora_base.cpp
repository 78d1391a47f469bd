#include "tandem/checkpoint/lora_base.h"

#include <random>

namespace tandem::checkpoint {
namespace {

// A random name ensures that an adapter never finds another run's base at the path that it names.
std::string make_base_entry(Storage& storage) {
  if (storage.list_directories("checkpoints", kStateFile).empty()) {
    for (const std::string& unreferenced :
         storage.list_directories(kLoraBaseDirectory, kBaseManifestFile)) {
      if (unreferenced.starts_with('.')) continue;
      storage.remove(io::Path(kLoraBaseDirectory) / unreferenced, kBaseManifestFile);
    }
  }
  return std::format("{}/{:08x}", kLoraBaseDirectory, std::random_device()());
}

}  // namespace

LoraBase store_lora_base(Storage& storage, models::Model& model,
                         const tokenizer::Tokenizer& tokenizer,
                         const std::optional<AdapterBase>& external_base,
                         const std::string& reusable_entry, const distributed::DeviceMesh& mesh) {
  const distributed::ProcessGroup& world = mesh.world;
  // Rank 0 decides for all.
  const auto has_file = [&](const char* file) {
    const bool exists = world.is_root() && !reusable_entry.empty() &&
                        storage.contains(io::Path(reusable_entry) / file);
    return world.all_reduce_max(exists ? 1 : 0) > 0;
  };
  std::string entry = reusable_entry;
  if (!has_file(kBaseManifestFile)) {
    entry = world.broadcast(world.is_root() ? make_base_entry(storage) : "");
    ModelFiles files = gather_base(model, mesh);
    if (external_base) files.config_file.clear();
    const auto staging = storage.create_staging_directory(entry, kBaseManifestFile, world);
    const Checksums checksums =
        gather_checksums(write_model(*staging, files, tokenizer, world, kBaseManifestFile), world);
    if (world.is_root()) {
      write_manifest(staging->directory() / kBaseManifestFile, Format::kAdapter,
                     {{"files", checksums}});
      staging->commit(kBaseManifestFile);
    }
  } else if (!external_base && !has_file(kConfigFile)) {
    // The external base has disappeared since the run began.
    const ModelFiles files = gather_base(model, mesh);
    if (world.is_root()) {
      io::make_directories(storage.local_directory() / entry);
      io::write_file(storage.local_directory() / entry / kConfigFile,
                     files.config.values().dump(2) + "\n");
      storage.upload(io::Path(entry) / kConfigFile);
    }
  }
  const std::string name = storage.get_location(entry);
  return {entry, external_base.value_or(
                     AdapterBase{storage.is_remote() ? name : absolute(io::Path(name)).string()})};
}

}  // namespace tandem::checkpoint
