#include <spdlog/spdlog.h>

#include "tandem/checkpoint/save_model.h"
#include "tandem/cli/model_arguments.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::cli {
namespace {

struct ExportArguments {
  ModelArguments model{.device = runtime::DeviceKind::kCpu,
                       .precision = runtime::Precision::kFloat32};
  io::Path output_directory;
  runtime::Precision precision = runtime::Precision::kAuto;
};

// An export that was killed leaves its staging directory, and writes config.json last.
bool is_available_for_export(const io::Path& directory) {
  if (!exists(directory)) return true;
  return is_directory(directory) && (std::filesystem::is_empty(directory) ||
                                     (exists(directory / checkpoint::kStagingDirectoryName) &&
                                      !exists(directory / checkpoint::kConfigFile)));
}

void validate_export_directory(const io::Path& directory) {
  const std::string extension = to_lower(directory.extension().string());
  for (const char* file_type : {".gguf", ".ggml", ".onnx", ".safetensors", ".bin", ".pt", ".pth"}) {
    if (extension != file_type) continue;
    throw UserError(
        "{} names a {} file, but export writes a Hugging Face directory; pass a directory's "
        "name{}",
        directory.string(), extension,
        extension == ".gguf" ? ", and convert it to GGUF with llama.cpp's convert_hf_to_gguf.py"
                             : "");
  }
  if (!is_available_for_export(directory)) {
    throw UserError("{} exists and is not an empty directory; choose another", directory.string());
  }
}

void run_export(const ExportArguments& arguments) {
  const io::Path& output_path = arguments.output_directory;
  const io::Path directory = output_path.has_filename() ? output_path : output_path.parent_path();
  validate_export_directory(directory);
  const auto [model, tokenizer] = arguments.model.load_model();
  tokenizer->adapt_to_model_type(model->config().get_string("model_type", ""));
  const c10::ScalarType dtype =
      checkpoint::export_model(*checkpoint::open_storage(directory.parent_path()),
                               directory.filename(), *model, arguments.precision, *tokenizer);
  spdlog::info("the model is in {}, as {}", output_path.string(),
               checkpoint::get_dtype_name(dtype));
}

}  // namespace

void add_export_command(CLI::App& app) {
  const auto arguments = std::make_shared<ExportArguments>();
  CLI::App* command = app.add_subcommand("export", "Write a model as a Hugging Face directory");
  arguments->model.register_options(*command);
  command->add_option("directory", arguments->output_directory, "A new or empty directory")
      ->required();
  add_choice_option(
      *command, "--precision", arguments->precision, runtime::kPrecisionNames,
      "The dtype to store; by default the source's if the conversion is lossless, else fp32");
  using enum io::CheckpointChoice;
  add_choice_option(
      *command, "--checkpoint", arguments->model.checkpoint,
      {{"auto", kAuto}, {"best", kBest}, {"last", kLast}},
      "Which checkpoint of a run; by default the one that the run exported, or its latest");
  command->callback([arguments] { run_export(*arguments); });
}

}  // namespace tandem::cli
