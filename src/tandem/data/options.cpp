#include "tandem/data/options.h"

#include <algorithm>
#include <format>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::data {
namespace {

void register_dataset_options(DataOptions& data, Options& options) {
  // The fingerprint of the tokens, not their paths, decides whether a run may resume.
  options.add("data.train", data.train, "Files, directories, globs or URLs to train on.")
      .allow_change_on_resume();
  options.add("data.mixture", data.mixture, "Named sets of paths to mix, instead of `data.train`.")
      .allow_change_on_resume();
  options.add("data.weights", data.weights,
              "Each mixed set's relative weight, which sets its fraction of the sequences.");
  options.add("data.validation", data.validation, "Named sets of files to measure the loss on.")
      .allow_change_on_resume();
  options
      .add("data.holdout", data.holdout,
           "The fraction of the training data that is sampled for validation; 0 for none. By "
           "default 5%, up to 262,144 tokens, unless `data.validation` is set.")
      .at_least(0)
      .at_most(0.5);
  options
      .add("data.version", data.version,
           "The rules for reading files and sampling the holdout; 1 has those of Tandem 0.2. Auto: "
           "the "
           "resumed run's, or else the latest.")
      .at_least(kLegacyDataVersion)
      .at_most(kDataVersion);
}

void register_file_options(DataOptions& data, Options& options) {
  options.add_choice("data.format", data.format,
                     {{"auto", Format::kAuto},
                      {"text", Format::kText},
                      {"jsonl", Format::kJsonl},
                      {"csv", Format::kCsv},
                      {"tsv", Format::kTsv},
                      {"parquet", Format::kParquet},
                      {"arrow", Format::kArrow},
                      {"bin", Format::kBin},
                      {"tfrecord", Format::kTfRecord},
                      {"writing_prompts", Format::kWritingPrompts},
                      {"wikiplots", Format::kWikiPlots}},
                     "The file format; `auto` infers it from the file names.");
  options.add("data.separator", data.separator,
              "Text that splits a text file into documents; by default a file is one document.");
  options.add("data.field", data.field,
              "The field of a record that contains its text, or its ids.");
  options.add(
      "data.input_field", data.input_field,
      "The field of a record's prompt, messages or caption. Auto: the recognized schema's.");
  options.add("data.target_field", data.target_field,
              "The field of its completion, story or code. Auto: the recognized schema's.");
  options
      .add("data.ignore_fields", data.ignore_fields,
           "Fields and message keys to discard although they could carry training content.")
      .allow_change_on_resume();
  options.add("data.parse_special_tokens", data.parse_special_tokens,
              "Whether a special token's string in the text is encoded as that token. Auto: such "
              "text is an error.");
}

void register_sequence_options(DataOptions& data, Options& options) {
  options.add_choice(
      "data.objective", data.objective, kObjectiveNames,
      "The training objective. Auto: inferred from the data's schema and the model family.");
  options
      .add("data.length", data.length,
           "The sequence length in tokens, or the encoder's. Auto: the model's context length up "
           "to 2,048, fitted to the longest record.")
      .at_least(1)
      .at_most(1 << 24);
  options
      .add("data.target_length", data.target_length,
           "The decoder's sequence length in tokens. Auto: `data.length`, or what span corruption "
           "needs.")
      .at_least(2)
      .at_most(1 << 24);
  options.add("data.isolate_documents", data.isolate_documents,
              "Keep the documents of a sequence from attending to each other.");
  options.add("data.shuffle", data.shuffle, "Train in a new random order in each epoch.");
  options.add_choice(
      "data.overlong", data.overflow_policy,
      {{"cut", OverflowPolicy::kTruncate}, {"drop", OverflowPolicy::kDrop}},
      "How to handle a record or story that exceeds the sequence length; `cut` truncates its end.");
  options.add_choice(
      "data.story", data.story, kStoryKindNames,
      "Where a story has keywords: nowhere, after its prompt, or before each paragraph.");
  options.add_choice("data.chat_template", data.chat_template,
                     {{"auto", tokenizer::ChatStyle::kFromTokenizer},
                      {"chatml", tokenizer::ChatStyle::kChatMl},
                      {"llama3", tokenizer::ChatStyle::kLlama3}},
                     "The chat template. Auto: the tokenizer's; any other value replaces it.");
  options
      .add("data.noise", data.noise_density,
           "The fraction of tokens that are masked by span corruption or masked LM.")
      .above(0)
      .at_most(0.9);
  options.add("data.span_length", data.span_length, "The mean length of a corrupted span.")
      .at_least(1);
  options.add("data.sentence_order", data.sentence_order,
              "With masking, also predict whether an example's two halves were swapped.");
}

void validate_mixture(const DataOptions& options) {
  if (!options.mixture.empty() && !options.train.empty()) {
    throw UserError("data.train and data.mixture are both set; keep one");
  }
  for (const auto& [name, weight] : options.weights) {
    if (!options.mixture.contains(name)) {
      throw UserError("data.weights.{0} is set, but data.mixture has no set '{0}'; remove it",
                      name);
    }
    if (weight <= 0) {
      throw UserError("data.weights.{} is {}; it must be above 0", name, weight);
    }
  }
  for (const auto& [name, paths] : options.mixture) {
    if (!options.weights.contains(name)) {
      throw UserError("data.mixture.{0} has no weight; set data.weights.{0}", name);
    }
  }
}

}  // namespace

const std::string& get_objective_name(Objective objective) {
  return std::ranges::find(kObjectiveNames, objective, &std::pair<std::string, Objective>::second)
      ->first;
}

void DataOptions::register_options(Options& options) {
  register_dataset_options(*this, options);
  register_file_options(*this, options);
  register_sequence_options(*this, options);
}

void DataOptions::for_each_path_list(
    const std::function<void(const std::string&, Strings&)>& visit) {
  if (!train.empty()) visit("data.train", train);
  for (auto& [name, paths] : mixture) visit("data.mixture." + name, paths);
  for (auto& [name, paths] : validation) visit("data.validation." + name, paths);
}

void validate_options(const DataOptions& options) {
  using enum Objective;
  validate_mixture(options);
  const Objective objective = options.objective == kAuto ? kCausal : options.objective;
  const auto validate_option_applies = [&](const std::vector<Objective>& objectives,
                                           std::string_view key, bool is_set) {
    if (!is_set || std::ranges::contains(objectives, objective)) return;
    Strings names;
    for (const Objective supported_objective : objectives)
      names.push_back(get_objective_name(supported_objective));
    throw UserError("data.{} has no effect when data.objective is {}; remove it, or choose from {}",
                    key, get_objective_name(objective), join(names));
  };
  const DataOptions defaults;
  // The causal objective has records if it reads `input_ids` with `labels`.
  const std::vector record_objectives = {kCompletion, kChat, kStory, kPairs, kCausal};
  const std::vector document_objectives = {kCausal, kSpanCorruption, kPrefix, kMasked};
  validate_option_applies(document_objectives, "separator",
                          options.separator != defaults.separator);
  validate_option_applies(document_objectives, "field", options.field != defaults.field);
  validate_option_applies({kCompletion, kChat, kStory, kPairs, kCaptioned, kPixels}, "input_field",
                          options.input_field.has_value());
  validate_option_applies({kCompletion, kChat, kStory, kPairs, kCaptioned, kPixels}, "target_field",
                          options.target_field.has_value());
  validate_option_applies(record_objectives, "overlong",
                          options.overflow_policy != defaults.overflow_policy);
  validate_option_applies({kSpanCorruption, kPrefix, kPairs}, "target_length",
                          options.target_length.has_value());
  validate_option_applies({kCausal, kSpanCorruption}, "isolate_documents",
                          !options.isolate_documents);
  validate_option_applies({kSpanCorruption, kMasked}, "noise",
                          options.noise_density != defaults.noise_density);
  validate_option_applies({kSpanCorruption}, "span_length",
                          options.span_length != defaults.span_length);
  validate_option_applies({kMasked}, "sentence_order", !options.sentence_order);
  validate_option_applies({kChat}, "chat_template",
                          options.chat_template != defaults.chat_template);
  validate_option_applies({kStory}, "story", options.story != defaults.story);
  validate_option_applies({kStory}, "format=writing_prompts",
                          options.format == Format::kWritingPrompts);
  validate_option_applies({kStory}, "format=wikiplots", options.format == Format::kWikiPlots);
}

Strings get_required_tokens(const DataOptions& options) {
  if (options.objective == Objective::kStory) {
    return {"<|startoftext|>", "<|startofcond|>", "<|sepofcond|>", "<|endofcond|>"};
  }
  if (options.objective == Objective::kMasked) return {"[CLS]", "[SEP]", "[MASK]"};
  Strings tokens;
  if (options.objective == Objective::kSpanCorruption) {
    for (int32_t i = kSentinelCount - 1; i >= 0; --i)
      tokens.push_back(std::format("<extra_id_{}>", i));
  }
  return tokens;
}

}  // namespace tandem::data
