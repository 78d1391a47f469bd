// Third-party logging backends. Any call may throw, which disables that sink.
#pragma once

#include <memory>

#include "tandem/io/image.h"
#include "tandem/logging/options.h"

namespace tandem::logging {

using Scalars = std::vector<std::pair<std::string, double>>;

class Sink {
 public:
  virtual ~Sink() = default;

  virtual void log_scalars(int64_t step, const Scalars& values) = 0;
  virtual void log_text(int64_t step, const std::string& text) = 0;
  virtual void log_image(int64_t step, const io::Image& image, const io::Path& png_path) = 0;
};

// Appends to an event file. Readers discard earlier files' events from `first_step` on.
std::unique_ptr<Sink> open_tensorboard(const io::Path& file, int64_t first_step);

// Starts W&B's Python client for the run in `directory`. Only the sink's destructor waits for it.
std::unique_ptr<Sink> open_wandb(const LogOptions::Wandb& options, const io::Path& directory);

}  // namespace tandem::logging
