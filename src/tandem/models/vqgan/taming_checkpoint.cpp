// Reads the log directories of taming-transformers.
#include <yaml-cpp/yaml.h>

#include "tandem/core/error.h"
#include "tandem/models/vqgan/vqgan.h"

namespace tandem::models::vqgan {
namespace {

nlohmann::json read_taming_config(const io::Path& file) try {
  const YAML::Node root = YAML::Load(io::read_file(file, 1 << 20));
  if (!root.IsMap() || !root["model"]) return nullptr;
  const YAML::Node params = root["model"]["params"], ddconfig = params["ddconfig"];
  nlohmann::json config = {{"model_type", "vqgan"}};
  for (const char* key : {"embed_dim", "n_embed"}) config[key] = params[key].as<int64_t>();
  for (const char* key : {"resolution", "ch", "num_res_blocks", "z_channels"}) {
    config[key] = ddconfig[key].as<int64_t>();
  }
  for (const char* key : {"ch_mult", "attn_resolutions"}) {
    config[key] = ddconfig[key].as<std::vector<int64_t>>();
  }
  return config;
} catch (const YAML::Exception& error) {
  throw UserError("{} is not a taming-transformers VQGAN config: {}", file.string(), error.what());
}

}  // namespace

Config import_taming_checkpoint(const io::Path& checkpoint, NamedTensors& weights) {
  io::Path directory = absolute(checkpoint).parent_path();
  if (directory.filename() == "checkpoints") directory = directory.parent_path();
  std::optional<Config> config;
  for (const io::Path& file :
       io::list_files_with_extension({directory, directory / "configs"}, ".yaml")) {
    const nlohmann::json values = read_taming_config(file);
    if (values.is_null()) continue;
    if (config && config->values() != values) {
      throw UserError("{} contains the configs of several models; keep only {}'s",
                      directory.string(), checkpoint.filename().string());
    }
    config.emplace(values, file);
  }
  if (!config) throw UserError("{} has no .yaml config in its directory", checkpoint.string());
  std::erase_if(weights, [](const auto& entry) { return entry.first.starts_with("loss."); });
  config->set("gumbel", weights.contains("quantize.proj.weight"));
  return *config;
}

}  // namespace tandem::models::vqgan
