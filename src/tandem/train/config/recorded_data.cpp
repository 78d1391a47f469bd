#include "tandem/train/config/recorded_data.h"

#include "tandem/core/yaml.h"
#include "tandem/io/run_files.h"
#include "tandem/logging/files.h"

namespace tandem::train {

std::optional<data::DataOptions> read_run_data_options(const io::Path& model_path) {
  std::error_code error;
  const io::Path path = canonical(io::expand_home(model_path), error);
  if (error) return std::nullopt;
  const io::Path parent = path.parent_path();
  for (const io::Path& directory :
       {path, parent.filename() == "checkpoints" ? parent.parent_path() : parent}) {
    const io::Path recipe_path = directory / logging::kRecipeFile;
    if (!io::is_run_directory(directory) || !is_regular_file(recipe_path)) continue;
    const std::string yaml = io::read_file(recipe_path, kMaxYamlBytes);
    // The other sections may have options that this version lacks.
    YAML::Node document;
    document["data"] = parse_yaml(yaml, recipe_path)["data"];
    data::DataOptions data;
    Options options;
    data.register_options(options);
    options.read(YAML::Dump(document), recipe_path);
    return data;
  }
  return std::nullopt;
}

void inherit_objective_options(const data::DataOptions& run, const Strings& overrides,
                               data::DataOptions& options) {
  const data::Objective objective = options.objective;
  options.story = run.story;
  options.noise_density = run.noise_density;
  options.span_length = run.span_length;
  options.sentence_order = run.sentence_order;
  options.isolate_documents = run.isolate_documents;
  Options parser;
  options.register_options(parser);
  for (const std::string& assignment : overrides) {
    if (assignment.starts_with("data")) parser.assign(assignment);
  }
  options.objective = objective;
}

}  // namespace tandem::train
