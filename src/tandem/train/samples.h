// The text and images of the `sample` section of a recipe.
#pragma once

#include "tandem/io/image.h"
#include "tandem/train/model_bundle.h"
#include "tandem/train/trainer_callback.h"

namespace tandem::train {

// Throws UserError for a `sample` section that the model cannot generate.
void validate_sample_options(const Recipe& recipe, const ModelBundle& bundle);

// Logs the samples at each validation. Its arguments must outlive it.
class SampleCallback final : public TrainerCallback {
 public:
  SampleCallback(const Recipe& recipe, const ModelBundle& bundle,
                 const distributed::DeviceMesh& mesh)
      : recipe_(recipe), bundle_(bundle), mesh_(mesh) {}

  void on_validation_end(const RunState& state, logging::MetricsLogger* logger) override;
  // Empty if `sample.tokens` is 0, or outside the first tensor-parallel group. Collective: all
  // ranks must call.
  std::optional<std::string> generate_text() const;

 private:
  // On rank 0, a grid with one row for each line of `sample.prompt`.
  std::optional<io::Image> generate_image_grid() const;

  const Recipe& recipe_;
  const ModelBundle& bundle_;
  const distributed::DeviceMesh& mesh_;
};

}  // namespace tandem::train
