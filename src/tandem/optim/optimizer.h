#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "tandem/ops/parallel/partitioning.h"
#include "tandem/optim/options.h"

namespace tandem::optim {

// Whether the optimizer works on the flat buffers, ignoring tensor boundaries.
bool is_flat(const OptimizerOptions& options);

// Optimizer state sharding (ZeRO-1).
struct ShardingConfig {
  distributed::DeviceMesh mesh;
  bool sharded = false;  // across the data-parallel group

  // Whether a rank updates only its shards of the buckets, and so needs only their gradients.
  bool is_flat_sharded(const OptimizerOptions& options) const;
};

// State that a checkpoint stores in addition to the weights.
class Stateful {
 public:
  using State = std::map<std::string, at::Tensor>;

  virtual ~Stateful() = default;

  // Returns full tensors, with names of the form PARAMETER/BUFFER. Collective: all ranks must call
  // it, and each tensor is returned on one rank.
  virtual State get_state() const = 0;
  // `read` returns the full tensor with a name, which must have the specified shape and dtype.
  using Reader = std::function<at::Tensor(const std::string&, at::IntArrayRef, c10::ScalarType)>;
  virtual void restore(const Reader& read) = 0;
};

class Optimizer : public Stateful {
 public:
  // Runs optimizer step `step_number`, counted from 1, on gradient * gradient_scale, clipped by
  // value if `clip_value` is set. Zeroes the gradient and refreshes the compute copy.
  void step(int64_t step_number, double lr, double gradient_scale);

 protected:
  Optimizer(const OptimizerOptions& options, const ops::Parameters& parameters,
            const ShardingConfig& sharding)
      : options_(options), parameters_(parameters), sharding_(sharding) {}

  virtual void apply(int64_t step_number, double lr, double gradient_scale) = 0;

  OptimizerOptions options_;
  const ops::Parameters& parameters_;
  ShardingConfig sharding_;
};

std::unique_ptr<Optimizer> create_optimizer(const OptimizerOptions& options,
                                            const ops::Parameters& parameters,
                                            const ShardingConfig& sharding = {});

// The size of the optimizer's full state, and its peak memory use on one rank. The parameters need
// not be allocated.
int64_t compute_state_bytes(const OptimizerOptions& options, const ops::Parameters& parameters);
int64_t estimate_rank_bytes(const OptimizerOptions& options, const ops::Parameters& parameters,
                            const ShardingConfig& sharding);

}  // namespace tandem::optim
