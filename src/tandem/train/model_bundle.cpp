#include "tandem/train/model_bundle.h"

#include <algorithm>

#include "tandem/checkpoint/image_tokenizer.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/models/builtin.h"
#include "tandem/models/interchange.h"
#include "tandem/objectives/story.h"
#include "tandem/train/config/data_defaults.h"
#include "tandem/train/image_tokenizer_recipe.h"

namespace tandem::train {
namespace {

namespace fs = std::filesystem;

// Set in the config of a LoRA run that added tokens, and therefore trains the embeddings.
constexpr auto kNewTokensKey = "lora_trains_tokens";

struct ModelSource {
  models::Config config;
  std::optional<io::Repository> repository;  // where its tokenizer would be
  std::optional<checkpoint::Weights> weights;
};

ModelSource open_config(const Recipe& recipe) {
  const io::Path path = recipe.model.config;
  if (path.empty()) {
    if (recipe.model.set.contains("model_type")) return {{nlohmann::json::object(), recipe.source}};
    recipe.throw_config_error(
        "there is no model; set model.from to a hub id or directory, or model.config to a "
        "config.json");
  }
  if (fs::is_regular_file(path) || path.extension() == ".json") {
    return {checkpoint::read_config(path), io::Repository(absolute(path).parent_path())};
  }
  const io::Repository repository = checkpoint::open_repository(path);
  return {checkpoint::read_stored_config(repository), repository};
}

ModelSource open_model_files(const Recipe& recipe) {
  const ModelOptions& model = recipe.model;
  if (model.from.empty()) return open_config(recipe);
  if (fs::is_regular_file(model.from)) {
    if (model.config.empty() && !model.set.contains("model_type")) {
      recipe.throw_config_error(std::format(
          "{} is a file; set model.from to the directory that contains the model's files, or for a "
          "standalone weights file, set model.config to the config of its model",
          model.from));
    }
    ModelSource source = open_config(recipe);
    source.weights = checkpoint::Weights::from_file(model.from);
    return source;
  }
  const io::Repository repository = checkpoint::open_repository(model.from);
  if (!model.config.empty()) {
    recipe.throw_config_error(
        "model.from and model.config are both set; keep `from` to start from trained weights, or "
        "`config` to start from random ones");
  }
  return {checkpoint::read_model_config(repository),
          checkpoint::get_tokenizer_repository(repository), repository};
}

ModelSource open_model_source(const Recipe& recipe) {
  ModelSource source = open_model_files(recipe);
  nlohmann::json overrides = nlohmann::json::object();
  for (const auto& [key, texts] : recipe.model.set) {
    const std::string text = texts.empty() ? "null" : texts[0];
    const auto value = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
    overrides[key] = value.is_discarded() ? nlohmann::json(text) : value;
  }
  models::apply_overrides(source.config, overrides);
  // A joining peer has the swarm's final config, but no weights yet.
  if (recipe.swarm.invitation.empty() && !overrides.contains("tie_word_embeddings")) {
    checkpoint::complete_config(source.config, source.weights);
  }
  return source;
}

std::unique_ptr<tokenizer::Tokenizer> open_tokenizer(const Recipe& recipe,
                                                     const ModelSource& source,
                                                     int64_t vocab_size) {
  const bool has_model_tokenizer =
      source.repository && tokenizer::has_tokenizer(*source.repository);
  const std::string model_name = source.repository ? source.repository->name() : "the model";
  if (recipe.tokenizer.empty()) {
    if (has_model_tokenizer) return tokenizer::load_tokenizer(*source.repository);
    auto byte_tokenizer = tokenizer::load_tokenizer("bytes");
    if (!source.weights && byte_tokenizer->size() == vocab_size) return byte_tokenizer;
    recipe.throw_config_error(std::format(
        "{} has no tokenizer; set `tokenizer` to a hub id, a directory, a file or `bytes`",
        model_name));
  }
  auto tokenizer = tokenizer::load_tokenizer(recipe.tokenizer);
  if (source.weights && source.weights->name() == model_name && recipe.tokenizer != model_name &&
      has_model_tokenizer &&
      tokenizer::load_tokenizer(*source.repository)->compute_fingerprint() !=
          tokenizer->compute_fingerprint()) {
    recipe.throw_config_error(std::format(
        "the tokenizer {} is not the one that {} was trained with; remove the `tokenizer` line",
        recipe.tokenizer, model_name));
  }
  return tokenizer;
}

// Replaces the entries of `config` that describe the tokenizer and the previous objective.
void set_special_token_ids(models::Config& config, const tokenizer::Tokenizer& tokenizer,
                           const data::DataOptions& data) {
  const nlohmann::json& values = config.values();
  config.erase(objectives::kStoryKey);
  // A list of EOS ids is kept if it contains this tokenizer's.
  if (const auto eos_ids = values.value("eos_token_id", nlohmann::json());
      !eos_ids.is_array() ||
      !std::ranges::contains(eos_ids, nlohmann::json(tokenizer.eos_token_id()))) {
    config.set("eos_token_id", tokenizer.eos_token_id());
  }
  objectives::make_objective(data)->update_config(config, tokenizer);
}

// Sets the stop tokens in the generation config. Generation settings that refer to another
// tokenizer's ids are dropped.
void set_stop_token_ids(models::Model& model, const tokenizer::Tokenizer& tokenizer,
                        const Recipe& recipe) {
  if (recipe.model.from.empty() && !recipe.tokenizer.empty() &&
      recipe.tokenizer != recipe.model.config)
    model.generation_config = {};
  const auto stop_id = objectives::make_objective(recipe.data)->find_stop_token_id(tokenizer);
  if (!stop_id) return;
  std::set<int32_t> stop_ids = generation::get_stop_token_ids(model, tokenizer);
  stop_ids.insert(*stop_id);
  if (stop_ids.size() == 1) return;
  model.generation_config["eos_token_id"] = stop_ids;
  model.generation_config.erase("_from_model_config");
}

std::unique_ptr<models::Model> create_model(Recipe& recipe, models::Config config) {
  if (recipe.model.dropout) {
    for (const std::string& key : models::find_family(config).dropout_keys) {
      config.set(key, *recipe.model.dropout);
    }
  }
  auto model = models::create_model(config);
  resolve_data_options(recipe.data, *model, recipe.source + ": ");
  const Strings known_keys(config.accessed_keys().begin(), config.accessed_keys().end());
  for (const auto& [key, unused] : recipe.model.set) {
    if (config.accessed_keys().contains(key)) continue;
    const std::string suggestion = find_closest_match(key, known_keys);
    recipe.throw_config_error(std::format("model.set.{} is not a config key of {}; {}", key,
                                          models::find_family(config).model_type,
                                          suggestion.empty() ? "it accepts " + join(known_keys)
                                                             : "did you mean " + suggestion + "?"));
  }
  if (const auto kind = model->get_non_generative_kind(); kind && recipe.sample.tokens > 0) {
    recipe.throw_config_error(std::format(
        "this model is {} and does not support text generation; remove sample.tokens", *kind));
  }
  try {
    models::apply_lora_and_freeze(*model, recipe.lora, recipe.model.freeze,
                                  config.values().value(kNewTokensKey, nlohmann::json()) == true);
  } catch (const UserError& error) {
    recipe.throw_config_error(error.what());
  }
  // An adapter starts at zero, and needs a higher learning rate than pretrained weights do.
  constexpr double kDefaultLoraLearningRate = 2e-4;
  if (recipe.lora.rank > 0 && recipe.optimizer.name == optim::OptimizerOptions::Name::kAdamW) {
    recipe.optimizer.lr = recipe.optimizer.lr.value_or(kDefaultLoraLearningRate);
  }
  recipe.optimizer.resolve_defaults(!recipe.model.from.empty(), model->dimensions().width);
  if (recipe.schedule.end_lr > *recipe.optimizer.lr) {
    recipe.throw_config_error(std::format("schedule.end_lr is {}, above optimizer.lr, {}; lower it",
                                          recipe.schedule.end_lr, *recipe.optimizer.lr));
  }
  return model;
}

// For data whose schema is unknown: infers whether it has prompts from the options that are set.
data::Objective get_default_objective(const models::Family& architecture,
                                      const data::DataOptions& data) {
  using enum data::Objective;
  const bool names_fields = data.input_field || data.target_field;
  for (const data::Objective objective :
       {data.chat_template == tokenizer::ChatStyle::kFromTokenizer ? kAuto : kChat,
        names_fields ? kCompletion : kAuto, names_fields ? kPairs : kAuto}) {
    if (std::ranges::contains(architecture.objectives, objective)) return objective;
  }
  return architecture.objectives[0];
}

}  // namespace

ModelBundle open_model_bundle(Recipe& recipe, bool allow_data_downloads) {
  ModelSource source = open_model_source(recipe);
  std::optional<checkpoint::ImageTokenizer> image_tokenizer;
  if (!recipe.model.image_tokenizer.empty()) {
    if (models::find_family(source.config).match_image_tokenizer == nullptr)
      recipe.throw_config_error("only dalle supports model.image_tokenizer");
    image_tokenizer = checkpoint::ImageTokenizer::read(get_image_tokenizer_path(recipe));
    image_tokenizer->update_config(source.config);
  }
  const auto source_model = models::create_model(source.config);
  int64_t vocab_size = source_model->dimensions().vocabulary;
  auto tokenizer = open_tokenizer(recipe, source, vocab_size);
  tokenizer->adapt_to_model_type(source.config.get_string("model_type", ""));
  NamedStrings path_lists;
  recipe.data.for_each_path_list([&](const std::string& key, const Strings& paths) {
    if (!key.starts_with("data.validation.")) path_lists[key] = paths;
  });
  resolve_objective(recipe.data, path_lists, data::Split::kTrain, *source_model, *tokenizer,
                    data::Objective::kAuto, allow_data_downloads);
  resolve_data_options(recipe.data, *source_model, recipe.source + ": ");
  if (!source.repository && !source.config.has("vocab_size")) {
    vocab_size = tokenizer->size();
  } else {
    checkpoint::validate_tokenizer_size(*tokenizer,
                                        recipe.tokenizer.empty() && source.repository
                                            ? source.repository->name()
                                            : recipe.tokenizer,
                                        *source_model);
  }
  // A standalone weights file may have a larger vocabulary than its original config.
  if (source.weights && fs::is_regular_file(recipe.model.from)) {
    vocab_size = std::max(vocab_size, source.weights->get_vocab_size(*source_model));
  }
  const int32_t original_vocab_size = tokenizer->size();
  tokenizer->add_special_tokens(data::get_required_tokens(recipe.data));
  tokenizer::set_chat_style(*tokenizer, recipe.data.chat_template);
  tokenizer->add_special_tokens(recipe.model.special_tokens);
  source.config.set("vocab_size", std::max<int64_t>(vocab_size, tokenizer->size()));
  source.config.erase(kNewTokensKey);
  if (tokenizer->size() > original_vocab_size && recipe.lora.rank > 0)
    source.config.set(kNewTokensKey, true);
  set_special_token_ids(source.config, *tokenizer, recipe.data);
  auto model = create_model(recipe, source.config);
  if (source.repository) checkpoint::load_auxiliary_files(*model, *source.repository);
  set_stop_token_ids(*model, *tokenizer, recipe);
  if (image_tokenizer)
    dynamic_cast<models::ImageGenerator&>(*model).image_tokenizer_weights =
        image_tokenizer->weights;
  return {std::move(model), std::move(tokenizer), source.weights};
}

ModelBundle open_checkpoint_bundle(Recipe& recipe, const io::Path& checkpoint) {
  const io::Repository repository(checkpoint);
  auto model = create_model(recipe, checkpoint::read_stored_config(repository));
  checkpoint::load_auxiliary_files(*model, repository);
  return {std::move(model), tokenizer::load_tokenizer(repository)};
}

std::unique_ptr<models::Model> open_model_without_tokenizer(Recipe& recipe) {
  if (recipe.model.from.empty() && recipe.model.config.empty()) {
    recipe.model.set.try_emplace("model_type", Strings{models::get_default_model_type()});
  }
  return create_model(recipe, open_model_source(recipe).config);
}

runtime::DeviceConfig configure_device(const TrainOptions& options) {
  if (options.threads) runtime::set_thread_count(*options.threads);
  runtime::allow_tf32(options.tf32);
  return runtime::resolve_device(options.device, options.precision);
}

void resolve_data_options(data::DataOptions& data, const models::Model& model,
                          const std::string& location) {
  const models::Family& architecture = models::find_family(model.config());
  data.version = data.version.value_or(data::kDataVersion);
  if (data.objective == data::Objective::kAuto)
    data.objective = get_default_objective(architecture, data);
  if (!std::ranges::contains(architecture.objectives, data.objective)) {
    Strings names;
    for (const data::Objective objective : architecture.objectives)
      names.push_back(data::get_objective_name(objective));
    throw UserError("{}data.objective is {}, but {} supports only {}", location,
                    data::get_objective_name(data.objective), architecture.model_type, join(names));
  }
  const models::Dimensions dimensions = model.dimensions();
  if (const auto* image_model = models::find_interface<models::ImageModel>(model)) {
    const auto [token_count, vocab_size] = image_model->get_image_shape();
    data.image = {token_count, vocab_size};
    if (data.length.value_or(dimensions.context) != dimensions.context) {
      throw UserError("{}a sequence is one image, whose length the model sets; remove data.length",
                      location);
    }
    data.length = dimensions.context;
  }
  if (!data.length && !data.is_legacy()) data.max_length = dimensions.usual_context;
  data.length = data.length.value_or(std::min<int64_t>(dimensions.usual_context, 2048));
  if (*data.length > dimensions.context) {
    throw UserError("{}data.length is {}, but the model's maximum sequence length is {}; lower it",
                    location, *data.length, dimensions.context);
  }
  data.decoder_start_token_id = model.get_decoder_start_token_id();
  data::validate_options(data);
}

}  // namespace tandem::train
