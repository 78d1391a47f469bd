#include "tandem/generation/generate.h"

#include <spdlog/spdlog.h>
#include <spdlog/stopwatch.h>

#include <iostream>
#include <random>

#include "tandem/checkpoint/image_tokenizer.h"
#include "tandem/cli/model_arguments.h"
#include "tandem/core/error.h"
#include "tandem/generation/image_generation.h"
#include "tandem/objectives/story.h"

namespace tandem::cli {
namespace {

struct GenerateArguments {
  ModelArguments model;
  std::vector<std::string> prompts;
  data::Outline outline;
  generation::GenerationOptions settings{.seed = std::random_device()()};
  int64_t sample_count = 1;
  std::string output, image_tokenizer;
  std::optional<std::string> system;
  bool chat = false, greedy = false, special_tokens = false, json = false, reports_speed = false;
};

// CLI::Range accepts NaN, so this also rejects it.
CLI::Validator make_range_validator(double low, double high) {
  const auto check = [](const std::string& text) {
    return std::isnan(std::strtod(text.c_str(), nullptr)) ? text + " is not a number" : "";
  };
  return CLI::Range(low, high) & CLI::Validator(check, "");
}

// Writes a single image to --output. Multiple images are written to numbered files next to it, and
// --output gets a grid of them.
void write_images(const std::vector<io::Image>& images, const GenerateArguments& arguments) {
  const io::Path output = arguments.output;
  const int64_t count = std::ssize(images);
  for (int64_t i = 0; count > 1 && i < count; ++i) {
    const std::string name = std::format("{}-{}.png", output.stem().string(), i + 1);
    io::write_png(output.parent_path() / name, images[i]);
  }
  const bool has_row_per_prompt = arguments.prompts.size() > 1 && arguments.sample_count > 1;
  io::write_png(output, generation::make_image_grid(images, has_row_per_prompt
                                                                ? arguments.sample_count
                                                                : std::ceil(std::sqrt(count))));
}

void generate_images(const GenerateArguments& arguments, const models::ImageGenerator& model,
                     const tokenizer::Tokenizer& tokenizer,
                     const std::vector<generation::Prompt>& captions) {
  std::unique_ptr<models::ImageAutoencoder> autoencoder;
  if (!arguments.output.empty()) {
    const auto source = arguments.image_tokenizer.empty()
                            ? checkpoint::ImageTokenizer::from_model(model)
                            : checkpoint::ImageTokenizer::read(arguments.image_tokenizer);
    if (!source)
      throw UserError("the model does not include its image tokenizer; pass --image-tokenizer");
    models::Config config = model.config();
    source->update_config(config);
    autoencoder = source->load(model.device());
    io::make_directories(absolute(io::Path(arguments.output)).parent_path());
  } else if (!arguments.json) {
    throw UserError("this model generates images; pass --output FILE.png");
  }
  const auto image_tokens =
      generation::sample_image_tokens(model, tokenizer, captions, arguments.settings);
  if (autoencoder) write_images(generation::decode_images(*autoencoder, image_tokens), arguments);
  for (size_t i = 0; arguments.json && i < image_tokens.size(); ++i) {
    std::cout << nlohmann::ordered_json{{"text", captions[i].display_prefix},
                                        {"ids", image_tokens[i]}}
              << '\n';
  }
}

void run_generate(GenerateArguments arguments) {
  if (arguments.greedy) arguments.settings.sampling.temperature = 0;
  const auto special_text_mode =
      arguments.special_tokens ? tokenizer::SpecialText::kToken : tokenizer::SpecialText::kPlain;
  const LoadedModel loaded = arguments.model.load_for_inference();
  const auto& [model, tokenizer] = loaded;
  std::vector<generation::Prompt> prompts;
  for (const std::string& prompt : arguments.prompts) {
    tokenizer::Conversation messages = {{"user", prompt}};
    if (arguments.system) messages.insert(messages.begin(), {"system", *arguments.system});
    prompts.insert(prompts.end(), arguments.sample_count,
                   arguments.chat
                       ? generation::make_chat_prompt(messages, *tokenizer, special_text_mode)
                       : objectives::make_prompt(prompt, arguments.outline, *model, *tokenizer,
                                                 special_text_mode));
  }

  if (const auto* generator = models::find_interface<models::ImageGenerator>(*model))
    return generate_images(arguments, *generator, *tokenizer, prompts);
  if (!arguments.output.empty())
    throw UserError("--output is for images, and this model does not generate images");

  const bool is_streaming = prompts.size() == 1 && !arguments.json;
  std::string pending_prefix = prompts[0].display_prefix;
  const auto stream = [&](size_t /*index*/, const std::string& text) {
    if (is_streaming) std::cout << std::exchange(pending_prefix, "") << text << std::flush;
  };
  const spdlog::stopwatch stopwatch;
  const auto completions =
      generation::generate(*model, *tokenizer, prompts, arguments.settings, stream);
  const double seconds = stopwatch.elapsed().count();
  size_t token_count = 0;
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (arguments.json) {
      std::cout << nlohmann::ordered_json{{"text", completions[i].text},
                                          {"ids", completions[i].ids}};
    } else if (!is_streaming) {
      std::cout << (i > 0 ? "\n---\n" : "") << prompts[i].display_prefix << completions[i].text;
    }
    std::cout << '\n' << std::flush;
    token_count += completions[i].ids.size();
    if (completions[i].reached_context_limit) {
      spdlog::warn("stopped after {} tokens, at the model's maximum sequence length of {}",
                   completions[i].ids.size(), model->dimensions().context);
    }
  }
  if (arguments.reports_speed)
    spdlog::info("{} tokens, {:.1f} tokens/s", token_count, token_count / seconds);
}

}  // namespace

void add_generate_command(CLI::App& app) {
  const auto arguments = std::make_shared<GenerateArguments>();
  generation::GenerationOptions& settings = arguments->settings;
  const CLI::Range count(1, 1 << 24);
  CLI::App* command = app.add_subcommand("generate", "Generate text or images from prompts");
  arguments->model.register_options(*command);
  add_repeated_option(*command, "--prompt", arguments->prompts, "Text to continue")->required();
  const auto add_paragraph = [arguments](const std::string& keywords) {
    Strings& paragraph = arguments->outline.emplace_back(CLI::detail::split(keywords, ','));
    for (std::string& keyword : paragraph) CLI::detail::trim(keyword);
    std::erase(paragraph, "");
  };
  command
      ->add_option_function<std::string>(
          "--outline", add_paragraph,
          "For a story: a paragraph's comma-separated keywords; may be repeated")
      ->trigger_on_parse();
  CLI::Option* chat = command
                          ->add_flag("--chat", arguments->chat,
                                     "Treat each prompt as a user message, with the chat template")
                          ->excludes("--outline");
  command->add_option("--system", arguments->system, "A system message to precede each prompt")
      ->needs(chat);
  command->add_option("--max-tokens", settings.max_tokens, "Maximum number of new tokens")
      ->capture_default_str()
      ->check(count);
  command->add_flag("--greedy", arguments->greedy,
                    "Greedy decoding: always pick the most likely token");
  command
      ->add_option("--temperature", settings.sampling.temperature,
                   "Sampling temperature, which divides the logits")
      ->capture_default_str()
      ->check(make_range_validator(0, 100));
  command
      ->add_option("--top-k", settings.sampling.top_k,
                   "Top-k sampling: sample from this many most likely tokens; 0 for all")
      ->capture_default_str()
      ->check(CLI::Range(0, 1 << 24));
  command
      ->add_option("--top-p", settings.sampling.top_p,
                   "Top-p (nucleus) sampling: the cumulative probability to sample from")
      ->capture_default_str()
      ->check(make_range_validator(0, 1));
  command->add_option("--seed", settings.seed, "Random seed, for reproducible sampling");
  command->add_option("--samples", arguments->sample_count, "Number of samples per prompt")
      ->check(count);
  command->add_option("--batch", settings.batch_size, "Batch size: prompts per forward pass")
      ->capture_default_str()
      ->check(count);
  command->add_flag("--special-tokens", arguments->special_tokens,
                    "Parse special tokens in the text, instead of encoding them as plain text");
  command->add_option("--output", arguments->output, "For DALL-E: the PNG file to write");
  command->add_option("--image-tokenizer", arguments->image_tokenizer,
                      "Image tokenizer for a DALL-E that does not include one");
  arguments->model.register_device_options(*command);
  command->add_flag("--json", arguments->json, "Print a line of {text, ids} for each continuation");
  command->add_flag("--speed", arguments->reports_speed,
                    "Report the generated tokens per second, excluding model loading");
  command->callback([arguments] { run_generate(*arguments); });
}

}  // namespace tandem::cli
