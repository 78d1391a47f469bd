#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/documents.h"
#include "tandem/tokenizer/formats/files.h"
#include "tandem/tokenizer/tokenizer.h"
#include "tandem/tokenizer/training.h"

namespace tandem::cli {
namespace {

const std::map<std::string, data::Format> kFormats = {
    {"auto", data::Format::kAuto},   {"text", data::Format::kText},
    {"jsonl", data::Format::kJsonl}, {"csv", data::Format::kCsv},
    {"tsv", data::Format::kTsv},     {"parquet", data::Format::kParquet},
    {"arrow", data::Format::kArrow}};

struct TrainTokenizerArguments {
  std::string output_directory, style = "decoder", format = "auto";
  Strings paths, fields = {"text"};
  int32_t vocab_size = 32000;
};

// Returns the size of the text in bytes.
int64_t read_corpus(const TrainTokenizerArguments& arguments,
                    tokenizer::TokenizerTrainer& trainer) {
  using Clock = std::chrono::steady_clock;
  int64_t bytes = 0;
  auto last_log_time = Clock::now();
  const auto add = [&](std::string_view text, bool ends_document) {
    trainer.add(text, ends_document);
    bytes += std::ssize(text);
    if (Clock::now() - last_log_time < std::chrono::seconds(10)) return;
    last_log_time = Clock::now();
    spdlog::info("Counted the words of {} of text", format_bytes(bytes));
  };

  std::vector<data::Field> fields;
  for (const std::string& name : arguments.fields) fields.push_back({name, "--field"});
  for (const data::Source& source :
       data::find_sources(arguments.paths, "files", kFormats.at(arguments.format)).files) {
    if (data::is_record_format(source.format)) {
      for (const auto reader = data::open_record_reader(source, fields);
           const auto texts = reader->next();) {
        for (const std::string_view text : *texts) add(text, true);
      }
    } else {
      for (const auto reader = data::open_document_reader(source, {});
           const auto part = reader->next();) {
        add(part->text, part->ends_document);
      }
    }
  }
  return bytes;
}

void run_train_tokenizer(const TrainTokenizerArguments& arguments) {
  tokenizer::TokenizerTrainer trainer(tokenizer::kTokenizerStyleNames.at(arguments.style),
                                      arguments.vocab_size);
  const io::Path output_directory = io::expand_home(arguments.output_directory);
  if (std::filesystem::exists(output_directory) &&
      tokenizer::has_tokenizer(io::Repository(output_directory))) {
    throw UserError("{} already contains a tokenizer; name a new directory, or delete that one",
                    arguments.output_directory);
  }
  const int64_t bytes = read_corpus(arguments, trainer);
  // Create the directory before training, so that a failure is reported early.
  io::make_directories(output_directory);
  spdlog::info("Training on the words of {} of text", format_bytes(bytes));
  const tokenizer::TokenizerSpec spec = trainer.finish();
  if (spec.size() < arguments.vocab_size) {
    spdlog::warn("The text is too small for {} tokens", format_integer(arguments.vocab_size));
  }
  tokenizer::write_tokenizer_spec(spec, output_directory);
  std::cout << std::format("{}: {} tokens\n", arguments.output_directory,
                           format_integer(spec.size()));
}

}  // namespace

void add_train_tokenizer_command(CLI::App& app) {
  const auto arguments = std::make_shared<TrainTokenizerArguments>();
  CLI::App& command = *app.add_subcommand("train-tokenizer", "Train a tokenizer on a corpus");
  command.add_option("directory", arguments->output_directory, "Output directory")->required();
  command.add_option("files", arguments->paths, "Files, directories, globs or URLs")->required();
  command.add_option("--size", arguments->vocab_size, "Vocabulary size, including special tokens")
      ->capture_default_str();
  command.add_option("--style", arguments->style, "The model type that the tokenizer is for")
      ->check(CLI::IsMember(tokenizer::kTokenizerStyleNames))
      ->capture_default_str();
  command.add_option("--field", arguments->fields, "A text field of the records; may be repeated")
      ->allow_extra_args(false)
      ->capture_default_str();
  command.add_option("--format", arguments->format, "File format")
      ->check(CLI::IsMember(kFormats))
      ->capture_default_str();
  command.callback([arguments] { run_train_tokenizer(*arguments); });
}

}  // namespace tandem::cli
