#include "tandem/train/trainer.h"

#include <ATen/core/grad_mode.h>
#include <spdlog/spdlog.h>

#include <chrono>

#include "tandem/core/phases.h"
#include "tandem/data/objectives/synthetic.h"
#include "tandem/io/progress_counter.h"
#include "tandem/logging/progress.h"
#include "tandem/runtime/runtime.h"
#include "tandem/train/export.h"
#include "tandem/train/run_schedule.h"
#include "tandem/train/run_summary.h"

namespace tandem::train {

Trainer::Trainer(RunSetup& setup, const EngineFactory& make_engine,
                 std::vector<TrainerCallback*> callbacks)
    : setup_(setup),
      config_(setup.config()),
      mesh_(setup.mesh()),
      model_(*setup.bundle().model),
      callbacks_(std::move(callbacks)),
      state_(setup.initial_state()),
      peak_tokens_per_second_(log_run_summary(setup)),
      engine_(make_engine({config_, mesh_, model_, setup.data().train.dataset, state_})) {
  setup.load_weights(*engine_, state_);
  lora_base_ = setup.create_output_directory();
  engine_->on_train_begin(state_);
  previous_step_ = state_.step - 1;

  checkpoint::Storage& storage = setup.storage();
  writer_.emplace(storage, mesh_, config_.recipe.checkpoint, model_, *engine_,
                  *setup.bundle().tokenizer, lora_base_);
  if (!mesh_.world.is_root()) return;
  metrics_logger_.emplace(
      logging::MetricsLogger::Destination{
          .directory = storage.local_directory(),
          .url = storage.get_location(""),
          .upload = [&storage](const std::string& file) { storage.upload(file); }},
      config_.recipe.log, state_.step, state_.validated_step);
}

int Trainer::get_global_stop_signal() const {
  return mesh_.world.all_reduce_max(runtime::get_stop_signal());
}

// Multiple ranks stop only between optimizer steps, where they can agree to.
std::function<bool()> Trainer::make_stop_callback() const {
  return [this] {
    io::report_progress();
    return mesh_.world.size() == 1 && get_global_stop_signal() != 0;
  };
}

bool Trainer::run() {
  runtime::catch_stop_signals();
  io::start_progress_counter();
  has_finite_initial_weights_ = has_finite_weights();
  take_phase_seconds();
  validate_and_save();

  run_steps();
  engine_->on_train_end(state_);
  if (state_.step > 0 && has_diverged()) {
    writer_->wait();
    throw std::runtime_error(std::format(
        "the loss is not finite at step {}, so that step is neither saved nor exported. The "
        "checkpoints and any earlier export are untouched; try a lower optimizer.lr with "
        "--allow-changes",
        state_.step));
  }
  if (state_.step > 0) save_checkpoint(/*in_background=*/false);
  if (!state_.is_finished() && is_finished()) {
    spdlog::info(
        "ended early at step {}: {} validations without improvement{}. Raise eval.patience to "
        "continue",
        state_.step, state_.validations_since_best,
        state_.best_step ? std::format(" since step {}", *state_.best_step) : "");
  }
  if (!is_finished() || state_.validated_step != state_.step) return false;
  export_run(config_.recipe, setup_.bundle(), state_, lora_base_, setup_.storage(), mesh_);
  return true;
}

void Trainer::run_steps() {
  const Recipe& recipe = config_.recipe;
  logging::ProgressBar progress(state_.step, compute_last_step(config_.stages, state_),
                                peak_tokens_per_second_);
  double seconds = 0, tokens = 0;  // since the last logged step
  while (!is_finished() && get_global_stop_signal() == 0) {
    previous_step_ = state_.step;
    const auto start = std::chrono::steady_clock::now();
    const auto result = engine_->run_step(state_, make_stop_callback());
    enter_phase(Phase::kOther);
    if (!result) break;
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    tokens += result->token_count;

    const bool should_log =
        is_interval_reached(recipe.log.interval) || state_.is_finished() || result->skipped;
    progress.show({state_.step, result->loss, tokens / seconds, should_log});
    if (should_log) log_step(*result, std::exchange(tokens, 0) / std::exchange(seconds, 0));
    if (state_.consecutive_skip_count >= recipe.train.max_consecutive_skips) {
      writer_->wait();
      throw std::runtime_error(std::format(
          "stopped at step {} after {} consecutive steps whose loss or gradient was not finite. "
          "The checkpoints are untouched; try a lower optimizer.lr with --allow-changes",
          state_.step, state_.consecutive_skip_count));
    }
    validate_and_save();
  }
}

bool Trainer::is_finished() const {
  const int64_t patience = config_.recipe.eval.patience;
  return state_.is_finished() || (patience > 0 && state_.validations_since_best >= patience);
}

bool Trainer::is_interval_reached(int64_t interval) const {
  return interval > 0 && state_.step / interval != previous_step_ / interval;
}

void Trainer::log_step(const StepResult& result, double tokens_per_second) {
  nlohmann::ordered_json record = {{"step", state_.step},
                                   {"loss", result.loss},
                                   {"lr", result.lr},
                                   {"grad_norm", result.gradient_norm},
                                   {"tokens", state_.token_count},
                                   {"tokens_per_s", std::round(10 * tokens_per_second) / 10}};
  for (const auto& [name, value] : result.terms) record[name] = value;
  if (result.skipped) {
    record["skipped"] = true;
    spdlog::warn("step {} skipped: loss {:.4g}, gradient norm {:.4g}", state_.step, result.loss,
                 result.gradient_norm);
  }
  if (metrics_logger_) metrics_logger_->log_step(record, take_phase_seconds(), state_.swarm);
}

void Trainer::validate_and_save() {
  const Recipe& recipe = config_.recipe;
  const int64_t step = state_.step;
  writer_->poll();
  const bool is_first = state_.validated_step < 0;
  const bool is_periodic = !is_first && is_interval_reached(config_.eval_interval);
  if (state_.validated_step < step && (is_first || is_periodic || is_finished())) {
    enter_phase(Phase::kValidation);
    engine_->run_with_global_weights([&] { run_validation(is_periodic); });
    enter_phase(Phase::kOther);
  }
  // The last step is saved by `run`, which needs no staging for it.
  if (step == 0 || is_finished() || get_global_stop_signal() != 0) return;
  if (is_interval_reached(recipe.checkpoint.every) ||
      is_interval_reached(recipe.checkpoint.keep_every) ||
      (keeps_best_checkpoint(recipe) && state_.best_step == step)) {
    // Diverged weights must not displace the valid checkpoints.
    if (!has_diverged()) save_checkpoint(setup_.memory_plan().can_save_async);
  }
}

// A step's loss is computed before the weights change, so the new weights get a forward pass too.
bool Trainer::has_diverged() const {
  const bool has_symptom =
      state_.consecutive_skip_count > 1 || non_finite_validation_step_ == state_.step;
  return mesh_.world.all_reduce_max(has_symptom ? 1 : 0) > 0 ||
         (has_finite_initial_weights_ && !has_finite_weights());
}

bool Trainer::has_finite_weights() const {
  bool is_finite = true;
  engine_->run_with_global_weights([&] {
    const at::NoGradGuard no_gradients;
    // A norm layer turns activations whose squares overflow into zeros, and so into a finite loss.
    const at::Tensor& weights = model_.parameters().master();
    is_finite &= std::isfinite(weights.norm().item<float>());
    const std::vector sequences = {data::make_random_sequence(
        config_.recipe.data, setup_.bundle().tokenizer->size(), /*global_index=*/0)};
    const models::Batch batch = models::make_batch(sequences, model_.device());
    if (batch.targets.size() == 0) return;
    is_finite &= std::isfinite(
        config_.objective->compute_loss(model_, batch, {batch.rows}, objectives::kUnitScales)
            .sums[0]
            .item<double>());
  });
  return mesh_.world.all_reduce_max(is_finite ? 0 : 1) == 0;
}

void Trainer::run_validation(bool is_periodic) {
  const auto validation = setup_.validator().run(state_.main_micro_batch_config.micro_batch_size,
                                                 mesh_.data, make_stop_callback());
  if (!validation) return;
  state_.validated_step = state_.step;
  if (!validation->results.empty()) {
    spdlog::info("validation at step {}{}", state_.step, validation->summary);
    if (metrics_logger_) metrics_logger_->log_validation(state_.step, validation->results);
    if (validation->results.contains("sets") && !std::isfinite(validation->loss)) {
      non_finite_validation_step_ = state_.step;
    }
    update_best_metric(*validation, is_periodic);
  }
  if (state_.step == 0 || get_global_stop_signal() != 0 ||
      non_finite_validation_step_ == state_.step)
    return;
  for (TrainerCallback* callback : callbacks_)
    callback->on_validation_end(state_, metrics_logger_ ? &*metrics_logger_ : nullptr);
}

// `eval.patience` counts only periodic validations, so that an extended run matches a run that was
// that long from the start.
void Trainer::update_best_metric(const ValidationResult& validation, bool is_periodic) {
  const optim::ScheduleOptions& schedule = config_.recipe.schedule;
  // Scores on different validation data are not comparable.
  const bool is_comparable = validation.score_fingerprint == state_.best_score_fingerprint;
  if (state_.step > 0 && std::isfinite(validation.score) &&
      (!is_comparable || validation.score < state_.best_score)) {
    if (!is_comparable && state_.best_step) state_.plateau.best.reset();
    state_.best_step = state_.step;
    state_.best_score = validation.score;
    state_.best_score_fingerprint = validation.score_fingerprint;
    state_.validations_since_best = 0;
  } else if (is_periodic) {
    ++state_.validations_since_best;
  }
  if (!is_periodic || schedule.name != optim::ScheduleOptions::Name::kPlateau) return;
  const double previous_lr = compute_learning_rate(config_, state_);
  state_.plateau.observe(schedule, validation.loss);
  if (const double lr = compute_learning_rate(config_, state_); lr < previous_lr) {
    spdlog::info("the validation loss has plateaued; reducing the learning rate to {:.3g}", lr);
  }
}

void Trainer::save_checkpoint(bool in_background) {
  // The metrics of a checkpoint's steps are flushed before the checkpoint is written.
  enter_phase(Phase::kCheckpoint);
  if (metrics_logger_) metrics_logger_->sync(state_.swarm);
  engine_->run_with_global_weights([&] {
    writer_->save({state_.step, encode_run_state(state_),
                   keeps_best_checkpoint(config_.recipe) ? state_.best_step : std::nullopt,
                   in_background});
  });
  enter_phase(Phase::kOther);
}

}  // namespace tandem::train
