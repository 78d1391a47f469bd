#include "tandem/train/samples.h"

#include <ranges>

#include "tandem/checkpoint/image_tokenizer.h"
#include "tandem/generation/image_generation.h"
#include "tandem/objectives/objective.h"

namespace tandem::train {
namespace {

generation::Prompt make_text_prompt(const Recipe& recipe, const ModelBundle& bundle) {
  return objectives::make_objective(recipe.data)
      ->make_sample_prompt(recipe.sample.prompt, *bundle.model, *bundle.tokenizer);
}

std::vector<generation::Prompt> make_captions(const Recipe& recipe, const ModelBundle& bundle) {
  std::vector<generation::Prompt> captions;
  for (const auto line : std::views::split(recipe.sample.prompt, '\n')) {
    if (line.empty()) continue;
    captions.insert(
        captions.end(), recipe.sample.images,
        generation::encode_prompt({line.begin(), line.end()}, *bundle.model, *bundle.tokenizer,
                                  objectives::get_special_text_mode(recipe.data)));
  }
  return captions;
}

}  // namespace

void validate_sample_options(const Recipe& recipe, const ModelBundle& bundle) {
  if (recipe.sample.images == 0) {
    if (recipe.sample.tokens == 0 && recipe.sample.prompt.empty()) return;
    return generation::validate_prompt_length(make_text_prompt(recipe, bundle), *bundle.model);
  }
  if (!checkpoint::ImageTokenizer::from_model(*bundle.model))
    recipe.throw_config_error("sample.images needs a DALL-E with model.image_tokenizer");
  if (make_captions(recipe, bundle).empty())
    recipe.throw_config_error("sample.images needs captions, one on each line of sample.prompt");
}

void SampleCallback::on_validation_end(const RunState& state, logging::MetricsLogger* logger) {
  const auto text = generate_text();
  if (text && logger != nullptr) logger->log_text(state.step, *text);
  if (const auto image_grid = generate_image_grid()) logger->log_images(state.step, *image_grid);
}

std::optional<std::string> SampleCallback::generate_text() const {
  if (recipe_.sample.tokens == 0 || !mesh_.data.is_root()) return std::nullopt;
  const generation::Prompt prompt = make_text_prompt(recipe_, bundle_);
  const generation::GenerationOptions options{.sampling = {.temperature = 0.8},
                                              .max_tokens = recipe_.sample.tokens,
                                              .seed = static_cast<uint64_t>(recipe_.train.seed)};
  return prompt.display_prefix +
         generation::generate(*bundle_.model, *bundle_.tokenizer, {prompt}, options)[0].text;
}

std::optional<io::Image> SampleCallback::generate_image_grid() const {
  if (recipe_.sample.images == 0 || !mesh_.data.is_root()) return std::nullopt;
  const auto& model = dynamic_cast<const models::ImageGenerator&>(*bundle_.model);
  const auto codes =
      generation::sample_image_tokens(model, *bundle_.tokenizer, make_captions(recipe_, bundle_),
                                      {.seed = static_cast<uint64_t>(recipe_.train.seed)});
  if (!mesh_.world.is_root()) return std::nullopt;
  const auto autoencoder =
      checkpoint::ImageTokenizer::from_model(model).value().load(model.device());
  return generation::make_image_grid(generation::decode_images(*autoencoder, codes),
                                     recipe_.sample.images);
}

}  // namespace tandem::train
