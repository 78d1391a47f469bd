// Finds the files that contain a model's weights, in transformers' order of preference.
#include <algorithm>
#include <vector>

#include <nlohmann/json.hpp>

#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/core/error.h"

namespace tandem::checkpoint {
namespace {

using TensorFileReader = TensorMap (*)(const io::Path&);

// The index maps each tensor to its shard: {"weight_map": {"TENSOR": "FILE"}}.
TensorMap read_shards(const io::Repository& repository, const io::Path& index_path,
                      TensorFileReader read) {
  nlohmann::json index = io::read_json(index_path);
  if (!index.is_object() || !index["weight_map"].is_object()) {
    throw UserError("{} has no weight_map; download or save the model again", index_path.string());
  }
  std::map<std::string, std::vector<std::string>> names_by_shard;
  for (const auto& item : index["weight_map"].items()) {
    if (!item.value().is_string()) {
      throw UserError("{} has no file name for {}; download or save the model again",
                      index_path.string(), item.key());
    }
    names_by_shard[item.value()].push_back(item.key());
  }

  TensorMap tensors;
  for (const auto& [file, names] : names_by_shard) {
    TensorMap shard = read(repository.get(file));
    for (const std::string& name : names) {
      if (!tensors.insert(shard.extract(name)).inserted) {
        throw UserError("{} puts {} in {}, which lacks it; download or save the model again",
                        index_path.string(), name, file);
      }
    }
  }
  return tensors;
}

const std::pair<std::string, TensorFileReader> kWeightFiles[] = {
    {"model.safetensors", read_safetensors}, {"pytorch_model.bin", read_torch_file}};

}  // namespace

bool has_weights(const io::Repository& repository) {
  return std::ranges::any_of(kWeightFiles, [&](const auto& entry) {
    return repository.find(entry.first) || repository.find(entry.first + ".index.json");
  });
}

TensorMap read_weights(const io::Repository& repository) {
  for (const auto& [file, read] : kWeightFiles) {
    if (const auto path = repository.find(file)) return read(*path);
    if (const auto index = repository.find(file + ".index.json")) {
      return read_shards(repository, *index, read);
    }
  }
  throw repository.make_not_found_error("model.safetensors or pytorch_model.bin, sharded or not");
}

}  // namespace tandem::checkpoint
