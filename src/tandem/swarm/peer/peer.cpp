#include "tandem/swarm/peer/peer.h"

#include <spdlog/spdlog.h>

#include "tandem/core/phases.h"
#include "tandem/core/strings.h"
#include "tandem/io/progress_counter.h"
#include "tandem/runtime/runtime.h"
#include "tandem/swarm/peer/join.h"
#include "tandem/swarm/peer/worker.h"
#include "tandem/swarm/protocol/wire.h"
#include "tandem/swarm/transport/node_runner.h"

namespace tandem::swarm {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using ReportCallback = std::function<void(const std::string&)>;
using train::RunState;

// What rank 0 broadcasts to the other ranks of the peer.
struct TaskDirective {
  std::optional<Task> task;
  bool is_done = false;
  auto fields() { return std::tie(task, is_done); }
};

ChunkedBuffer* find_task_buffer(std::optional<Task>& task) {
  if (!task) return nullptr;
  if (auto* apply = std::get_if<ApplyTask>(&*task)) return &apply->sums;
  auto* install = std::get_if<InstallSnapshot>(&*task);
  return install != nullptr ? &install->chunks : nullptr;
}

// Chunks are broadcast individually, since together they may exceed the maximum message size.
TaskDirective broadcast_directive(TaskDirective directive, const distributed::ProcessGroup& group) {
  if (group.size() == 1) return directive;
  ChunkedBuffer chunks;
  if (ChunkedBuffer* task_buffer = find_task_buffer(directive.task))
    chunks = std::exchange(*task_buffer, ChunkedBuffer(task_buffer->size()));
  directive = wire::decode<TaskDirective>(Blob(group.broadcast(wire::encode(directive))));
  ChunkedBuffer* buffer = find_task_buffer(directive.task);
  for (size_t i = 0; buffer != nullptr && i < buffer->size(); ++i) {
    Blob sent(group.broadcast(std::string(group.is_root() ? chunks[i].bytes() : "")));
    (*buffer)[i] = group.is_root() ? chunks[i] : sent;
  }
  return directive;
}

// Only rank 0 communicates with the swarm.
class PeerEngine final : public train::TrainingEngine {
 public:
  PeerEngine(const train::EngineContext& context, ReportCallback on_report)
      : group_(context.mesh.world),
        config_(context.config.recipe, context.model.parameters()),
        executor_(context, config_),
        has_weights_(context.state.step > 0 || !context.config.recipe.model.from.empty()),
        on_report_(context.config.recipe.swarm.role == Role::kMonitor ? std::move(on_report)
                                                                      : nullptr) {
    const Keyring keyring(config_.network_config.credentials);
    validate_membership(keyring);
    is_host_ = keyring.subject().name == kHostName;
  }

  void on_train_begin(RunState& state) override {
    executor_.initialize();
    const bool was_finished = state.is_finished();
    Node::Config node_config = config_.node_config;
    if (has_weights_) {
      node_config.head = executor_.contribution_stats().head;
      node_config.weight_sample = executor_.sample_weights();
    }
    if (group_.is_root())
      node_runner_.emplace(config_.invitation.compute_swarm_id(), config_.network_config,
                           config_.swarm_config, node_config);
    spdlog::info("swarm   {}, {}", config_.invitation.compute_swarm_id(),
                 config_.network_config.listen.empty() ? "outbound connections only"
                                                       : "at " + config_.network_config.announce);
    for (std::string logged; !has_weights_; run_next_task(state)) {
      if (std::string reason = get_wait_reason(); reason != logged && !reason.empty()) {
        logged = std::move(reason);
        spdlog::info("swarm   waiting for {}", logged);
      }
    }
    // Peers that missed the last round need time to connect to this one.
    if (state.is_finished())
      serve_until_done(state, Seconds(was_finished ? config_.swarm_config.options.timeout / 2 : 0));
  }

  std::optional<train::StepResult> run_step(RunState& state,
                                            const std::function<bool()>& /*should_stop*/) override {
    for (const int64_t start = state.step; state.step == start; run_next_task(state)) {
      if (is_stop_requested()) return std::nullopt;
    }
    if (state.is_finished()) serve_until_done(state, Seconds(0));
    return executor_.take_step_result();
  }

  void on_train_end(const RunState& state) override {
    if (!node_runner_) return;
    if (on_report_) report_status(state);
    spdlog::info("swarm   left at round {}, digest {}, having sent {} bytes{}",
                 executor_.contribution_stats().head.round,
                 format_digest(executor_.contribution_stats().head.digest).substr(0, 16),
                 format_integer(node_runner_->bytes_sent()),
                 first_compute_time_ ? std::format(" and computed {:.1f}% of the time",
                                                   100.0 * compute_duration_ /
                                                       (last_compute_time_ - *first_compute_time_))
                                     : "");
    node_runner_.reset();
  }

  void run_with_global_weights(const std::function<void()>& callback) override {
    executor_.algorithm().run_with_global_weights(callback);
  }
  State get_state() const override { return executor_.get_state(); }
  void restore(const Reader& read) override { executor_.restore(read); }

 private:
  bool is_stop_requested() const { return group_.all_reduce_max(runtime::get_stop_signal()) != 0; }

  // Executes one task, or waits briefly for one. Returns whether the node is done.
  bool run_next_task(RunState& state) {
    enter_phase(Phase::kExchange);
    io::report_progress();
    TaskDirective directive;
    if (node_runner_) directive = {node_runner_->take_task(), node_runner_->is_done()};
    directive = broadcast_directive(std::move(directive), group_);
    if (on_report_ && node_runner_ && has_weights_ && Clock::now() >= next_report_time_)
      report_status(state);
    if (!directive.task) return directive.is_done;

    const Clock::time_point start = Clock::now();
    TaskResult result = executor_.execute_task(*directive.task, state);
    const auto* compute = std::get_if<ComputeTask>(&*directive.task);
    if (compute != nullptr && compute->round != kCalibrationRound) {
      first_compute_time_ = first_compute_time_.value_or(start);
      last_compute_time_ = Clock::now();
      compute_duration_ += last_compute_time_ - start;
    }
    if (std::holds_alternative<InstallSnapshot>(*directive.task) && !result.is_rejected)
      has_weights_ = true;
    if (node_runner_) node_runner_->finish_task(*directive.task, std::move(result));
    return false;
  }

  // Why this peer has no weights yet; empty once another can send them.
  std::string get_wait_reason() const {
    if (!node_runner_) return "";
    const std::vector<PeerStatus> members = node_runner_->get_members();
    if (members.size() == 1) {
      return std::format(
          "a peer to respond at {}; `tandem swarm host` must be running, or another peer",
          join(config_.network_config.address_book.addresses));
    }
    const auto has_weights = [](const PeerStatus& status) { return status.head.has_value(); };
    return std::ranges::any_of(members, has_weights)
               ? ""
               : "a peer that has the weights; none of those that are connected has them yet";
  }

  // Other peers may still need this peer, or turn out to have a better chain. It waits for the
  // administrator's peer even if that is offline, since that peer would otherwise repeat the last
  // rounds by itself.
  void serve_until_done(RunState& state, Seconds min_duration) {
    const Seconds host_timeout(4 * config_.swarm_config.options.timeout);
    const Clock::time_point start = Clock::now();
    for (bool has_logged = false; !is_stop_requested();) {
      if (!run_next_task(state)) continue;
      const bool awaits_host =
          node_runner_ && !is_host_ && Clock::now() < start + host_timeout &&
          node_runner_->get_last_seen_round(kHostName) < config_.swarm_config.get_round_count();
      const bool should_wait = awaits_host || Clock::now() < start + min_duration;
      if (group_.all_reduce_max(should_wait ? 1 : 0) == 0) break;
      if (awaits_host && !std::exchange(has_logged, true)) {
        spdlog::info("swarm   waiting up to {:g} s for the host to fetch the result",
                     host_timeout.count());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    on_train_end(state);
  }

  void report_status(const RunState& state) {
    next_report_time_ = Clock::now() + std::chrono::seconds(5);
    const std::vector<PeerStatus> members = node_runner_->get_members();
    on_report_(std::format("step {}  loss {:.4f}  {} peers  digest {}\n{}",
                           format_integer(state.step), executor_.loss(), members.size(),
                           format_digest(executor_.contribution_stats().head.digest).substr(0, 16),
                           format_peer_table(executor_.contribution_stats(), members)));
  }

  distributed::ProcessGroup group_;
  PeerConfig config_;
  TaskExecutor executor_;
  bool has_weights_, is_host_ = false;
  ReportCallback on_report_;
  Clock::time_point next_report_time_, last_compute_time_;
  std::optional<Clock::time_point> first_compute_time_;
  Clock::duration compute_duration_{};
  std::optional<NodeRunner> node_runner_;
};

}  // namespace

train::TrainResult run_peer(train::Recipe recipe, distributed::Transport* transport,
                            const ReportCallback& on_report) {
  restrict_to_public_downloads();
  if (recipe.swarm.role == Role::kAuxiliary) return {run_auxiliary(std::move(recipe))};
  // ContributionStats, and not the recipe, determines whether a checkpoint belongs to this swarm.
  return train::train(std::move(recipe), train::StartMode::kAllowChanges, transport,
                      [&](const train::EngineContext& context) {
                        return std::make_unique<PeerEngine>(context, on_report);
                      });
}

}  // namespace tandem::swarm
