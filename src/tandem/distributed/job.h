// The lifecycle of a process as one rank of a job.
#pragma once

#include "tandem/distributed/options.h"
#include "tandem/distributed/watchdog.h"
#include "tandem/io/progress_counter.h"

namespace tandem::distributed {

// The number of ranks, if mpirun or srun started this process.
std::optional<int> get_launched_world_size();

// Throws UserError if `options` conflict with an external launcher that started `world_size` ranks.
void validate_launcher_options(const ParallelOptions& options, int world_size);

class Job final : public Transport {
 public:
  // Joins the launcher's job. This needs no recipe, so that a bad one is reported only once.
  explicit Job(FailureHandlers handlers);
  // Calls `finish`, unless that has been called or an exception is propagating.
  ~Job() override;

  int rank() const override { return network_->rank(); }
  int size() const override { return network_->size(); }
  int local_size() const override { return network_->local_size(); }
  int local_rank() const override { return network_->local_rank(); }
  std::unique_ptr<Work> batch_isend_irecv(int tag, const std::vector<Message>& sends,
                                          const std::vector<Message>& receives) override {
    io::report_progress();
    return network_->batch_isend_irecv(tag, sends, receives);
  }

  void set_timeouts(const ParallelOptions& options);

  // Binds this process to its partition of the host's cores, and returns the compute thread count:
  // `requested_thread_count`, else OMP_NUM_THREADS, else one per assigned core.
  int bind_to_cores(std::optional<int> requested_thread_count);

  // Aborts all ranks of the job.
  [[noreturn]] void fail(Failure failure) { watchdog_.fail(std::move(failure)); }

  // Waits until every rank has finished, because a launcher kills the other ranks when one exits
  // with a nonzero status. The process must then exit with `status`.
  void finish(int status) { watchdog_.finish(status); }

 private:
  std::unique_ptr<Network> network_;
  Watchdog watchdog_;
};

}  // namespace tandem::distributed
