#include "tandem/models/builtin.h"

#include "tandem/models/albert/albert.h"
#include "tandem/models/dalle/dalle.h"
#include "tandem/models/gpt2/gpt2.h"
#include "tandem/models/gptj/gptj.h"
#include "tandem/models/llama/llama.h"
#include "tandem/models/qwen2/qwen2.h"
#include "tandem/models/qwen3/qwen3.h"
#include "tandem/models/t5/t5.h"
#include "tandem/models/vqgan/vqgan.h"

namespace tandem::models {

std::deque<Family> make_builtin_families() {
  return {gpt2::make_family(),  gptj::make_family(),   gptj::make_mesh_family(),
          t5::make_family(),    albert::make_family(), albert::make_lean_family(),
          llama::make_family(), qwen2::make_family(),  qwen3::make_family(),
          dalle::make_family(), vqgan::make_family()};
}

std::string get_default_model_type() { return "gpt2"; }

Config make_tiny_config(int64_t vocab_size) {
  return {{{"model_type", "gpt2"},
           {"vocab_size", vocab_size},
           {"n_embd", 64},
           {"n_head", 2},
           {"n_layer", 2}},
          "the test model"};
}

Config import_autoencoder(const io::Path& checkpoint, NamedTensors& weights) {
  return vqgan::import_taming_checkpoint(checkpoint, weights);
}

}  // namespace tandem::models
