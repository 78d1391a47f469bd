// Model parameters: declared first, then allocated in flat buffers.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <list>
#include <string>
#include <vector>

#include "tandem/core/random.h"
#include "tandem/distributed/process_group.h"
#include "tandem/runtime/device.h"

namespace tandem::ops {

using at::Tensor;

// How a tensor-parallel group shards a parameter: each rank has a range of its rows or columns.
struct ShardSpec {
  enum Axis { kNone, kRows, kColumns } axis = kNone;
  int64_t granularity = 1;  // a shard's size is a multiple of this, such as a head size
  int64_t block_count = 1;  // row blocks, such as q, k and v; each is sharded identically
};

struct ParameterSpec {
  std::vector<int64_t> shape;  // of the full tensor
  // The mean and standard deviation of the normal initialization.
  double init_mean = 0, init_std = 0;
  bool decay = false;
  // The storage is padded with zero rows to a multiple of this, for GEMM efficiency.
  int64_t row_multiple = 1;
  // An embedding, a head or a relative position bias, as opposed to a hidden layer's matrix.
  bool is_embedding = false;
  // The rows are this many equal parts, such as q, k and v, fused only to share one GEMM. Files and
  // optimizers treat each part as a separate tensor.
  int64_t fused_count = 1;
  double first_part_init_scale = 1;  // multiplies the first part's initial values
  bool truncated = false;            // truncates the distribution at two standard deviations
  ShardSpec shard_spec;
  // It has a row for each token id, so it grows with the vocabulary.
  bool has_vocab_dimension = false;
  bool read_in_float32 = false;  // even when frozen; 1-D parameters always are
};

class Parameter;
class Parameters;

// LoRA: the effective weight of one part of a matrix is weight + scale * up down.
struct Adapter {
  Parameter* down = nullptr;  // [rank, in]
  Parameter* up = nullptr;    // [out, rank]
  double scale = 0;
};

class Parameter {
 public:
  Parameter(Parameters& owner, std::string name, ParameterSpec spec)
      : owner_(&owner), name_(std::move(name)), spec_(std::move(spec)) {}

  const std::string& name() const { return name_; }
  const ParameterSpec& spec() const { return spec_; }
  int64_t full_numel() const;

  const distributed::ProcessGroup& group() const;
  bool is_tensor_parallel() const {
    return spec_.shard_spec.axis != ShardSpec::kNone && group().size() > 1;
  }
  // A rank's index range along the sharded axis, within one block.
  Range get_shard_range(int rank) const;
  Range get_shard_range() const { return get_shard_range(group().rank()); }
  // A view of that rank's shard of `full_tensor`, which may also be one of the fused parts.
  Tensor get_shard(const Tensor& full_tensor, int rank) const;

  // The remaining methods refer to this rank's shard.
  std::vector<int64_t> shape() const;
  int64_t size() const;
  int64_t get_padded_row_count() const;
  int64_t get_padded_size() const { return size() / shape()[0] * get_padded_row_count(); }
  Range get_flat_range() const { return {offset_, offset_ + size()}; }  // in the flat buffers

  // Views into the flat buffers: the float32 master weights, their copy in the compute dtype, and
  // the float32 buffer in which every op accumulates its gradient.
  const Tensor& master() const { return master_; }
  const Tensor& compute() const { return compute_; }
  const Tensor& gradient() const { return gradient_; }

  // A frozen parameter is stored outside the flat buffers. It has only the compute copy, unless the
  // kernels read it in float32; then it also has master weights, and a gradient buffer that is
  // never read.
  bool frozen() const { return frozen_; }
  bool has_master() const { return master_.defined(); }
  // The values as they were written, in float32, bf16 or fp16.
  const Tensor& values() const {
    return has_master() ? master_ : unrounded_.defined() ? unrounded_ : compute_;
  }
  // Sets the values: `fill` writes to a float32 tensor of this shape.
  void write(const std::function<void(const Tensor&)>& fill);

  // Whether its GEMMs run in int8.
  bool int8() const { return int8_; }

  // Empty, or one for each fused part. A part without an adapter has null pointers.
  std::vector<Adapter> adapters;
  bool is_adapter = false;

  // This parameter's slice of any buffer that has the layout of the flat buffers.
  Tensor view(const Tensor& flat) const;

  // Samples the initial values. Each is a function of `key`, the parameter's name and its index.
  void initialize(RandomKey key);

  // Counts pending backward ops. When the count reaches 0, `release` calls
  // `Parameters::on_gradient_ready`.
  void add_pending_use() { ++pending_use_count_; }
  void release();

 private:
  friend class Parameters;

  void fill_initial_values(RandomKey key, const Tensor& values) const;

  Parameters* owner_;
  std::string name_;
  ParameterSpec spec_;
  int64_t offset_ = 0, pending_use_count_ = 0;
  bool frozen_ = false, int8_ = false;
  Tensor master_, compute_, gradient_;
  Tensor unrounded_;  // file-backed; set if a frozen parameter's compute copy was rounded
};

// Unless stated otherwise, the methods refer to the trainable parameters only.
class Parameters {
 public:
  Parameters() = default;
  Parameters(const Parameters&) = delete;
  Parameters& operator=(const Parameters&) = delete;

  Parameter& declare(std::string name, ParameterSpec spec);
  // Must be called before `allocate`.
  void freeze(Parameter& parameter);
  // Shards the parameters across `group`. Throws UserError if a parameter has too few shardable
  // units for the group's size.
  void shard(const distributed::ProcessGroup& group);
  const distributed::ProcessGroup& group() const { return group_; }

  // Allocates the zeroed buffers. Parameters with weight decay come first, so each kind is one
  // range.
  void allocate(const runtime::DeviceConfig& device_config, bool gradients);
  void initialize(RandomKey key);
  // Call after writing to the master weights.
  void refresh_compute();

  auto begin() { return parameters_.begin(); }
  auto end() { return parameters_.end(); }
  auto begin() const { return parameters_.begin(); }
  auto end() const { return parameters_.end(); }

  // Includes the frozen parameters.
  std::vector<Parameter*> get_all();
  const std::list<Parameter>& frozen() const { return frozen_; }

  // The parameter count over all ranks, without padding.
  int64_t count() const;
  int64_t local_parameter_count() const;  // on this rank
  int64_t frozen_count() const;           // on all ranks
  int64_t decayed_size() const { return decayed_size_; }

  const Tensor& master() const { return master_; }
  const Tensor& compute() const { return compute_; }  // in float32, the master itself
  const Tensor& gradient() const { return gradient_; }

  // Called in each backward pass as soon as a parameter's gradient is complete.
  std::function<void(Parameter&)> on_gradient_ready;

 private:
  std::list<Parameter> parameters_, frozen_;
  distributed::ProcessGroup group_;
  int64_t decayed_size_ = 0;
  Tensor master_, compute_, gradient_;
};

// Declares parameters under a dotted name.
class ParameterScope {
 public:
  explicit ParameterScope(Parameters& parameters, std::string prefix = "")
      : parameters_(&parameters), prefix_(std::move(prefix)) {}

  ParameterScope operator/(const std::string& name) const {
    return ParameterScope(*parameters_, prefix_ + name + ".");
  }
  Parameter* declare(const std::string& name, ParameterSpec spec) const {
    return &parameters_->declare(prefix_ + name, std::move(spec));
  }
  const std::string& prefix() const { return prefix_; }

 private:
  Parameters* parameters_;
  std::string prefix_;
};

}  // namespace tandem::ops
