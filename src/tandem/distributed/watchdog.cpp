#include "tandem/distributed/watchdog.h"

#include <algorithm>
#include <format>
#include <utility>

#include "tandem/io/progress_counter.h"

namespace tandem::distributed {
namespace {

using namespace std::chrono_literals;

constexpr auto kTickInterval = 25ms, kHeartbeatInterval = 200ms;
constexpr auto kFailureCollectionDelay = 1s;  // for the other ranks to hit the same error
constexpr auto kFinalizeTimeout = 5s;
constexpr size_t kMaxMessageBytes = 16384;

// The first byte of a control message. For the last four kinds, a status byte and an error message
// follow.
enum ControlMessageKind : char {
  kHeartbeat,
  kProgress,
  kFinished,
  kReleased,
  kFailed,
  kRankLost,
  kHeartbeatTimeout,
  kAborted
};

std::string encode_control_message(ControlMessageKind kind, int status = 0,
                                   const std::string& message = "") {
  return std::string{kind, static_cast<char>(status)} + message.substr(0, kMaxMessageBytes);
}

}  // namespace

Watchdog::Watchdog(Network& network, FailureHandlers handlers, double timeout)
    : network_(network),
      handlers_(std::move(handlers)),
      heartbeat_timeout_(timeout),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void Watchdog::fail(Failure failure) {
  std::unique_lock lock(mutex_);
  local_failure_ = std::move(failure);
  while (true) changed_.wait(lock);
}

void Watchdog::finish(int status) {
  std::unique_lock lock(mutex_);
  if (!exit_status_) exit_status_ = status;
  changed_.wait(lock, [&] { return is_released_; });
}

void Watchdog::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto sleep_unless_stopped = [&](auto duration) {
    changed_.wait_for(lock, stop, duration, [] { return false; });
    return !stop.stop_requested();
  };
  while (!is_released_ && sleep_unless_stopped(kTickInterval)) {
    try {
      tick();
    } catch (const TransportError& error) {
      abort_job({.message = std::format("{}: {}", format_rank(network_.rank()), error.what()),
                 .is_rank_lost = true});
    }
  }
  changed_.notify_all();
  // MPI_Finalize waits for every rank, also for one that hangs by now.
  if (is_released_ && sleep_unless_stopped(kFinalizeTimeout))
    handlers_.exit(exit_status_.value_or(0));
}

void Watchdog::tick() {
  const auto time = std::chrono::steady_clock::now();
  const Seconds elapsed =
      std::min<Seconds>(time - std::exchange(last_tick_, time), kHeartbeatInterval);
  now_ += elapsed;

  if (const auto failure = std::exchange(local_failure_, std::nullopt)) {
    send(0, encode_control_message(failure->is_rank_lost ? kRankLost : kFailed, failure->status,
                                   failure->message));
    if (network_.rank() != 0)
      record_failure(network_.rank(), *failure, Seconds(heartbeat_timeout_));
  }
  if (exit_status_ && !std::exchange(has_sent_finished_, true))
    send(0, encode_control_message(kFinished));
  while (!is_released_) {
    const auto control_message = network_.poll_control_message();
    if (!control_message) break;
    receive(*control_message);
  }
  if (is_released_) return;

  if (now_ >= next_heartbeat_time_) {
    send((network_.rank() + 1) % network_.size(), encode_control_message(kHeartbeat));
    next_heartbeat_time_ = now_ + kHeartbeatInterval;
    check_progress();
  }
  if (network_.size() > 1) check_predecessor(elapsed);
  if (report_time_ && (now_ >= *report_time_ || std::ssize(failures_) >= network_.size())) {
    abort_job(summarize_failures());
  }
}

void Watchdog::send(int peer, const std::string& text) {
  if (peer == network_.rank()) {
    receive({peer, text});
  } else {
    network_.send_control_message({peer, text});
  }
}

void Watchdog::receive(const Network::ControlMessage& control_message) {
  const auto kind = static_cast<ControlMessageKind>(control_message.text[0]);
  const Failure failure{static_cast<uint8_t>(control_message.text[1]),
                        control_message.text.substr(2), kind != kFailed};
  switch (kind) {
    case kHeartbeat:
      break;
    case kProgress:
      last_progress_time_ = now_;
      break;
    case kFinished:
      if (++finished_rank_count_ < network_.size()) break;
      for (int rank = 0; rank < network_.size(); ++rank)
        send(rank, encode_control_message(kReleased));
      break;
    case kReleased:
      is_released_ = true;
      break;
    case kFailed:
    case kRankLost:
      record_failure(control_message.peer, failure, kFailureCollectionDelay);
      break;
    case kHeartbeatTimeout:
      record_failure(-1, failure, 0s);
      break;
    case kAborted:
      handlers_.exit(failure.status);
  }
}

void Watchdog::check_predecessor(Seconds elapsed) {
  const int peer = (network_.rank() + network_.size() - 1) % network_.size();
  const int64_t received_count = network_.get_received_count(peer);
  time_since_last_message_ = std::exchange(last_received_count_, received_count) == received_count
                                 ? time_since_last_message_ + elapsed
                                 : 0s;
  if (time_since_last_message_ < Seconds(heartbeat_timeout_)) return;
  time_since_last_message_ = 0s;
  const Failure failure{
      .message = std::format("{} has not responded for {:g} s (parallel.timeout): it hangs, has "
                             "died or is unreachable",
                             format_rank(peer), heartbeat_timeout_.load()),
      .is_rank_lost = true};
  if (peer != 0)
    send(0, encode_control_message(kHeartbeatTimeout, failure.status, failure.message));
  record_failure(-1, failure, peer == 0 ? 0s : kFailureCollectionDelay);
}

void Watchdog::check_progress() {
  const int64_t progress = io::progress_counter;
  if (std::exchange(reported_progress_, progress) != progress)
    send(0, encode_control_message(kProgress));
  if (progress == 0) last_progress_time_.reset();
  if (!last_progress_time_ || now_ - *last_progress_time_ < Seconds(progress_timeout_)) return;
  last_progress_time_.reset();
  record_failure(
      -1,
      {.message = std::format("no rank has made progress for {:g} s (parallel.progress_timeout): "
                              "a rank or a link between ranks hangs",
                              progress_timeout_.load()),
       .is_rank_lost = true},
      0s);
}

void Watchdog::record_failure(int rank, Failure failure, Seconds report_delay) {
  failures_.emplace_back(rank, std::move(failure));
  report_time_ = std::min(now_ + report_delay, report_time_.value_or(Seconds::max()));
}

Failure Watchdog::summarize_failures() const {
  // A communication failure is more often an effect than the root cause.
  auto [rank, failure] =
      *std::ranges::min_element(failures_, {}, [](const auto& f) { return f.second.is_rank_lost; });
  const std::string& message = failure.message;
  const bool is_common_to_all_ranks =
      network_.size() ==
      std::ranges::count_if(failures_, [&](const auto& f) { return f.second.message == message; });
  if (rank >= 0 && !is_common_to_all_ranks)
    failure.message = std::format("{}: {}", format_rank(rank), message);
  return failure;
}

void Watchdog::abort_job(const Failure& failure) {
  handlers_.report(failure);
  // srun leaves the other ranks running when one exits.
  try {
    for (int rank = 0; rank < network_.size(); ++rank) {
      if (rank != network_.rank())
        network_.send_control_message({rank, encode_control_message(kAborted, failure.status)});
    }
    for (int i = 0; i < 4; ++i) {
      network_.poll_control_message();
      std::this_thread::sleep_for(kTickInterval);
    }
  } catch (const TransportError&) {  // NOLINT(bugprone-empty-catch): the other ranks time out
  }
  handlers_.exit(failure.status);
}

std::string Watchdog::format_rank(int rank) const {
  return std::format("rank {} on {}", rank, network_.host(rank));
}

}  // namespace tandem::distributed
