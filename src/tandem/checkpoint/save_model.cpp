#include "tandem/checkpoint/save_model.h"

#include <ranges>

#include "tandem/core/error.h"
#include "tandem/io/hash.h"
#include "tandem/models/image_model.h"
#include "tandem/models/interchange.h"
#include "tandem/ops/parallel/partitioning.h"

namespace tandem::checkpoint {
namespace {

using at::Tensor;

// This rank's shard of one part of a parameter, with its adapter merged.
Tensor merge_adapter(const ops::Parameter& parameter, int64_t fused_index) {
  Tensor values = parameter.values().chunk(parameter.spec().fused_count)[fused_index];
  if (parameter.adapters.empty() || parameter.adapters[fused_index].down == nullptr) return values;
  const auto& [down, up, scale] = parameter.adapters[fused_index];
  return values.to(parameter.compute().device(), at::kFloat, /*non_blocking=*/false, /*copy=*/true)
      .addmm_(up->master(), down->master(), 1, scale);
}

// In float32, since one rank's shard may have another dtype than another's.
Tensor get_shard(const ops::Parameter& parameter, bool merge_adapters) {
  Tensor shard = parameter.values().to(parameter.compute().device(), at::kFloat,
                                       /*non_blocking=*/false, /*copy=*/merge_adapters);
  for (int64_t fused_index = 0; merge_adapters && fused_index < std::ssize(parameter.adapters);
       ++fused_index) {
    shard.chunk(parameter.spec().fused_count)[fused_index].copy_(
        merge_adapter(parameter, fused_index));
  }
  return shard;
}

ModelFiles make_files(const models::Model& model) {
  const auto* generator = models::find_interface<models::ImageGenerator>(model);
  return {.config = model.config(),
          .generation_config = model.generation_config,
          .image_tokenizer_weights =
              generator != nullptr ? generator->image_tokenizer_weights : TensorMap()};
}

// For an export, adapters are merged and the model is simplified.
ModelFiles gather_weights(models::Model& model, const distributed::DeviceMesh& mesh,
                          bool is_export) {
  const ops::OwnerMap owners =
      ops::assign_owner_ranks(model.parameters(), mesh.world.size(), /*include_frozen=*/true);
  const ops::FullTensors full_tensors =
      ops::gather_to_owners(model.parameters(), owners, mesh, [&](const ops::Parameter& parameter) {
        return parameter.is_tensor_parallel() ? get_shard(parameter, is_export)
                                              : parameter.values();
      });
  const models::Family& family = models::find_family(model.config());
  const bool should_simplify = is_export && family.simplify_for_export != nullptr;
  ModelFiles files = make_files(model);
  Strings non_owned_names;  // replicated tensors that another rank owns and writes
  for (const models::WeightMapping& mapping : family.stored_names(model)) {
    const ops::Parameter& parameter = *mapping.parameter;
    const bool is_owned = full_tensors.contains(&parameter);
    if (!is_owned &&
        (!should_simplify || parameter.is_tensor_parallel() || mapping.has_vocab_dimension))
      continue;
    const auto apply_transpose = [transposed = mapping.transposed](const Tensor& matrix) {
      return transposed ? matrix.t() : matrix;
    };
    LazyTensor& tensor = files.tensors[mapping.names[0]] = LazyTensor::from_tensor(apply_transpose(
        mapping.get_part(is_owned ? full_tensors.at(&parameter) : parameter.values())));
    if (is_export && !parameter.is_tensor_parallel()) {
      tensor.compute = [&parameter, fused_index = mapping.part, apply_transpose] {
        return apply_transpose(merge_adapter(parameter, fused_index));
      };
    }
    if (parameter.frozen()) files.frozen_names.insert(mapping.names[0]);
    if (!is_owned) non_owned_names.push_back(mapping.names[0]);
    if (is_owned && !mapping.unused_copy_name.empty())
      files.tensors[mapping.unused_copy_name] = tensor;
  }
  if (should_simplify) {
    TensorMap tensors;
    for (const auto& [name, tensor] : std::exchange(files.tensors, {})) {
      tensors[name] = tensor.compute().to(model.device(), at::kFloat);
    }
    family.simplify_for_export(files.config, tensors);
    for (const auto& [name, tensor] : tensors)
      files.tensors[name] = LazyTensor::from_tensor(tensor);
  }
  for (const std::string& name : non_owned_names) files.tensors.erase(name);
  return files;
}

AdapterFiles gather_adapter(models::Model& model, const distributed::DeviceMesh& mesh,
                            const AdapterBase& base) {
  ops::OwnerMap owners;
  for (const ops::Parameter& parameter : model.parameters()) owners[&parameter] = 0;
  const ops::FullTensors full_tensors =
      ops::gather_to_owners(model.parameters(), owners, mesh, &ops::Parameter::master);
  AdapterFiles files{{{"peft_type", "LORA"},
                      {"base_model_name_or_path", base.name},
                      {"lora_dropout", 0.0},
                      {"bias", "none"},
                      {"inference_mode", true}}};
  if (!base.revision.empty()) files.config["revision"] = base.revision;
  if (const models::Dimensions dimensions = model.dimensions(); dimensions.stack.attention.causal) {
    files.config["task_type"] = dimensions.encoder.layers > 0 ? "SEQ_2_SEQ_LM" : "CAUSAL_LM";
  }
  const auto mappings = models::find_family(model.config()).stored_names(model);
  std::set<std::string> adapted_modules;
  for (const models::WeightMapping& mapping : mappings) {
    const auto& adapters = mapping.parameter->adapters;
    if (adapters.empty() || adapters[mapping.part].down == nullptr) continue;
    const auto& [down, up, scale] = adapters[mapping.part];
    const int64_t rank = down->spec().shape[0];
    const std::string module = models::get_module_name(mapping.names[0]);
    files.config.update(
        {{"r", rank}, {"lora_alpha", scale * rank}, {"fan_in_fan_out", mapping.transposed}});
    files.config["target_modules"].push_back(module);
    adapted_modules.insert(module);
    if (!mesh.world.is_root()) continue;
    for (const auto& [letter, factor] : {std::pair('A', down), std::pair('B', up)}) {
      files.tensors[std::format("{}{}.lora_{}.weight", kAdapterTensorPrefix, module, letter)] =
          LazyTensor::from_tensor(full_tensors.at(factor));
    }
  }
  // PEFT loads these into the base's own parameters. transformers' loader replaces the parameters
  // instead, so a tied weight is stored under the name of each module that has it.
  for (const models::WeightMapping& mapping : mappings) {
    if (!full_tensors.contains(mapping.parameter)) continue;
    const Tensor values = mapping.get_part(full_tensors.at(mapping.parameter));
    for (std::string name : mapping.names) {
      if (mapping.names[0].ends_with('.' + name)) continue;  // the same module without its prefix
      if (const std::string module = models::get_module_name(name);
          adapted_modules.contains(module)) {
        name.insert(module.size(), ".base_layer");
      }
      files.tensors[std::string(kAdapterTensorPrefix) + name] =
          LazyTensor::from_tensor(mapping.transposed ? values.t() : values);
    }
  }
  return files;
}

// Completes the config, and the index of all ranks' tensors.
void finalize_files(ModelFiles& files, c10::ScalarType dtype,
                    const distributed::ProcessGroup& world) {
  models::normalize_for_export(files.config);
  files.config.set("architectures", Strings{models::find_family(files.config).architecture});
  // transformers before 4.56 reads only the second key.
  for (const char* key : {"dtype", "torch_dtype"}) files.config.set(key, get_dtype_name(dtype));
  files.config.erase(kSourceDtypeKey);
  if (world.size() == 1 || !files.adapter.config.is_null()) return;

  nlohmann::json local_index = nlohmann::json::object();
  int64_t local_bytes = 0, total_bytes = 0;
  for (const auto& [name, tensor] : files.tensors) {
    local_index[name] = get_shard_file_name("model", world);
    local_bytes += tensor.nbytes();
  }
  for (const std::string& rank_value : world.all_gather(local_index.dump())) {
    files.index["weight_map"].update(nlohmann::json::parse(rank_value));
  }
  for (const int64_t rank_value : world.all_gather(local_bytes)) total_bytes += rank_value;
  files.index["metadata"]["total_size"] = total_bytes;
}

bool is_representable(const LazyTensor& tensor, c10::ScalarType dtype) {
  if (dtype == at::kFloat) return true;
  return std::ranges::all_of(split_into_chunks(tensor.compute()), [&](const Tensor& chunk) {
    return chunk.to(dtype).to(chunk.scalar_type()).equal(chunk);
  });
}

void validate_fp16_range(const Tensor& tensor) {
  const float max_magnitude = std::max(tensor.max().item<float>(), -tensor.min().item<float>());
  if (max_magnitude <= std::numeric_limits<at::Half>::max()) return;
  throw UserError("some weights are too large for fp16; export in bf16 or fp32");
}

void write_json(const io::Path& file, const nlohmann::json& json) {
  if (!json.is_null()) io::write_file(file, json.dump(2) + "\n");
}

void write_and_commit_model(Storage& storage, const io::Path& entry, const ModelFiles& files,
                            const tokenizer::Tokenizer& tokenizer,
                            const distributed::ProcessGroup& world,
                            const std::string& marker_file) {
  const auto staging = storage.create_staging_directory(entry, marker_file, world);
  write_model(*staging, files, tokenizer, world, marker_file);
  world.barrier();
  if (world.is_root()) staging->commit(marker_file);
}

}  // namespace

ModelFiles gather_checkpoint(models::Model& model, const distributed::DeviceMesh& mesh,
                             const AdapterBase& base) {
  const bool has_adapter = std::ranges::any_of(model.parameters(), &ops::Parameter::is_adapter);
  ModelFiles files =
      has_adapter ? make_files(model) : gather_weights(model, mesh, /*is_export=*/false);
  if (has_adapter) {
    files.config_file = kPrivateConfigFile;
    files.adapter = gather_adapter(model, mesh, base);
  }
  finalize_files(files, at::kFloat, mesh.world);
  if (model.source_dtype != at::kFloat || !model.parameters().frozen().empty()) {
    files.config.set(kSourceDtypeKey, get_dtype_name(model.source_dtype));
  }
  return files;
}

ModelFiles gather_base(models::Model& model, const distributed::DeviceMesh& mesh) {
  ModelFiles files = gather_weights(model, mesh, /*is_export=*/false);
  bool has_float32 = false;
  for (auto& [name, tensor] : files.tensors) {
    const bool would_change =
        files.frozen_names.contains(name) && !is_representable(tensor, model.source_dtype);
    tensor.dtype = would_change ? at::kFloat : model.source_dtype;
    has_float32 |= would_change;
  }
  finalize_files(
      files, mesh.world.all_reduce_max(has_float32 ? 1 : 0) > 0 ? at::kFloat : model.source_dtype,
      mesh.world);
  return files;
}

std::string get_shard_file_name(const std::string& stem, const distributed::ProcessGroup& world) {
  if (world.size() == 1) return stem + ".safetensors";
  return std::format("{}-{:05}-of-{:05}.safetensors", stem, world.rank() + 1, world.size());
}

Checksums write_model(StagingDirectory& staging, const ModelFiles& files,
                      const tokenizer::Tokenizer& tokenizer, const distributed::ProcessGroup& world,
                      const std::string& marker_file) {
  const io::Path& directory = staging.directory();
  Checksums checksums;
  const auto write_tensors = [&](const std::string& name, const auto& tensors) {
    if (!tensors.empty()) checksums[name] = write_safetensors(directory / name, tensors);
  };
  if (world.is_root()) {
    if (!files.config_file.empty())
      write_json(directory / files.config_file, files.config.values());
    write_json(directory / kGenerationFile, files.generation_config);
    write_json(directory / kAdapterConfig, files.adapter.config);
    write_json(directory / "model.safetensors.index.json", files.index);
    tokenizer.save(directory);
    for (const auto& file : std::filesystem::directory_iterator(directory)) {
      if (file.path().extension() == ".safetensors") continue;  // another rank's
      checksums[file.path().filename()] = io::Hash().add(io::MappedFile(file).bytes()).to_hex();
    }
    write_tensors(kImageTokenizerFile, files.image_tokenizer_weights);
    write_tensors(kAdapterWeights, files.adapter.tensors);
  }
  write_tensors(get_shard_file_name("model", world), files.tensors);
  for (const auto& [name, unused] : checksums) {
    if (name != marker_file) staging.add_file(name);
  }
  return checksums;
}

Checksums gather_checksums(const Checksums& local_checksums,
                           const distributed::ProcessGroup& world) {
  Checksums all_checksums;
  for (const std::string& rank_checksums :
       world.all_gather(nlohmann::json(local_checksums).dump())) {
    all_checksums.merge(nlohmann::json::parse(rank_checksums).get<Checksums>());
  }
  return all_checksums;
}

c10::ScalarType export_model(Storage& storage, const io::Path& entry, models::Model& model,
                             runtime::Precision precision, const tokenizer::Tokenizer& tokenizer,
                             const distributed::DeviceMesh& mesh) {
  ModelFiles files = gather_weights(model, mesh, /*is_export=*/true);
  c10::ScalarType dtype = model.source_dtype;
  if (precision != runtime::Precision::kAuto) {
    dtype = runtime::DeviceConfig{.precision = precision}.get_dtype();
  } else {
    // The weight updates of a short fine-tune are smaller than the spacing of 16-bit floats.
    const bool is_exact = std::ranges::all_of(files.tensors, [&](const auto& named_tensor) {
      return is_representable(named_tensor.second, dtype);
    });
    if (mesh.world.all_reduce_max(is_exact ? 0 : 1) > 0) dtype = at::kFloat;
  }
  for (LazyTensor& tensor : files.tensors | std::views::values) {
    tensor.dtype = dtype;
    if (dtype == at::kHalf) validate_fp16_range(tensor.compute());
  }
  finalize_files(files, dtype, mesh.world);
  write_and_commit_model(storage, entry, files, tokenizer, mesh.world, kConfigFile);
  return dtype;
}

void export_adapter(Storage& storage, const io::Path& entry, models::Model& model,
                    const AdapterBase& base, const tokenizer::Tokenizer& tokenizer,
                    const distributed::DeviceMesh& mesh) {
  ModelFiles files = make_files(model);
  files.config_file.clear();
  files.adapter = gather_adapter(model, mesh, base);
  write_and_commit_model(storage, entry, files, tokenizer, mesh.world, kAdapterConfig);
}

}  // namespace tandem::checkpoint
