// Complete models on a GPU: compared with the CPU, and run as CUDA graphs.
#include <ATen/ops/cat.h>

#include "support/device_configs.h"
#include "support/operator_observer.h"
#include "tandem/data/objectives/synthetic.h"
#include "tandem/models/family.h"
#include "tandem/models/lora.h"
#include "tandem/ops/autograd.h"
#include "tandem/ops/dispatch.h"
#include "tandem/train/model_bundle.h"
#include "tandem/train/train_step.h"

namespace tandem::train {
namespace {

using at::Tensor;
using tandem::testing::compute_relative_error;

constexpr int32_t kVocabSize = 131;

// Attention has no dropout here, since the libraries generate their own masks. The z-loss is small,
// since its gradient is discontinuous where rounding changes which logit is the largest.
const std::map<std::string, std::string> kConfigs = {
    {"gpt2", R"({"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 2, "attn_pdrop": 0})"},
    {"gptj", R"({"model_type": "gptj", "n_embd": 32, "n_head": 2, "n_layer": 2, "rotary_dim": 8})"},
    {"mesh_gptj",
     R"({"model_type": "mesh_gptj", "n_embd": 32, "n_head": 2, "n_layer": 2, "block": "gated",
        "norm": "scalenorm-bias", "position_embedding": "t5", "z_loss": 1e-3, "resid_pdrop": 0.1})"},
    {"llama",
     R"({"model_type": "llama", "hidden_size": 30, "intermediate_size": 45, "num_hidden_layers": 2,
        "num_attention_heads": 3, "num_key_value_heads": 1})"},
    {"qwen2",
     R"({"model_type": "qwen2", "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2})"},
    {"qwen3",
     R"({"model_type": "qwen3", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16})"},
    {"t5",
     R"({"model_type": "t5", "d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 2, "num_layers": 1,
        "feed_forward_proj": "gated-gelu", "dropout_rate": 0})"},
    {"albert",
     R"({"model_type": "albert", "embedding_size": 16, "hidden_size": 32, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_dropout_prob": 0.1})"},
    {"lean_albert", R"({"model_type": "lean_albert", "embedding_size": 16, "hidden_size": 32,
        "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2})"},
    {"dalle",
     R"({"model_type": "dalle", "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2,
        "head_dim": 16, "text_length": 7, "image_side": 5, "image_codes": 19, "dropout": 0.1})"}};

// A small model with a recipe for it.
struct Experiment {
  Experiment(const std::string& family, int64_t lora_rank = 0,
             const nlohmann::json& overrides = nlohmann::json::object()) {
    nlohmann::json config = nlohmann::json::parse(kConfigs.at(family));
    config["vocab_size"] = kVocabSize;
    config.update(overrides);
    model = models::create_model(models::Config(config, "test"));
    recipe.lora.rank = lora_rank;
    models::apply_lora_and_freeze(*model, recipe.lora, {}, /*trains_token_embeddings=*/false);
    recipe.data.objective = models::find_family(model->config()).objectives[0];
    recipe.data.length = 32;
    resolve_data_options(recipe.data, *model, "");
    recipe.optimizer.resolve_defaults(false, 32);
  }

  TrainStep make_step(const runtime::DeviceConfig& device_config) const {
    return {resolve_config(recipe, *model, device_config), *model};
  }

  void initialize() const {
    model->parameters().initialize(RandomKey(1));
    // An adapter's `up` starts at 0, which would hide the gradient of its `down`.
    for (ops::Parameter& parameter : model->parameters()) {
      if (!parameter.is_adapter) continue;
      parameter.write(
          [](const Tensor& values) { values.normal_(0, 0.05, at::detail::createCPUGenerator(2)); });
    }
  }

  // A decoder's sequences are packed documents of random lengths, in which some tokens have no
  // target.
  std::vector<data::PackedSequence> make_sequences(int64_t first, int64_t count) const {
    std::vector<data::PackedSequence> sequences;
    for (int64_t global_index = first; global_index < first + count; ++global_index) {
      data::PackedSequence& sequence =
          sequences.emplace_back(data::make_random_sequence(recipe.data, kVocabSize, global_index));
      if (recipe.data.objective != data::Objective::kCausal) continue;
      const RandomKey key(global_index);
      const auto length = static_cast<int32_t>(sequence.inputs.size() - key.uniform_int(0, 4));
      const auto boundary = static_cast<int32_t>(1 + key.uniform_int(1, length - 1));
      sequence.inputs.resize(length);
      sequence.targets.resize(length);
      sequence.segment_lengths = {boundary, length - boundary};
      std::fill_n(sequence.targets.begin(), first_target + key.uniform_int(2, 2),
                  data::kIgnoreIndex);
    }
    return sequences;
  }

  std::unique_ptr<models::Model> model;
  Recipe recipe;
  int64_t first_target = 0;
};

// The loss sums and then each parameter's gradient.
ops::Tensors compute_gradients(TrainStep& train_step,
                               std::span<const data::PackedSequence> sequences,
                               const TrainStep::PassOptions& pass) {
  ops::Tensors results{train_step.accumulate_gradients(sequences, pass).value().cpu()};
  for (const ops::Parameter& parameter : train_step.model().parameters()) {
    results.push_back(parameter.gradient().cpu().flatten().clone());
  }
  train_step.model().parameters().gradient().zero_();
  return results;
}

class Training : public tandem::testing::DeviceConfigTest {
 protected:
  void expect_same_gradients(const ops::Tensors& actual, const ops::Tensors& expected) const {
    EXPECT_LT(compute_relative_error(actual[0], expected[0]), get_tolerance());
    const Tensor all = at::cat(at::TensorList(expected).slice(1));
    EXPECT_LT(compute_relative_error(at::cat(at::TensorList(actual).slice(1)), all),
              get_tolerance());
    // A tensor's gradient may be 0 except for rounding, such as that of a key bias.
    const double min_norm = 1e-2 * all.norm().item<double>();
    for (size_t i = 1; i < expected.size(); ++i) {
      EXPECT_LT(actual[i].sub(expected[i]).norm().item<double>(),
                3 * get_tolerance() * std::max(min_norm, expected[i].norm().item<double>()))
          << "parameter " << i - 1;
    }
  }
};

TEST_P(Training, EveryFamilyMatchesCpuLossAndGradients) {
  for (const auto& [family, config] : kConfigs) {
    for (const int64_t lora_rank : {0, 4}) {
      if (family == "dalle" && lora_rank > 0) continue;
      SCOPED_TRACE(std::format("{}, LoRA rank {}", family, lora_rank));
      const auto run = [&](const runtime::DeviceConfig& device_config) {
        Experiment experiment(family, lora_rank);
        experiment.recipe.train.cuda_graphs = false;
        TrainStep train_step = experiment.make_step(device_config);
        experiment.initialize();
        return compute_gradients(train_step, experiment.make_sequences(0, 3),
                                 {{3, /*recompute=*/lora_rank == 0}, {{1, 2}}});
      };
      const int64_t fallback_count = ops::get_fallback_count();
      const ops::Tensors actual = run(GetParam());
      EXPECT_EQ(ops::get_fallback_count(), fallback_count);
      const tandem::testing::RealCpuScope cpu;
      expect_same_gradients(actual, run({c10::kCPU, GetParam().precision}));
    }
  }
}

TEST_P(Training, GraphReplayMatchesEagerGradients) {
  for (const char* family : {"gpt2", "mesh_gptj", "qwen3", "t5", "albert"}) {
    SCOPED_TRACE(family);
    const int64_t lora_rank = family == std::string("qwen3") ? 4 : 0;
    Experiment graphed(family, lora_rank), eager(family, lora_rank);
    eager.recipe.train.cuda_graphs = false;
    // With few targets, only their tokens reach the head.
    if (lora_rank > 0) graphed.first_target = 19;
    TrainStep actual = graphed.make_step(GetParam()), expected = eager.make_step(GetParam());
    graphed.initialize();
    eager.initialize();
    for (int64_t step = 0; step < 4; ++step) {
      const std::vector<data::PackedSequence> sequences = graphed.make_sequences(2 * step, 2);
      const TrainStep::PassOptions pass{{2, /*recompute=*/lora_rank > 0},
                                        {{1.0 + step, 4.0 - step}}};
      expect_same_gradients(compute_gradients(actual, sequences, pass),
                            compute_gradients(expected, sequences, pass));
    }
    EXPECT_GE(actual.graphs().get_replay_count(), 2);
    EXPECT_EQ(expected.graphs().get_replay_count(), 0);
  }
}

// With the `flash` backend, attention dropout needs a seed from the host, which prevents graph
// capture.
nlohmann::json get_attention_dropout_config() {
  const int major = runtime::get_gpu().capability / 10;
  return {{"attn_pdrop", major == 9 || major == 10 ? 0.25 : 0}, {"n_layer", 1}};
}

TEST_P(Training, GraphReplayUsesCurrentBatchDropoutMasks) {
  const auto compute_last_gradients = [&](int64_t first_step, int64_t replay_count) {
    Experiment experiment("gpt2", 0, get_attention_dropout_config());
    TrainStep train_step = experiment.make_step(GetParam());
    experiment.initialize();
    ops::Tensors gradients;
    for (int64_t step = first_step; step < 3; ++step) {
      gradients = compute_gradients(train_step, experiment.make_sequences(2 * step, 2),
                                    {{2}, objectives::kUnitScales});
    }
    EXPECT_EQ(train_step.graphs().get_replay_count(), replay_count);
    return gradients;
  };
  expect_same_gradients(compute_last_gradients(0, 2), compute_last_gradients(2, 0));
}

TEST_P(Training, OneCaptureServesFiftyMicroBatchesWithOneSynchronizationPerStep) {
  constexpr int64_t kStepCount = 11, kMicroBatchesPerStep = 5, kMicroBatchSize = 2;
  const auto train = [&](bool graphs, int64_t& synchronization_count) {
    Experiment experiment("gpt2", 0, get_attention_dropout_config());
    experiment.recipe.train.batch_size = kMicroBatchesPerStep * kMicroBatchSize;
    if (!graphs) experiment.recipe.train.cuda_graphs = false;
    TrainStep train_step = experiment.make_step(GetParam());
    experiment.initialize();
    RunState state{.micro_batch_config = {kMicroBatchSize}};
    GradientReducer reducer;
    const auto run_step = [&] {
      const StepBatch batch = StepBatch::from_sequences(
          experiment.make_sequences(state.next_sequence, experiment.recipe.train.batch_size));
      return train_step.run(batch, reducer, 1e-2, state)->loss;
    };
    // The first step also checks the kernels.
    std::vector<double> losses{run_step()};
    const tandem::testing::OperatorObserver observer(
        [&](const auto& op, const auto& arguments, const auto&) {
          if (tandem::testing::is_synchronizing(op, arguments)) ++synchronization_count;
        });
    while (state.step < kStepCount) losses.push_back(run_step());
    const CudaGraphRunner& runner = train_step.graphs();
    EXPECT_EQ(runner.get_capture_count(), graphs ? 1 : 0);
    EXPECT_EQ(runner.get_replay_count(), graphs ? kStepCount * kMicroBatchesPerStep - 1 : 0);
    return losses;
  };
  int64_t with_graphs = 0, without_graphs = 0;
  const std::vector<double> actual = train(true, with_graphs),
                            expected = train(false, without_graphs);
  EXPECT_EQ(with_graphs, kStepCount - 1);
  EXPECT_EQ(without_graphs, kStepCount - 1);
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_NEAR(actual[i], expected[i], get_tolerance() * expected[i]) << "step " << i;
}

TANDEM_ON_EACH_GPU(Training);

}  // namespace
}  // namespace tandem::train
