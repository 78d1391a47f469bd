#include "tandem/train/lora.h"

#include <spdlog/spdlog.h>

#include "tandem/checkpoint/untrained_tokens.h"
#include "tandem/core/strings.h"

namespace tandem::train {
namespace {

// The tokens in the first epoch, or in its first few million tokens.
std::set<int32_t> collect_used_tokens(const Recipe& recipe, const data::Dataset& data) {
  constexpr int64_t kMaxTokens = 1 << 22, kMaxStreamedTokens = 1 << 16;
  const int64_t sequence_count =
      data.has_known_size() ? std::min(data.get_sequence_count(), kMaxTokens / data.length() + 1)
                            : kMaxStreamedTokens / data.length() + 1;
  data::SequenceIterator sequences = make_training_iterator(recipe, data);
  std::set<int32_t> tokens;
  for (int64_t index = 0; index < sequence_count; ++index) {
    const data::PackedSequence sequence = sequences.get_sequence(index);
    for (const auto* ids : {&sequence.inputs, &sequence.targets, &sequence.source}) {
      tokens.insert(ids->begin(), ids->end());
    }
  }
  tokens.erase(data::kIgnoreIndex);
  return tokens;
}

// Whether the recipe adds a chat template to a model that had none, and so was never trained on its
// special tokens.
bool introduces_chat_template(const Recipe& recipe, const checkpoint::Weights& weights) {
  if (recipe.data.chat_template == tokenizer::ChatStyle::kFromTokenizer) return false;
  if (!recipe.tokenizer.empty())
    return tokenizer::load_tokenizer(recipe.tokenizer)->get_chat_template().empty();
  return weights.repository() &&
         tokenizer::load_tokenizer(checkpoint::get_tokenizer_repository(*weights.repository()))
             ->get_chat_template()
             .empty();
}

// Whether `path` is among the files that --restart moves or a later step replaces.
bool is_inside_output(const io::Path& path, const std::string& output) {
  std::error_code error;
  const io::Path relative = std::filesystem::relative(path, output, error);
  return exists(path) && !relative.empty() &&
         std::ranges::contains(io::get_run_entry_names(), relative.begin()->native());
}

}  // namespace

LoraRun::LoraRun(const Recipe& recipe, ModelBundle& bundle,
                 const std::optional<checkpoint::Checkpoint>& source_checkpoint)
    : recipe_(recipe),
      bundle_(bundle),
      source_checkpoint_(source_checkpoint),
      options_(recipe.lora) {}

void LoraRun::recreate_model() {
  models::Model& old_model = *bundle_.model;
  // This includes the embeddings of a model with added tokens.
  for (const auto& mapping : models::find_family(old_model.config()).stored_names(old_model)) {
    if (!mapping.parameter->frozen()) options_.train.push_back(mapping.names[0]);
  }
  auto model = models::create_model(old_model.config());
  models::apply_lora_and_freeze(*model, options_, recipe_.model.freeze);
  model->parameters().shard(old_model.parameters().group());
  model->generation_config = old_model.generation_config;
  bundle_.model = std::move(model);
}

void LoraRun::continue_stored_adapter() {
  if (options_.rank == 0) return;
  const auto weights = source_checkpoint_
                           ? checkpoint::Weights(io::Repository(source_checkpoint_->directory))
                           : bundle_.weights;
  const auto adapter = weights ? weights->read_adapter() : std::nullopt;
  if (!adapter) return;
  const models::LoraOptions adapter_options = adapter->get_lora_options(*bundle_.model);
  if (adapter_options.rank != options_.rank) {
    spdlog::info("merging the adapter of {}, whose rank is {}; lora.rank={} would continue it",
                 weights->name(), adapter_options.rank, adapter_options.rank);
    return;
  }
  if (!source_checkpoint_) spdlog::info("continuing the adapter of {}", weights->name());
  if (!options_.alpha) options_.alpha = adapter_options.alpha;
  if (options_.targets.empty()) options_.targets = adapter_options.targets;
  options_.train.insert(options_.train.end(), adapter_options.train.begin(),
                        adapter_options.train.end());
  recreate_model();
}

bool LoraRun::train_untrained_tokens(const data::Dataset& data) {
  if (options_.rank == 0 || source_checkpoint_ || !bundle_.weights) return false;
  models::Model& model = *bundle_.model;
  auto embeddings = models::find_family(model.config()).stored_names(model);
  std::erase_if(embeddings, [](const models::WeightMapping& mapping) {
    return !mapping.has_vocab_dimension || !mapping.parameter->spec().is_embedding ||
           !mapping.parameter->frozen();
  });
  if (embeddings.empty()) return false;

  std::set<int32_t> untrained;
  if (introduces_chat_template(recipe_, *bundle_.weights)) {
    untrained.insert(tokenizer::ChatTemplate(*bundle_.tokenizer).end_of_turn_id());
  } else {
    const std::set<int32_t> used = collect_used_tokens(recipe_, data);
    const checkpoint::TensorMap tensors = bundle_.weights->read();
    for (const models::WeightMapping& embedding : embeddings) {
      const auto name = std::ranges::find_if(embedding.names, [&](const std::string& candidate) {
        return tensors.contains(candidate);
      });
      if (name == embedding.names.end()) continue;
      untrained.merge(
          checkpoint::find_untrained_tokens(tensors.at(*name), used, *bundle_.tokenizer));
    }
  }
  if (untrained.empty()) return false;

  Strings names;
  for (const models::WeightMapping& embedding : embeddings) names.push_back(embedding.names[0]);
  options_.train.insert(options_.train.end(), names.begin(), names.end());
  const int64_t frozen_count = model.parameters().frozen_count();
  recreate_model();
  // model.freeze takes precedence.
  if (bundle_.model->parameters().frozen_count() < frozen_count) {
    spdlog::info(
        "also training {}: the data uses tokens that the model has not learned, such as {}",
        join(names), bundle_.tokenizer->decode({&*untrained.begin(), 1}));
  }
  return true;
}

// Returns the base model that another program would load for model.from, if it stays available.
std::optional<checkpoint::AdapterBase> LoraRun::find_source_base() const {
  if (!bundle_.weights || !bundle_.weights->repository() || !recipe_.model.set.empty() ||
      !recipe_.start.from.empty()) {
    return std::nullopt;
  }
  const io::Repository& source = *bundle_.weights->repository();
  const io::Repository base_repository = checkpoint::get_base_repository(source);
  auto base = checkpoint::AdapterBase::from_name(source.name());
  if (base_repository.name() != source.name()) {
    const auto adapter_base = checkpoint::read_adapter_base(source);
    if (!adapter_base) return std::nullopt;
    base = checkpoint::AdapterBase::from_name(adapter_base->name);
    if (base.revision.empty()) base.revision = adapter_base->revision;
    const auto is_tied = [](const models::Config& config) {
      return config.values().value("tie_word_embeddings", nlohmann::json());
    };
    if (is_tied(checkpoint::read_stored_config(source)) !=
        is_tied(checkpoint::read_model_config(source))) {
      return std::nullopt;
    }
  } else if (source.find(checkpoint::kAdapterConfig)) {
    return std::nullopt;
  }
  // Checkpoints are rotated, and a run's stored base may be.
  const io::Path path = base.name;
  if (is_inside_output(path, recipe_.output) || exists(path / checkpoint::kStateFile) ||
      path.parent_path().filename() == checkpoint::kLoraBaseDirectory) {
    return std::nullopt;
  }
  return base;
}

void LoraRun::resolve_base(bool equals_base, bool resumes) {
  if (options_.rank == 0 || !equals_base) return;
  external_base_ = find_source_base();
  if (!resumes) return;
  const io::Repository checkpoint(source_checkpoint_.value().directory);
  reusable_entry_ = checkpoint::read_manifest(checkpoint).value("base", "");
  const auto adapter_base = checkpoint::read_adapter_base(checkpoint);
  // Before format 3, an adapter in model.from was merged into the frozen weights.
  const bool had_external_base =
      adapter_base
          ? !adapter_base->name.ends_with(reusable_entry_)
          : external_base_ &&
                !bundle_.weights.value().repository().value().find(checkpoint::kAdapterConfig);
  if (!had_external_base) external_base_.reset();
}

checkpoint::LoraBase LoraRun::store_base(checkpoint::Storage& storage,
                                         const distributed::DeviceMesh& mesh) const {
  if (options_.rank == 0) return {};
  // Hosts may differ in the paths that they see, and all ranks must take the same branch.
  const bool is_external =
      mesh.world.all_reduce_max(mesh.world.is_root() && external_base_ ? 1 : 0) > 0;
  return checkpoint::store_lora_base(
      storage, *bundle_.model, *bundle_.tokenizer,
      is_external ? std::optional(external_base_.value_or(checkpoint::AdapterBase()))
                  : std::nullopt,
      reusable_entry_, mesh);
}

}  // namespace tandem::train
