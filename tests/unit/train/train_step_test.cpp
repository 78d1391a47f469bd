#include "tandem/train/train_step.h"

#include <algorithm>

#include "support/device_configs.h"
#include "tandem/models/family.h"
#include "tandem/ops/autograd.h"

namespace tandem::train {
namespace {

using at::Tensor;
using tandem::testing::compute_relative_error;

constexpr int32_t kVocabSize = 131;

// Sequences of uneven length, with several documents and uneven numbers of loss targets.
data::PackedSequence make_uneven_sequence(int64_t global_index) {
  const RandomKey key(global_index);
  data::PackedSequence sequence{global_index};
  for (int64_t segment = 0; segment <= global_index % 3; ++segment) {
    sequence.segment_lengths.push_back(1 + (key / "length").uniform_int(segment, 20));
    for (int32_t i = 0; i < sequence.segment_lengths.back(); ++i) {
      const size_t position = sequence.inputs.size();
      sequence.inputs.push_back(key.uniform_int(position, kVocabSize));
      const bool is_loss_target =
          global_index % 8 != 5 && (key / "scored").uniform(position) * 8 >= global_index % 7;
      sequence.targets.push_back(is_loss_target ? (key / "target").uniform_int(position, kVocabSize)
                                                : data::kIgnoreIndex);
    }
  }
  return sequence;
}

StepBatch make_uneven_batch(int64_t first_index) {
  std::vector<data::PackedSequence> sequences(8);
  for (int64_t i = 0; i < 8; ++i) sequences[i] = make_uneven_sequence(first_index + i);
  return StepBatch::from_sequences(sequences);
}

// Records the gradients, and lets a test change them.
struct RecordingReducer : GradientReducer {
  std::function<void(ops::Parameter&)> begin_step() override {
    return [this](ops::Parameter& parameter) {
      ready_gradients[parameter.name()].push_back(parameter.gradient().clone());
    };
  }
  void finish_reduction(const Tensor& /*loss_sum*/) override {
    if (modify_gradient) modify_gradient(parameters->gradient());
    gradient = parameters->gradient().clone();
  }

  const ops::Parameters* parameters = nullptr;
  std::function<void(const Tensor&)> modify_gradient;
  std::map<std::string, std::vector<Tensor>> ready_gradients;
  Tensor gradient;
};

Recipe make_recipe() {
  return {.data = {.length = 32}, .train = {.cuda_graphs = false}, .optimizer = {.lr = 1e-3}};
}

struct TinyTrainer {
  TinyTrainer(const runtime::DeviceConfig& device_config, MicroBatchConfig micro_batch_config,
              const Recipe& recipe = make_recipe())
      : model(models::create_model(models::Config(
            {{"model_type", "gpt2"},
             {"vocab_size", kVocabSize},
             {"n_embd", 48},
             {"n_head", 2},
             {"n_layer", 2},
             {"n_positions", 32},
             // On a GPU the attention dropout masks depend on the micro-batch size.
             {"attn_pdrop",
              device_config.device.is_cuda() && micro_batch_config.micro_batch_size != 3 ? 0
                                                                                         : 0.1}},
            "test"))),
        step(resolve_config(recipe, *model, device_config), *model),
        state{.loss_scale = {1024}, .micro_batch_config = micro_batch_config} {
    model->parameters().initialize(RandomKey(1));
    reducer.parameters = &model->parameters();
  }

  std::optional<StepResult> try_step(double lr, const std::function<bool()>& should_stop) {
    return step.run(make_uneven_batch(state.next_sequence), reducer, lr, state, should_stop);
  }
  StepResult run_step(double lr = 1e-3) { return *try_step(lr, {}); }
  Tensor copy_weights() const { return model->parameters().master().clone(); }

  std::unique_ptr<models::Model> model;
  RecordingReducer reducer;
  TrainStep step;
  RunState state;
};

using OptimizerStep = tandem::testing::DeviceConfigTest;

TEST_P(OptimizerStep, LossAndGradientAreIndependentOfMicroBatchSize) {
  TinyTrainer full_batch(GetParam(), {8});
  const StepResult expected = full_batch.run_step();
  for (const int64_t micro_batch_size : {1, 2, 4, 5}) {
    TinyTrainer accumulated(GetParam(), {micro_batch_size});
    EXPECT_NEAR(accumulated.run_step().loss, expected.loss, get_tolerance());
    EXPECT_LT(compute_relative_error(accumulated.reducer.gradient, full_batch.reducer.gradient),
              get_tolerance())
        << micro_batch_size;
  }
}

TEST_P(OptimizerStep, GradientCheckpointingPreservesLossAndGradient) {
  TinyTrainer baseline(GetParam(), {3, false}), recomputed(GetParam(), {3, true});
  EXPECT_EQ(baseline.run_step().loss, recomputed.run_step().loss);
  EXPECT_LT(compute_relative_error(recomputed.reducer.gradient, baseline.reducer.gradient),
            device().is_cuda() ? get_tolerance() / 10 : 1e-7);
}

TEST_P(OptimizerStep, GradientHookRunsOnceWithTheCompleteGradient) {
  for (const bool recompute : {false, true}) {
    TinyTrainer trainer(GetParam(), {3, recompute});
    trainer.run_step();
    for (const ops::Parameter& parameter : trainer.model->parameters()) {
      const std::vector<Tensor>& reported = trainer.reducer.ready_gradients[parameter.name()];
      ASSERT_EQ(reported.size(), 1) << parameter.name();
      EXPECT_TRUE(reported[0].equal(parameter.view(trainer.reducer.gradient))) << parameter.name();
    }
  }
}

TEST_P(OptimizerStep, NonFiniteGradientChangesNeitherWeightsNorMoments) {
  TinyTrainer trainer(GetParam(), {8});
  trainer.run_step();
  const Tensor weights = trainer.copy_weights();
  const Tensor moment = trainer.step.optimizer().get_state().at("tokens/first_moment").clone();
  trainer.reducer.modify_gradient = [](const Tensor& gradient) { gradient[3].fill_(NAN); };
  EXPECT_TRUE(trainer.run_step().skipped);
  EXPECT_TRUE(trainer.copy_weights().equal(weights));
  EXPECT_TRUE(trainer.step.optimizer().get_state().at("tokens/first_moment").equal(moment));
  EXPECT_EQ(trainer.state.step, 2);
  EXPECT_EQ(trainer.state.optimizer_step_count, 1);

  trainer.reducer.modify_gradient = nullptr;
  EXPECT_FALSE(trainer.run_step().skipped);
  EXPECT_EQ(trainer.state.consecutive_skip_count, 0);
}

TEST_P(OptimizerStep, WeightDecaySkipsNormWeightsAndBiases) {
  Recipe recipe = make_recipe();
  recipe.optimizer.weight_decay = 0.5;
  TinyTrainer trainer(GetParam(), {8}, recipe);
  for (ops::Parameter& parameter : trainer.model->parameters()) parameter.master().add_(0.01);
  const Tensor before = trainer.copy_weights();
  trainer.reducer.modify_gradient = [](const Tensor& gradient) { gradient.zero_(); };
  trainer.run_step(0.5);
  for (const ops::Parameter& parameter : trainer.model->parameters()) {
    const double factor = parameter.spec().shape.size() == 1 ? 1 : 0.75;
    EXPECT_TRUE(parameter.master().equal(parameter.view(before).mul(factor))) << parameter.name();
  }
}

TEST_P(OptimizerStep, SmallUpdatesAccumulateInMasterWeights) {
  TinyTrainer trainer(GetParam(), {8});
  const ops::Parameter& norm_weight =
      *std::ranges::find(trainer.model->parameters(), "final_norm.weight", &ops::Parameter::name);
  trainer.reducer.modify_gradient = [&](const Tensor& gradient) {
    norm_weight.view(gradient.zero_()).fill_(0.01);
  };
  for (int i = 0; i < 100; ++i) trainer.run_step(1e-5);
  EXPECT_NEAR(norm_weight.master()[0].item<double>(), 1 - 1e-3, 1e-5);
}

TEST_P(OptimizerStep, InterruptedStepHasNoEffect) {
  TinyTrainer uninterrupted(GetParam(), {2}), stopped(GetParam(), {2});
  int call_count = 0;
  EXPECT_FALSE(stopped.try_step(1e-3, [&] { return ++call_count == 3; }));
  EXPECT_EQ(stopped.run_step().loss, uninterrupted.run_step().loss);
  EXPECT_LT(compute_relative_error(stopped.reducer.gradient, uninterrupted.reducer.gradient),
            get_tolerance() / 10);
}

TEST_P(OptimizerStep, Float16LossScaleConvergesAndMatchesFloat32) {
  if (type() != at::kHalf) return;
  TinyTrainer fp16_trainer(GetParam(), {2});
  fp16_trainer.state.loss_scale = {0x1p30};
  StepResult result = fp16_trainer.run_step();
  ASSERT_TRUE(result.skipped);
  while (result.skipped && fp16_trainer.state.step < 30) {
    fp16_trainer.state.next_sequence = 0;
    result = fp16_trainer.run_step();
  }
  EXPECT_EQ(fp16_trainer.state.loss_scale.value, 0x1p31 / (1 << fp16_trainer.state.step));
  EXPECT_EQ(fp16_trainer.state.consecutive_skip_count, 0);

  TinyTrainer fp32_trainer({device(), runtime::Precision::kFloat32}, {8});
  EXPECT_NEAR(result.gradient_norm / fp32_trainer.run_step().gradient_norm, 1, get_tolerance());
  const auto moment = [](TinyTrainer& trainer) {
    return trainer.step.optimizer().get_state().at("tokens/first_moment");
  };
  EXPECT_LT(compute_relative_error(moment(fp16_trainer), moment(fp32_trainer)),
            2 * get_tolerance());

  const double converged_scale = fp16_trainer.state.loss_scale.value;
  fp16_trainer.state.loss_scale.finite_step_count = optim::LossScale::kGrowthInterval - 1;
  fp16_trainer.state.next_sequence = 0;
  fp16_trainer.reducer.modify_gradient = [](const Tensor& gradient) { gradient.zero_(); };
  fp16_trainer.run_step();
  EXPECT_EQ(fp16_trainer.state.loss_scale.value, 2 * converged_scale);
}

TEST_P(OptimizerStep, PackedDocumentLossesMatchUnpacked) {
  const TinyTrainer trainer(GetParam(), {8});
  const auto compute_losses = [&](const data::PackedSequence& sequence) {
    const at::NoGradGuard no_gradients;
    const models::Batch batch = models::make_batch({&sequence, 1}, device());
    return objectives::make_objective({})
        ->compute_loss(*trainer.model, batch, {batch.rows}, objectives::kUnitScales)
        .per_target;
  };
  for (ops::Parameter& parameter : trainer.model->parameters()) parameter.master().mul_(4);
  trainer.model->parameters().refresh_compute();
  const Tensor packed = compute_losses({0, {9, 8, 7, 1, 2, 3, 4}, {8, 7, 0, 2, 3, 4, 0}, {3, 4}});
  const Tensor unpacked = compute_losses({0, {1, 2, 3, 4}, {2, 3, 4, 0}, {4}});
  const Tensor concatenated =
      compute_losses({0, {9, 8, 7, 1, 2, 3, 4}, {8, 7, 0, 2, 3, 4, 0}, {7}});
  EXPECT_LT(compute_relative_error(packed.slice(0, 3), unpacked), get_tolerance());
  EXPECT_GT(compute_relative_error(concatenated.slice(0, 3), unpacked), 0.05);
}

TANDEM_ON_EACH_DEVICE_CONFIG(OptimizerStep);

}  // namespace
}  // namespace tandem::train
