#include "tandem/swarm/peer/worker.h"

#include <ATen/ops/from_blob.h>
#include <spdlog/spdlog.h>

#include <cmath>

#include "tandem/core/error.h"
#include "tandem/core/integers.h"
#include "tandem/swarm/peer/snapshot.h"
#include "tandem/swarm/protocol/wire.h"
#include "tandem/train/corpus.h"

namespace tandem::swarm {
namespace {

using train::RunState;

constexpr auto kPowerSgdBasesKey = "swarm/powersgd_bases";

// A snapshot's first chunk.
struct SnapshotHeader {
  std::string contribution_stats, cursor;
  int64_t token_count = 0, optimizer_step_count = 0, consecutive_skip_count = 0;
  double loss = 0, lr = 0;

  auto fields() {
    return std::tie(contribution_stats, cursor, token_count, optimizer_step_count,
                    consecutive_skip_count, loss, lr);
  }
  bool is_valid() const {
    return token_count >= 0 && optimizer_step_count >= 0 && consecutive_skip_count >= 0;
  }
};

ContributionStats load_contribution_stats(const train::EngineContext& context,
                                          const Invitation& invitation) {
  ContributionStats contribution_stats{invitation.compute_swarm_id()};
  if (!context.state.swarm.empty())
    contribution_stats = ContributionStats::parse(context.state.swarm);
  if (contribution_stats.swarm_id != invitation.compute_swarm_id() ||
      (context.state.swarm.empty() && context.state.step > 0)) {
    throw UserError(
        "{} contains a run that does not belong to this swarm; set output to another directory",
        context.config.recipe.output);
  }
  if (context.data.get_fingerprint() != invitation.data_fingerprint ||
      context.state.end_sequence != invitation.sample_count) {
    throw UserError(
        "the local data differs from the swarm's training data. Remove your own data settings; if "
        "there are none, its source has changed since the swarm was created");
  }
  return contribution_stats;
}

void log_contribution_warnings(const ApplyTask& task) {
  for (const Commit::Contributor& contributor : task.commit.contributors) {
    if (contributor.key == 0) {
      spdlog::warn("round {}: dropped {} samples of {}, whose gradient was not finite",
                   task.head.round, contributor.sample_count, contributor.name);
    } else if (contributor.factor < 1) {
      spdlog::warn("round {}: the gradient of {} was too large, and is scaled by {:.2g}",
                   task.head.round, contributor.name, contributor.factor);
    }
  }
}

}  // namespace

TaskExecutor::TaskExecutor(const train::EngineContext& context, PeerConfig& config)
    : config_(config),
      batch_size_(context.config.stages.main.batch_size),
      group_(context.mesh.world),
      sequences_(train::make_training_iterator(
          context.config.recipe,
          context.data.with_sequence_length(context.config.stages.main.sequence_length))),
      contribution_stats_(load_contribution_stats(context, config.invitation)) {
  const bool is_diloco = config.swarm_config.options.mode == train::SwarmOptions::Mode::kDiloco;
  algorithm_ = (is_diloco ? make_diloco : make_gradient_averaging)(context, config);
  sequences_.restore_cursor(context.state.cursor);
}

TaskResult TaskExecutor::execute_task(const Task& task, RunState& state) {
  return std::visit([&](const auto& alternative) { return handle_task(alternative, state); }, task);
}

TaskResult TaskExecutor::handle_task(const ComputeTask& task, RunState& state) {
  const std::vector<int64_t> global_indices = task.samples.to_vector();
  std::vector<data::PackedSequence> sequences;
  for (size_t i = group_.rank(); i < global_indices.size(); i += group_.size()) {
    sequences.push_back(sequences_.get_sequence(global_indices[i]));
  }
  const train::StepBatch step_batch = train::StepBatch::from_sequences(std::move(sequences));
  task.round == kCalibrationRound ? algorithm_->measure_throughput(step_batch, state)
                                  : algorithm_->add_samples(task, step_batch, state);
  return {.preferred_batch_size = compute_balanced_chunk_size(
              algorithm_->get_max_batch_size(task.expected_sample_count),
              state.micro_batch_config.micro_batch_size * group_.size())};
}

TaskResult TaskExecutor::handle_task(const EncodeTask& task, RunState& state) {
  const AveragingAlgorithm::LocalUpdate update =
      algorithm_->get_local_update(config_.swarm_config.get_first_pass(task.round), state);
  if (!update.stats.is_valid()) return {};
  auto [chunks, norm] =
      config_.compressor.encode_update(task.round, update.values.data_ptr<float>());
  return {.chunks = std::move(chunks), .norm = norm, .stats = update.stats};
}

TaskResult TaskExecutor::handle_task(const ApplyTask& task, RunState& state) {
  if (task.head.round % config_.swarm_config.get_pass_count() != 0) {
    config_.compressor.decode_sum(task.head.round, task.sums, task.is_included, nullptr);
    contribution_stats_.head = task.head;
    sync_run_state(state);
    return {.weight_sample = sample_weights()};
  }
  log_contribution_warnings(task);
  const Tensor sum =
      algorithm_->get_sum_buffer(config_.swarm_config.get_first_pass(task.head.round), state);
  config_.compressor.decode_sum(task.head.round, task.sums, task.is_included,
                                sum.data_ptr<float>());
  const int64_t previous_token_count = result_.token_count;
  result_ = algorithm_->apply_round(
      task, sum, /*is_usable=*/task.head.sample_count > contribution_stats_.head.sample_count,
      state);
  state.consecutive_skip_count = result_.skipped ? state.consecutive_skip_count + 1 : 0;
  state.token_count +=
      std::exchange(result_.token_count, result_.token_count + previous_token_count);
  contribution_stats_.record_commit(task.commit, task.head);
  sync_run_state(state);
  return {.weight_sample = sample_weights()};
}

TaskResult TaskExecutor::handle_task(const CreateSnapshot& /*task*/, const RunState& state) {
  if (!group_.is_root()) return {};
  const SnapshotHeader header{contribution_stats_.serialize(),
                              state.cursor,
                              state.token_count,
                              algorithm_->shares_optimizer() ? state.optimizer_step_count : 0,
                              state.consecutive_skip_count,
                              std::isfinite(result_.loss) ? result_.loss : 0,
                              result_.lr};
  return {.chunks = pack_snapshot(wire::encode(header), add_bases(algorithm_->get_shared_state()))};
}

TaskResult TaskExecutor::handle_task(const InstallSnapshot& task, RunState& state) {
  SnapshotHeader header;
  ContributionStats contribution_stats;
  try {
    header = wire::decode<SnapshotHeader>(task.chunks[0]);
    contribution_stats = ContributionStats::parse(header.contribution_stats);
  } catch (const std::exception&) {
    return {.is_rejected = true};
  }
  const Reader read = make_snapshot_reader(task.chunks, add_bases(algorithm_->get_shared_state()));
  if (!read || contribution_stats.head != task.head ||
      contribution_stats.swarm_id != contribution_stats_.swarm_id) {
    return {.is_rejected = true};
  }
  algorithm_->load_shared_state(read);
  restore_bases(read);
  config_.compressor.reset_error_feedback();
  sequences_.restore_cursor(header.cursor);
  contribution_stats_ = std::move(contribution_stats);
  state.token_count = header.token_count;
  state.consecutive_skip_count = header.consecutive_skip_count;
  if (algorithm_->shares_optimizer()) state.optimizer_step_count = header.optimizer_step_count;
  result_ = {.loss = header.loss, .gradient_norm = NAN, .lr = header.lr};
  sync_run_state(state);
  return {.weight_sample = sample_weights()};
}

void TaskExecutor::sync_run_state(RunState& state) {
  state.next_sequence = config_.swarm_config.count_samples_after(contribution_stats_.head.round);
  state.step = ceil_div(state.next_sequence, batch_size_);
  state.cursor = sequences_.get_cursor(state.next_sequence);
  state.swarm = contribution_stats_.serialize();
}

train::StepResult TaskExecutor::take_step_result() {
  train::StepResult result = result_;
  result_.token_count = 0;
  return result;
}

std::vector<float> TaskExecutor::sample_weights() {
  const Tensor sample = algorithm_->sample_weights().nan_to_num();
  return {sample.data_ptr<float>(), sample.data_ptr<float>() + sample.numel()};
}

TaskExecutor::State TaskExecutor::add_bases(State tensors) const {
  const std::span<float> bases = config_.compressor.get_bases();
  if (!bases.empty()) tensors[kPowerSgdBasesKey] = at::from_blob(bases.data(), {std::ssize(bases)});
  return tensors;
}

void TaskExecutor::restore_bases(const Reader& read) {
  for (const auto& [name, bases] : add_bases({}))
    bases.copy_(read(name, bases.sizes(), at::kFloat));
}

TaskExecutor::State TaskExecutor::get_state() const {
  return group_.is_root() ? add_bases(algorithm_->get_state()) : State();
}

void TaskExecutor::restore(const Reader& read) {
  algorithm_->restore(read);
  restore_bases(read);
}

}  // namespace tandem::swarm
