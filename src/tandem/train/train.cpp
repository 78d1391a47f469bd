#include "tandem/train/train.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include "tandem/io/hash.h"
#include "tandem/io/progress_counter.h"
#include "tandem/io/remote.h"
#include "tandem/runtime/nccl.h"
#include "tandem/train/image_tokenizer_recipe.h"
#include "tandem/train/samples.h"
#include "tandem/train/trainer.h"

namespace tandem::train {
namespace {

TrainResult train_model(Recipe recipe, StartMode start_mode, distributed::Transport* transport,
                        const EngineFactory& make_engine) {
  const auto gpus = runtime::create_gpu_transport(transport, recipe.train.device);
  const distributed::DeviceMesh mesh(gpus ? gpus.get() : transport, recipe.parallel.tensor);
  RunSetup setup(std::move(recipe), start_mode, mesh);
  SampleCallback samples(setup.config().recipe, setup.bundle(), mesh);
  Trainer trainer(setup, make_engine, {&samples});
  if (trainer.run()) return {.sample = samples.generate_text()};
  spdlog::info("stopped at step {}; the same command resumes the run", trainer.state().step);
  return {.stop_signal = trainer.get_global_stop_signal()};
}

}  // namespace

int train_image_tokenizer(const Recipe& recipe) {
  auto tokenizer_recipe = load_image_tokenizer_recipe(recipe);
  if (!tokenizer_recipe || tokenizer_recipe->output.empty()) return 0;
  // The ranks of a host acquire the lock one at a time, and all but the first find the run
  // finished.
  const std::string name =
      io::Hash().add(absolute(io::Path(tokenizer_recipe->output)).string()).to_hex();
  io::File lock(io::get_cache_directory("pictures") / (name + ".lock"), O_RDWR | O_CREAT);
  lock.lock(/*wait=*/true);
  spdlog::info("training the image tokenizer first, with {}", tokenizer_recipe->source);
  tokenizer_recipe->train.device = recipe.train.device;
  const int stop_signal = train_model(std::move(*tokenizer_recipe), StartMode::kResume, nullptr,
                                      make_synchronous_engine)
                              .stop_signal;
  // Encoding the images comes next, and may take longer than parallel.progress_timeout.
  io::progress_counter = 0;
  return stop_signal;
}

TrainResult train(Recipe recipe, StartMode start_mode, distributed::Transport* transport,
                  const EngineFactory& make_engine) {
  if (recipe.output.empty())
    recipe.throw_config_error("there is no output; set it to a directory for the run");
  if (const int signal = train_image_tokenizer(recipe)) return {signal};
  return train_model(std::move(recipe), start_mode, transport, make_engine);
}

}  // namespace tandem::train
