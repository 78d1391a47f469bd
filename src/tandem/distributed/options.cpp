#include "tandem/distributed/options.h"

namespace tandem::distributed {

void ParallelOptions::register_options(Options& options) {
  options
      .add("parallel.processes", processes,
           "Number of ranks over all hosts. Auto: the launcher's world size, or one per entry of "
           "`hosts`, or 1.")
      .at_least(1)
      .at_most(65536)
      .allow_change_on_resume();
  options.add("parallel.hosts", hosts, "Hosts to start the ranks on, through ssh.")
      .allow_change_on_resume();
  options
      .add("parallel.tensor", tensor,
           "Tensor-parallel size: the number of ranks that each layer is sharded across. It must "
           "divide `processes`.")
      .at_least(1)
      .at_most(65536)
      .allow_change_on_resume();
  options
      .add("parallel.shard_optimizer", shard_optimizer,
           "Shard the optimizer state and step across the data-parallel ranks (ZeRO-1).")
      .allow_change_on_resume();
  options
      .add_choice("parallel.transport", reduce_dtype,
                  {{"fp32", ReduceDtype::kFloat32}, {"bf16", ReduceDtype::kBFloat16}},
                  "The dtype of gradient communication. Gradients are always summed in float32.")
      .allow_change_on_resume();
  options
      .add("parallel.timeout", timeout,
           "Seconds without a heartbeat from a rank after which the job is aborted.")
      .at_least(1)
      .allow_change_on_resume();
  options
      .add("parallel.progress_timeout", progress_timeout,
           "Seconds without progress on any rank after which training counts as hung. Auto: ten "
           "times `timeout`.")
      .at_least(1)
      .allow_change_on_resume();
  options
      .add("parallel.restarts", max_restarts,
           "Maximum number of restarts of a job that Tandem launched, after a rank has died or "
           "hung.")
      .at_least(0)
      .allow_change_on_resume();
}

}  // namespace tandem::distributed
