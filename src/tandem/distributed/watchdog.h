#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <limits>
#include <mutex>
#include <thread>

#include "tandem/distributed/backends/mpi_transport.h"
#include "tandem/distributed/job_failure.h"

namespace tandem::distributed {

// Callbacks for a job failure. Both are called from the watchdog thread, since the main thread may
// be blocked on a message that will never arrive.
struct FailureHandlers {
  std::function<void(const Failure&)> report;  // on one rank
  std::function<void(int status)> exit;        // then on all; it must end the process
};

// A thread on each rank that aborts the job when any rank fails or stops responding. Each rank
// sends heartbeats to the next in a ring. Failures are sent to rank 0, which combines them into one
// message. Progress reports are sent there too: a rank whose main thread hangs still sends
// heartbeats, but soon blocks all the others.
class Watchdog {
 public:
  Watchdog(Network& network, FailureHandlers handlers, double timeout);

  // In seconds: for a rank's heartbeats, and for io::progress_counter on any rank.
  void set_timeouts(double heartbeat_timeout, double progress_timeout) {
    heartbeat_timeout_ = heartbeat_timeout;
    progress_timeout_ = progress_timeout;
  }

  [[noreturn]] void fail(Failure failure);

  // Returns when every rank has called it; the watchdog does not use the network after that. Unless
  // this object is destroyed within a few seconds, the process then exits with `status`.
  void finish(int status);

 private:
  using Seconds = std::chrono::duration<double>;

  void run(const std::stop_token& stop);
  void tick();
  void receive(const Network::ControlMessage& control_message);
  void send(int peer, const std::string& text);
  void check_predecessor(Seconds elapsed);
  void check_progress();
  // This rank reports `failure` unless the job ends within `report_delay`. `rank` is the rank that
  // failed, or -1 if the message already names a rank.
  void record_failure(int rank, Failure failure, Seconds report_delay);
  Failure summarize_failures() const;
  void abort_job(const Failure& failure);
  std::string format_rank(int rank) const;

  Network& network_;
  FailureHandlers handlers_;
  std::atomic<double> heartbeat_timeout_,
      progress_timeout_ = std::numeric_limits<double>::infinity();

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<Failure> local_failure_;
  std::optional<int> exit_status_;  // set by `finish`
  bool is_released_ = false;

  // Times use a clock that pauses while this process is suspended, so that a suspended rank does
  // not report another as timed out.
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  Seconds now_{}, next_heartbeat_time_{}, time_since_last_message_{};
  std::optional<Seconds> report_time_;
  std::optional<Seconds> last_progress_time_;  // of any rank; only rank 0 knows it
  int64_t last_received_count_ = 0, reported_progress_ = 0;
  int finished_rank_count_ = 0;
  bool has_sent_finished_ = false;
  std::vector<std::pair<int, Failure>> failures_;  // in the order of arrival

  std::jthread thread_;
};

}  // namespace tandem::distributed
