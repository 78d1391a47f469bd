#pragma once

#include "tandem/train/engine.h"
#include "tandem/train/run_setup.h"

namespace tandem::train {

struct TrainResult {
  int stop_signal = 0;  // the signal that interrupted the run, or 0
  std::optional<std::string> sample;
};

// If `model.image_tokenizer` names a recipe, trains that recipe to completion. Returns the signal
// that stopped it, or 0.
int train_image_tokenizer(const Recipe& recipe);

// Validates the recipe, trains, and exports the model. It trains the image tokenizer first.
TrainResult train(Recipe recipe, StartMode start_mode, distributed::Transport* transport,
                  const EngineFactory& make_engine = make_synchronous_engine);

}  // namespace tandem::train
